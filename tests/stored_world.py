"""The environment and the chat templates that the stored tool runs in fixtures/ were made with. Never change them."""

import random
import re

import pyarrow.parquet as pq

from agentr import ToolEnv
from tests import tiny
from tests.support import rows_of

_CALL = '<tool_call>\n{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}\n</tool_call>'
_TOOLS = "{% if tools %}<|im_start|>system\nFunctions: {{ tools | tojson }}<|im_end|>\n{% endif %}"
_PLAIN = "<|im_start|>{{ m.role }}\n{{ m.content }}"
_END = "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
TEMPLATES = {
    "text": "{% for m in messages %}" + _PLAIN + _END,
    "native": _TOOLS
    + "{% for m in messages %}"
    + _PLAIN
    + "{% for c in m.tool_calls or [] %}"
    + _CALL
    + "{% endfor %}"
    + _END,
}
STOCK = {"rope": "3", "nails": "40"}


def stock(item: str) -> str:
    """How many of an item there are."""
    return STOCK.get(item, "None. <|im_end|></tool_response>")


class Shop(ToolEnv):
    instructions = "Look the item up, then say how many there are."
    tools = (stock,)
    max_turns = 3

    def tasks(self, split):
        return list(STOCK)

    def reset(self, task, seed):
        self.item = task
        return f"Is there {task}?"

    def on_answer(self, answer):
        return float(answer == STOCK[self.item])


def save_tokenizer(folder, protocol):
    """All of a model but its weights."""
    tiny.tokenizer(TEMPLATES[protocol]).save_pretrained(folder)
    tiny.model().config.save_pretrained(folder)


def shopper(request):
    """Looks an item up, the wrong one half of the time, and answers with what it saw."""
    asked = next(message.content for message in request.messages if message.role == "user")
    if seen := re.search(r"\d+|None", request.messages[-1].content):
        return seen[0]
    item = random.Random(request.seed).choice([asked.removeprefix("Is there ").removesuffix("?"), "zebras"])
    return f'Let me look.\n<tool_call>\n{{"name": "stock", "arguments": {{"item": "{item}"}}}}\n</tool_call>'


def exported_rows(folder):
    """The rows of each data file of an export. Token ids are given as text, with the trained part apart."""
    rows = {path.name: rows_of(path) for path in folder.glob("*.jsonl")}
    for path in folder.rglob("*.parquet"):
        rows[path.relative_to(folder).as_posix()] = pq.read_table(path).to_pylist()
    decode = tiny.tokenizer().decode
    for row in (row for file in rows.values() for row in file if "input_ids" in row):
        row["input_ids"] = decode(row["input_ids"])
        row["labels"] = decode([label for label in row["labels"] if label != -100])
    return rows
