"""One real play of an environment that is not repeatable, beside the stored turns that it follows.

A replay may be given other ids than the stored play was. Stored replies are played with the new ids, and new
observations are stored with the old ones, so that a tree reads as one world and each play is true to itself.
"""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from difflib import SequenceMatcher
from typing import Self

from agentr.chat.messages import Call, Conversation
from agentr.chat.replies import Reply
from agentr.chat.turns import Turn
from agentr.errors import EnvironmentFault

# An escape in JSON text is no part of the word after it. A time or a UUID is one word.
_WORD = re.compile(r"\\u[0-9a-f]{4}|\\[nrt]|\w+(?:[-:.]\w+)*")
_ALIGNED_WORDS = 2000  # texts of unequal length are compared up to here
_LETTER_ID = 6


class Diverged(EnvironmentFault):
    """A replay refused a step that the stored play took, or the reverse, or ended early."""


def _renamed(text: str, names: Mapping[str, str]) -> str:
    return _WORD.sub(lambda word: names.get(word[0], word[0]), text)


def _renamed_reply(reply: Reply, names: Mapping[str, str]) -> Reply:
    try:  # as JSON text, since an id may be a number
        arguments = [
            json.loads(_renamed(json.dumps(call.arguments, ensure_ascii=False), names)) for call in reply.calls
        ]
    except ValueError:
        return reply
    return reply._replace(
        text=_renamed(reply.text, names),
        action=reply.action and _renamed(reply.action, names),
        reasoning=_renamed(reply.reasoning, names),
        calls=tuple(Call(call.name, own) for call, own in zip(reply.calls, arguments, strict=True)),
    )


def _word_pairs(stored: str, live: str) -> Iterable[tuple[str, str]]:
    old, new = _WORD.findall(stored), _WORD.findall(live)
    if len(old) == len(new):
        return zip(old, new, strict=True)
    blocks = SequenceMatcher(None, old[:_ALIGNED_WORDS], new[:_ALIGNED_WORDS]).get_opcodes()
    return (pair for _, a, b, c, d in blocks if b - a == d - c for pair in zip(old[a:b], new[c:d], strict=True))


def _are_ids(old: str, new: str) -> bool:
    digits = [any(map(str.isdigit, word)) for word in (old, new)]
    return all(digits) or (len(old) == len(new) and (any(digits) or len(old) >= _LETTER_ID))


@dataclass
class LivePlay:
    opening: Conversation
    steps: list[Turn] = field(default_factory=list)  # those that reached the environment
    names: dict[str, str] = field(default_factory=dict)  # from a stored id to this play's
    _unchanged: list[str] = field(default_factory=list)  # text that both plays were shown

    @classmethod
    def following(cls, stored: Conversation, opening: Conversation) -> Self:
        play = cls(opening)
        play._compare(*("\n".join(message.content for message in each.messages) for each in (stored, opening)))
        return play

    def add(self, step: Turn, stored_observation: str | None) -> None:
        """Add a step. `stored_observation` is what this step had in a stored play, if there was one."""
        self.steps.append(step)
        if stored_observation is not None:
            self._compare(stored_observation, step.observation)

    def copy(self) -> Self:
        return replace(self, steps=list(self.steps), names=dict(self.names), _unchanged=list(self._unchanged))

    def _compare(self, stored: str, live: str) -> None:
        """Learn which ids have changed. A word that also occurs unchanged is left alone, since it may mean either."""
        if stored == live:
            self._unchanged.append(stored)
            return
        pairs = list(_word_pairs(stored, live))
        self._unchanged.append(" ".join(old for old, new in pairs if old == new))
        fixed = set(_WORD.findall(" ".join(self._unchanged)))
        self.names |= {old: new for old, new in pairs if old not in fixed and _are_ids(old, new)}

    def to_play(self, reply: Reply) -> Reply:
        return _renamed_reply(reply, self.names) if self.names else reply

    def as_stored(self, text: str) -> str:
        if not self.names:
            return text
        return _renamed(text, {new: old for old, new in self.names.items()})

    def to_store(self, turn: Turn, reply: Reply) -> Turn:
        """Give the stored ids back to `turn`, which was played for `reply`."""
        if not self.names:
            return turn
        prompt = turn.prompt
        if prompt is not None:
            prompt = replace(prompt, messages=tuple(message.rewritten(self.as_stored) for message in prompt.messages))
        return replace(
            turn,
            reply=reply.text,
            action=reply.action,
            reasoning=reply.reasoning,
            calls=reply.calls,
            observation=self.as_stored(turn.observation),
            results=tuple(map(self.as_stored, turn.results)),
            prompt=prompt,
        )

    def in_place_of(self, turns: Sequence[Turn]) -> list[Turn]:
        """Return `turns` with this play's steps in the places of those that reached the environment."""
        steps = iter(self.steps)
        return [next(steps, turn) if turn.reaches_environment else turn for turn in turns]
