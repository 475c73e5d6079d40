"""The turn in which the actor admits an error."""

from collections.abc import Sequence

from agentr.chat.replies import format_reply
from agentr.envs.episode import REFLECTION_ANSWER
from agentr.seeds import derive_seed
from agentr.types import Turn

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


def reflection_turn(action: str, reason: str, sentences: Sequence[str], *place: object) -> Turn:
    """The judge's reason where there is one, else a sentence drawn by `place`."""
    choices = sentences or SENTENCES
    thought = reason.replace("<think>", "").replace("</think>", "") or choices[derive_seed(*place) % len(choices)]
    return Turn(format_reply(action, thought), action, REFLECTION_ANSWER, reflection=True)
