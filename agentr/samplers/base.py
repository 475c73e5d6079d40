"""The protocol of a generation backend. A sampler takes one request; batching is the engine's job."""

import asyncio
import logging
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from agentr.chat.calls import CallSyntax
from agentr.chat.messages import Call, Conversation, Message, Schema
from agentr.chat.replies import answer_start
from agentr.chat.rules import Rules

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Request:
    messages: Sequence[Message]
    seed: int
    max_tokens: int
    temperature: float = 1.0  # 0 is greedy
    top_p: float = 1.0
    stop: tuple[str, ...] = ()
    logprobs: bool = False
    group: str = ""  # requests of one group share a prefix, so they should reach the same replica
    tools: tuple[Schema, ...] = ()
    may_call: bool = True  # False for the judge, who sees the tools and answers in words
    rules: Rules | None = None  # of a program's call. With no `max_tokens` there, only the context ends its reply
    schema: dict[str, Any] | None = None  # for `TokenSampler.generate`: decode one JSON value that fits it
    scored: bool = False  # nobody chose its temperature of 0, so a model that reasons takes its own generation_config
    top_k: int = 0  # 0 leaves every token in
    limit_is_chosen: bool = False  # the user set `max_tokens`, so reasoning does not raise it

    @property
    def conversation(self) -> Conversation:
        return Conversation(tuple(self.messages), self.tools)

    def protocol(self, *, native: bool) -> str:
        """Name the way in which the tools were shown, for `Completion.protocol`."""
        if not self.tools:
            return ""
        return "native" if native else "text"


@dataclass(frozen=True, slots=True)
class Completion:
    text: str  # without reasoning and the end-of-turn token; through the first stop string, if one ended it
    cut_short: bool = False  # ended by max_tokens or by the context
    prompt_tokens: int = 0
    completion_tokens: int = 0
    token_ids: tuple[int, ...] = ()  # exactly the sampled ids, where the backend tells them
    logprobs: tuple[float, ...] = ()  # if asked for: one for each id, at the request's temperature
    prompt_ids: Sequence[int] = ()  # with the log-probabilities: the ids that the reply was sampled after
    stop_in_reasoning: bool = False  # its reasoning block held a stop string, which did not end it
    reasoning: str = ""
    calls: tuple[Call, ...] = ()  # those that a server took out of the text
    syntax: CallSyntax | None = None  # or the chat template's way to write them in it
    protocol: str = ""  # how the request's tools were shown, if it had any: native or text
    trimmed: bool = False  # the server wrote on after a stop string
    mended: bool = False  # it was decoded again, under its call's rules. In RL, the ids are the free reply's

    @property
    def message(self) -> Message:
        return Message("assistant", self.text, reasoning=self.reasoning, tool_calls=self.calls)


@dataclass(frozen=True, slots=True)
class Generated:
    ids: Sequence[int]  # with the stop token, if one was sampled
    logprobs: Sequence[float] = ()


class Sampler(Protocol):
    """Making one is cheap: the model loads on the first request after `use`. It serves one event loop."""

    async def use(self, adapter: Path | None) -> None:
        """Sample from this PEFT folder from now on, or from the base model. No request is in flight."""

    async def sample(self, request: Request) -> Completion:
        """Raises `ContextOverflow` for a prompt that is too long, else `RequestFault` or `BackendError`."""

    async def release(self) -> None:
        """Give memory back, for the trainer. No request is in flight; a later one starts the engine again."""

    async def close(self) -> None:
        """End for good, leaving no process or connection. Safe at any point, and more than once."""


class Once:
    """Set-up that many requests await together. They share its failure, and cancelling one of them spares it."""

    def __init__(self, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
        self._work = work
        self._task: asyncio.Task[None] | None = None

    async def __call__(self) -> None:
        if self._task is None:
            self._task = asyncio.create_task(self._work())
        await asyncio.shield(self._task)

    async def reset(self) -> None:
        """Stop the work if it is under way. The next call does it again."""
        task, self._task = self._task, None
        if task is not None and not task.done():
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)


def announce_protocol(model: str, *, native: bool) -> None:
    way = "native, in the model's own form" if native else "text, in Agent-R1's <tool_call> protocol"
    log.info("Tool calls for %s are %s.", model, way)


def through_stop(text: str, stop: Sequence[str]) -> str | None:
    """Cut the text after its first stop string, or return None if it holds none."""
    ends = [text.index(mark) + len(mark) for mark in stop if mark in text]
    return text[: min(ends)] if ends else None


def through_answer_stop(text: str, stop: Sequence[str]) -> str | None:
    """Cut as `through_stop` does, but one in the reasoning block, or in the space after it, does not count."""
    start = answer_start(text)
    if start is None:
        return None
    if start:
        start = len(text) - len(text[start:].lstrip())
    kept = through_stop(text[start:], stop)
    return kept and text[:start] + kept


def stop_in_reasoning(text: str, stop: Sequence[str]) -> bool:
    return through_stop(text[: answer_start(text)], stop) is not None
