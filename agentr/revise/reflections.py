"""The words in which the actor admits an error."""

import re
from dataclasses import replace
from typing import NamedTuple

from agentr.chat.grammar import DEFAULT_GRAMMAR, THOUGHT, Grammar, read_reply
from agentr.chat.messages import Message
from agentr.chat.replies import Reply, answer_start, format_reply
from agentr.chat.turns import REFLECTION_ANSWER, Turn
from agentr.config import Splice
from agentr.search.tree import Tree
from agentr.seeds import derive_seed

SENTENCES = (
    "That was a mistake. I will go back to what the task asks for.",
    "My last step did not help, so I need another way.",
    "I went wrong there. Let me read the goal again.",
    "This is not working. I should change course now.",
    "I misread the situation, and I will correct that.",
    "That move brought me no closer. Time to rethink.",
    "I have drifted from the goal. I will fix my plan.",
    "What I just tried was wrong. I will not repeat it.",
    "The result shows that I chose badly. I need a better step.",
    "I acted too soon. Let me work out what comes first.",
    "Something in my approach is off. I will start from what I know.",
    "Carrying on like this would fail, so I am switching plans.",
)
_TAG = re.compile(r"</?\w+>")


class Reflection(NamedTuple):
    thought: str
    turn: Turn  # the thought as a turn of its own
    inline: bool = False  # it opens the next reply instead

    def opening(self, reply: Reply, grammar: Grammar) -> Reply:
        """`reply` with the thought in front, read as if the actor had written it so."""
        if grammar is DEFAULT_GRAMMAR:
            start = answer_start(reply.text) or 0
            reasoning, answer = reply.text[:start], reply.text[start:].lstrip()
            rest = answer.removeprefix("Thought:") if answer.startswith("Thought:") else f"\n{answer}"
            text = f"{reasoning}\nThought: {self.thought}{rest}".lstrip()
        else:
            text = f"{self.thought}\n{reply.text}".strip()
        return read_reply(grammar, Message("assistant", text, reasoning=reply.reasoning, tool_calls=reply.calls))


def reflection_for(tree: Tree, settings: Splice, reason: str, *place: object) -> Reflection:
    """The judge's `reason` where that is wanted and given, else a sentence drawn by `place`."""
    choices, form, action = settings.reflections or SENTENCES, tree.reflection_form, tree.reflection_action
    reason = reason if settings.reflection == "judge" else ""
    # A tag that the judge quotes must not become the reflection's own action.
    reason = _TAG.sub("", reason) if form else reason.replace("<think>", "").replace("</think>", "")
    thought = reason or choices[derive_seed(*place) % len(choices)]
    if form:
        turn = replace(form, reply=form.reply.replace(THOUGHT, thought))
    else:
        turn = Turn(format_reply(action, thought), action, REFLECTION_ANSWER, reflection=True)
    return Reflection(thought, turn, settings.style == "inline")
