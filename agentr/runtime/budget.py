"""`budget.tokens`: the prompt and reply tokens that a run has spent, and the stop at its cap."""

import asyncio
import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from agentr.chat.messages import Message, Schema
from agentr.config import Budget
from agentr.errors import BudgetSpent
from agentr.samplers.base import Completion, Request, Sampler
from agentr.store.run import Run
from agentr.store.spending import add_spending

log = logging.getLogger(__name__)
_SECONDS_BETWEEN_WRITES = 5.0
_CHARACTERS_IN_A_TOKEN = 3  # on the low side, so that an estimate errs toward stopping early


class Meter:
    """Counts tokens. Near the cap fewer requests run at once, so that a run overshoots it by about one request."""

    def __init__(self, cap: int | None, run: Run | None) -> None:
        self._cap = cap
        self._run = run
        self._stored = add_spending(run, 0) if run else 0  # by earlier commands and other shards too
        self._unstored = 0
        self._reserved = 0  # the most that the requests in flight may cost
        self._stored_at = time.monotonic()
        self._answered = asyncio.Condition()
        self._estimates = False

    @property
    def spent(self) -> int:
        return self._stored + self._unstored

    async def sample(self, sampler: Sampler, request: Request) -> Completion:
        if self._cap is None:
            completion = await sampler.sample(request)
            self.count(completion.prompt_tokens + completion.completion_tokens)
            return completion
        prompt = _estimate(request.messages, request.tools)
        await self._reserve(prompt + request.max_tokens, self._cap)
        try:
            completion = await sampler.sample(request)
            used = completion.prompt_tokens + completion.completion_tokens
            if not used and not self._estimates:
                self._estimates = True
                log.warning("The server reports no token counts, so budget.tokens estimates them from the text.")
            self.count(used or prompt + _estimate([completion.message], ()))
            return completion
        finally:
            self._reserved -= prompt + request.max_tokens
            async with self._answered:
                self._answered.notify_all()

    async def _reserve(self, tokens: int, cap: int) -> None:
        async with self._answered:
            await self._answered.wait_for(lambda: not self._reserved or self.spent + self._reserved < cap)
            if self.spent >= cap:
                onward = "carry on" if self._run else "start again"
                raise BudgetSpent(
                    f"Stopped after {self.spent:,} tokens, since budget.tokens is {cap:,}. To {onward}, run the same "
                    "command with a higher --set budget.tokens=N."
                )
            self._reserved += tokens

    def count(self, tokens: int) -> None:
        self._unstored += tokens
        if time.monotonic() - self._stored_at >= _SECONDS_BETWEEN_WRITES:
            self.store()

    def store(self) -> None:
        if self._run and self._unstored:
            self._stored, self._unstored = add_spending(self._run, self._unstored), 0
        self._stored_at = time.monotonic()


def _estimate(messages: Sequence[Message], tools: Sequence[Schema]) -> int:
    texts = (each.content + each.reasoning + str(each.tool_calls or "") for each in messages)
    return 1 + (sum(map(len, texts)) + len(str(tools or ""))) // _CHARACTERS_IN_A_TOKEN


_current: ContextVar[Meter | None] = ContextVar("meter", default=None)


@contextmanager
def metering(budget: Budget, run: Run | None) -> Iterator[None]:
    """Count the requests of every policy within the block: the actor's, a judge's and a teacher's."""
    meter = Meter(budget.tokens, run)
    token = _current.set(meter)
    try:
        yield
    finally:
        _current.reset(token)
        meter.store()


def count_tokens(tokens: int) -> None:
    """Count tokens that no policy sampled, such as those of the other models that an agent calls."""
    meter = _current.get()
    if meter is not None:
        meter.count(tokens)


class Metered:
    """A sampler whose requests go through the meter, if a command has one."""

    def __init__(self, sampler: Sampler) -> None:
        self._sampler = sampler

    async def sample(self, request: Request) -> Completion:
        meter = _current.get()
        if meter is None:
            return await self._sampler.sample(request)
        return await meter.sample(self._sampler, request)

    async def use(self, adapter: Path | None) -> None:
        await self._sampler.use(adapter)

    async def release(self) -> None:
        await self._sampler.release()

    async def close(self) -> None:
        await self._sampler.close()
