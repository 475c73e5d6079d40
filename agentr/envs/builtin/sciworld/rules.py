"""What the simulator's text and score mean, whether it runs here or behind an AgentGym server."""

import re

from agentr.errors import EnvironmentFault

INSTRUCTIONS = (
    "You carry out a science task in a house, one action a turn.\n"
    "Actions: look around, look at X, look in X, open X, close X, go to ROOM, pick up X, put down X, move X to Y, "
    "pour X in Y, dunk X in Y, mix X, activate X, deactivate X, use X on Y, connect X to Y, disconnect X, read X, "
    "eat X, flush X, focus on X, inventory, task, wait (10 ticks), wait1.\n"
    "Open a door before you go through it. Focus only on what the task asks for: a wrong focus fails it. "
    "Answer a numbered menu with the number alone.\n"
    "Reply in this form:\nThought: <your reasoning>\nAction: <one action>"
)
REFLECTION_ACTION = "reflect"  # `wait` is a real action here
MAX_TURNS = 100
CREDIT = "ScienceWorld (Wang, Jansen, Côté and Ammanabrolu, 2022), Apache-2.0."

# The simulator has no flag for a refusal, so its messages are recognised by how they start or end.
_REFUSAL_STARTS = (
    "No known action",
    "Unknown action",
    "I'm not sure",
    "It's not clear",
    "Its not clear",
    "You can't",
    "You must disconnect",
    "That can't",
    "That is already",
    "That object",
    "That container is empty",
    "Something can't",
    "Connections must specify",
    "Ambiguous request: Multiple",  # unlike a menu, it offers no way on
)
_REFUSAL = re.compile(
    r"(?i:the )?[^\n.:]{1,200}? (?:"
    r"is not (?:open|openable|closeable|move?able|edible|a container|currently passable|something that can be \w+)"
    r"|is already (?:open|closed|activated|deactivated|connected, .*)"
    r"|is locked|isn't open, .*|is empty, so .*|appears broken, .*|can't be poured out.*|aren't able to move"
    r"|does not contain any liquids.*|doesn't appear to go anywhere"
    r")\.?\s*"
)
_FAULT = re.compile(
    r"\A\s*<?ERROR\b|\b(?:java|scala|py4j)\.[\w.$]{1,200}(?:Exception|Error)\b|An error occurred while calling"
)


def is_refusal(observation: str) -> bool:
    return observation.startswith(_REFUSAL_STARTS) or bool(_REFUSAL.fullmatch(observation))


def checked_text(text: str) -> str:
    """The simulator reports some of its own failures as observations. No actor should learn from those."""
    if _FAULT.search(text):
        raise EnvironmentFault(f"ScienceWorld failed and gave this as its observation: {text.strip()[:300]!r}")
    return text


def opening(description: str, room: str) -> str:
    return f"{checked_text(description)}\n{checked_text(room)}"


def outcome_of(score: float) -> float:
    """From a running score of 0 to 100, or below 0 for a failed task."""
    if not -100 <= score <= 100:
        raise EnvironmentFault(f"ScienceWorld gave the score {score}; it must lie between -100 and 100.")
    return max(score, 0) / 100
