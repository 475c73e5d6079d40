"""The turn in which the actor admits an error."""

import re
from collections.abc import Sequence
from dataclasses import replace

from agentr.chat.grammar import THOUGHT
from agentr.chat.replies import format_reply
from agentr.chat.turns import REFLECTION_ANSWER, Turn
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


def reflection_turn(
    action: str, reason: str, sentences: Sequence[str], *place: object, form: Turn | None = None
) -> Turn:
    """The judge's reason where there is one, else a sentence drawn by `place`. `form` is the tree's, if it has one."""
    choices = sentences or SENTENCES
    # A tag that the judge quotes must not become the reflection's own action.
    reason = _TAG.sub("", reason) if form else reason.replace("<think>", "").replace("</think>", "")
    thought = reason or choices[derive_seed(*place) % len(choices)]
    if form:
        return replace(form, reply=form.reply.replace(THOUGHT, thought))
    return Turn(format_reply(action, thought), action, REFLECTION_ANSWER, reflection=True)
