"""Which of the calls that a program makes at once is answered next. They arrive in any order.

A turn records a mark of the call that followed it, and a replay waits for that very call, however late it comes. Only a
new step waits a moment for more calls, so that equal seeds give equal trees.
"""

import asyncio
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple, Self

from agentr.chat.calls import to_json
from agentr.chat.messages import Conversation
from agentr.envs.agent.calls import ModelCall, ModelCalls
from agentr.seeds import digest

_WORD = re.compile(r"\w+(?:[-:.]\w+)*")  # a time or a UUID is one word
_WORDS_KEPT = 24
_SETTLE_SECONDS = 0.2  # for calls that nobody knows of
_PATIENCE_SECONDS = 10.0  # for calls that the record shows
_SHORT_PATIENCE_SECONDS = 2.0  # for one whose words may just have changed


class Mark(NamedTuple):
    """Tells a prompt from others, even where a replay shows it another time or other ids."""

    shape: str = ""  # a digest of the words without digits
    words: str = ""  # and a short one of each of the last words with digits
    among: int = 1  # the calls that were waiting, this one included

    @classmethod
    def of(cls, prompt: Conversation, among: int = 1) -> Self:
        fixed, changing = _split(prompt)
        return cls(digest(fixed), " ".join(digest(word)[:3] for word in changing[-_WORDS_KEPT:]), among)

    def is_exactly(self, other: "Mark") -> bool:
        return (self.shape, self.words) == (other.shape, other.words)

    def likeness(self, other: "Mark") -> tuple[bool, int]:
        pairs = zip(reversed(self.words.split()), reversed(other.words.split()), strict=False)
        return self.shape == other.shape, sum(ours == theirs for ours, theirs in pairs)


class CallOrder:
    """Chooses among the calls of one run of the program. `ended` is that run's end."""

    def __init__(self, calls: ModelCalls, ended: asyncio.Future[Any]) -> None:
        self._calls = calls
        self._ended = ended
        self._settled: list[ModelCall] = []  # those that had come by the end of the last wait, and so go first

    async def wait_for_any(self) -> None:
        await self._until(lambda: self._calls.waiting)

    async def wait_for_more(self, expected: Mark | None) -> None:
        """Wait until the call to answer next has come, in a program that may make several at once."""
        waiting = self._calls.waiting
        self._settled = [call for call in self._settled if call in waiting]
        if expected is None:
            if not self._settled:
                await self._until(lambda: False, _SETTLE_SECONDS)
                self._settled = list(waiting)
            return

        def has_come() -> bool:
            return any(map(expected.is_exactly, self._marks()))

        # A prompt that holds the time never comes exactly, so it is chosen from as many calls as before.
        await self._until(lambda: has_come() or len(waiting) >= expected.among, _PATIENCE_SECONDS)
        if expected.among == 1:
            await self._until(lambda: self.has_one_like(expected), _SHORT_PATIENCE_SECONDS)
            await self._until(has_come, _SETTLE_SECONDS)

    def has_one_like(self, expected: Mark) -> bool:
        return any(mark.shape == expected.shape for mark in self._marks())

    def choose(self, expected: Mark | None) -> ModelCall:
        """Take the call most like the one expected. Ties go by the text, in which ids and times count last."""
        waiting = self._calls.waiting
        if len(waiting) == 1:
            return waiting[0]
        ordered = sorted(waiting, key=lambda call: _split(call.request.prompt))
        if expected is None:
            return min(ordered, key=lambda call: call not in self._settled)
        return max(ordered, key=lambda call: expected.likeness(Mark.of(call.request.prompt)))

    def _marks(self) -> list[Mark]:
        return [Mark.of(call.request.prompt) for call in self._calls.waiting]

    async def _until(self, condition: Callable[[], object], seconds: float | None = None) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not (condition() or self._ended.done()):
                    self._calls.changed.clear()
                    await self._calls.changed.wait()


def _split(prompt: Conversation) -> tuple[list[str], list[str]]:
    """Split the words of a prompt's first and last messages into those without digits and those with."""
    ends = (*prompt.messages[:2], *prompt.messages[2:][-2:])
    texts = (f"{each.content} {to_json([call.arguments for call in each.tool_calls])}" for each in ends)
    fixed: list[str] = []
    changing: list[str] = []
    for word in _WORD.findall(" ".join(texts)):
        (fixed if word.isalpha() else changing).append(word)
    return fixed, changing
