"""The words in which the actor admits an error."""

import re
from dataclasses import replace
from typing import NamedTuple

from agentr.chat.grammar import THOUGHT
from agentr.chat.replies import answer_start, format_reply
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
_THINK_TAG = re.compile(r"</?think>")


class Reflection(NamedTuple):
    thought: str  # empty where a reply has no room for one
    turn: Turn  # the thought as a turn of its own
    inline: bool = False  # it opens the next reply instead

    def before(self, reply: str) -> str:
        """Put the thought in front of a reply's text, after any reasoning block."""
        if not self.thought:
            return reply
        start = answer_start(reply) or 0
        reasoning, answer = reply[:start], reply[start:].lstrip()
        if answer.startswith("Thought:"):
            opened = f"Thought: {self.thought}{answer.removeprefix('Thought:')}"
        elif answer.startswith("Action"):
            opened = f"Thought: {self.thought}\n{answer}"
        else:
            opened = f"{self.thought}\n{answer}"
        return f"{reasoning}\n{opened}".strip()


def reflection_for(tree: Tree, settings: Splice, reason: str, *place: object) -> Reflection:
    """Use the judge's `reason` where that is wanted and given, or else a sentence drawn by `place`."""
    form, action = tree.reflection_form, tree.reflection_action
    # A tag that the judge quotes must not become the reflection's own action.
    thought = (_TAG if form else _THINK_TAG).sub("", reason)
    if settings.reflection != "judge" or not thought:
        choices = settings.reflections or SENTENCES
        thought = choices[derive_seed(*place) % len(choices)]
    if form:
        turn = replace(form, reply=form.reply.replace(THOUGHT, thought))
    else:
        turn = Turn(format_reply(action, thought), action, REFLECTION_ANSWER, reflection=True)
    inline = settings.style == "inline" or (settings.style == "auto" and tree.inline_reflections)
    return Reflection(thought, turn, inline)
