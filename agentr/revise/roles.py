"""Tell what kind of prompt each reply answered, for agents that rebuild their prompt or have several roles."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from agentr.chat.messages import Conversation
from agentr.chat.turns import Turn

_CLAUSE_END = re.compile(r"[.:!?\n]")
_NUMBER = re.compile(r"\d+")


class Role(NamedTuple):
    instructions: tuple[str, ...]  # how the system message opens, and the tools
    request: str | None  # how the first other message opens; None if a history follows, whose start may be cut
    in_history: bool | None  # whether the program kept the reply as a message; None if it ended the episode

    def is_like(self, other: "Role") -> bool:
        return all(None in pair or pair[0] == pair[1] for pair in zip(self, other, strict=True))


def roles_of(opening: Conversation, turns: Sequence[Turn]) -> list[Role]:
    roles, role = [], _role(opening)
    for turn in turns:
        kept = turn.prompt is None or _has_history(turn.prompt)
        roles.append(role._replace(in_history=None if turn.done else kept))
        if turn.prompt:
            role = _role(turn.prompt)
    return roles


def _role(prompt: Conversation) -> Role:
    system = next((message.content for message in prompt.messages if message.role == "system"), "")
    request = next((message.content for message in prompt.messages if message.role != "system"), "")
    tools = sorted(tool["function"]["name"] for tool in prompt.tools)
    return Role((_opening(system), *tools), None if _has_history(prompt) else _opening(request), None)


def _opening(text: str) -> str:
    return _NUMBER.sub("0", _CLAUSE_END.split(text.lstrip()[:100])[0])


def _has_history(prompt: Conversation) -> bool:
    return any(message.role == "assistant" for message in prompt.messages)
