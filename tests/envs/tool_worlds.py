"""Chat templates with tools, and environments for the tests of tools and grammars."""

import os
import re
import uuid
from pathlib import Path

from agentr.chat.grammar import Grammar
from agentr.chat.replies import Reply
from agentr.envs.tools import Tool, ToolEnv

QWEN_STYLE = (
    "{% if tools %}<|im_start|>system\nFunctions: {{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}{% if m.role == 'tool' %}"
    "<|im_start|>user\n<tool_response>\n{{ m.content }}\n</tool_response>"
    "{% else %}<|im_start|>{{ m.role }}\n{{ m.content }}{% for c in m.tool_calls or [] %}"
    '<tool_call>\n{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}\n</tool_call>'
    "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
LLAMA_STYLE = (
    "{% if tools %}<|im_start|>system\nCall in JSON: {{ tools | tojson(indent=1) }}<|im_end|>{% endif %}"
    "{% for m in messages %}<|im_start|>{{ 'ipython' if m.role == 'tool' else m.role }}\n\n"
    "{% if m.tool_calls %}{% set f = m.tool_calls[0].function %}"
    '{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}'
    "{% else %}{{ m.content }}{% endif %}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n\n{% endif %}"
)


def ticket() -> str:
    """Draw a ticket."""
    if log := os.environ.get("TICKET_LOG"):
        with Path(log).open("a") as stream:
            stream.write("drawn\n")
    return uuid.uuid4().hex[:8]


class Raffle(ToolEnv):
    """Say the ticket that was drawn."""

    instructions = "Draw a ticket, then say it."
    blocking = False

    def __init__(self, repeatable=False):
        self.tools = [Tool(ticket, repeatable=repeatable)]

    def tasks(self, split):
        return ["a", "b"] if split == "train" else ["c"]

    def reset(self, task, seed):
        self.drawn = []
        return f"Raffle {task}."

    def on_call(self, call):
        self.drawn += [call.result] * call.ok
        return 0

    def on_answer(self, answer):
        return float(answer in self.drawn)


class Brackets(Grammar):
    no_action = "Put the move in [brackets]."
    stop = ("]",)

    def parse(self, text, cut_short=False):
        found = re.search(r"\[(\w+)\]", text)
        return Reply(text[: found.end()], found[1]) if found else Reply(text, None)

    def write(self, action, thought=""):
        return f"{thought} [{action}]".strip()


class Door:
    instructions = "Reply [open]."
    reply_grammar = Brackets()
    max_turns = 2

    def tasks(self, split):
        return ["front", "back"] if split == "train" else ["side"]

    def reset(self, task, seed):
        return f"The {task} door."

    def step(self, action):
        return ("Open.", 1.0, True) if action == "open" else ("Shut.", 0.0, False)

    def demonstration(self):
        return ["open"]


STOCK = {"rope": 3, "tar": 4, "oar": 5, "net": 9}
_ITEM = {"type": "object", "properties": {"item": {"enum": list(STOCK)}}, "required": ["item"]}


class Depot(ToolEnv):
    """Two look-ups and a sum. Each task has instructions and a tool of its own."""

    blocking = False

    def tasks(self, split):
        return ["rope tar", "oar net"] if split == "train" else ["rope net"]

    def reset(self, task, seed):
        self.items = task.split()
        self.instructions = f"You keep the {self.items[0]} depot."
        schema = {"name": f"{self.items[0]}_depot", "description": "Count an item.", "parameters": _ITEM}
        self.tools = [Tool(lambda item: STOCK[item], schema=schema)]
        return f"How many of {task}?"

    def on_answer(self, answer):
        return float(answer == str(sum(STOCK[item] for item in self.items)))
