"""The agent loop: the actor proposes a reply, and the episode takes it. Search and evaluation both use it."""

from collections import Counter
from contextlib import suppress
from dataclasses import replace
from typing import Any

from agentr import activity
from agentr.chat.grammar import DEFAULT_GRAMMAR, Grammar, read_reply
from agentr.chat.messages import Conversation
from agentr.chat.replies import OVERFLOW, Reply
from agentr.chat.rules import Rules
from agentr.chat.turns import Turn
from agentr.chat.usage import Usage, characters_in
from agentr.concurrency import PriorityGate
from agentr.config import Sampling
from agentr.envs.episode import Episode
from agentr.errors import ContextOverflow
from agentr.files import sanitize
from agentr.samplers.base import Completion, Request, Sampler
from agentr.samplers.limits import limit_of_call
from agentr.seeds import derive_seed
from agentr.types import Ending


class Actor:
    """The model at work on one task.

    Older tasks pass the gate first. So only as many tasks advance as it takes to fill the engine, and their
    prefixes stay in its cache.
    """

    def __init__(self, sampler: Sampler, gate: PriorityGate, sampling: Sampling, group: str = "") -> None:
        self.sampling = sampling
        self.temperature: float | None = sampling.temperature  # of its replies; evaluation has its own
        self.counts: Counter[str] = Counter()
        self.sampled: list[Completion] | None = None  # if a list: each reply's ids and log-probabilities, for RL
        self.tool_protocol = ""  # native or text, once a request with tools was answered
        self._sampler = sampler
        self._gate = gate
        self._rank = gate.next_rank()
        self._group = group

    async def complete(
        self,
        history: Conversation,
        seed: int,
        max_tokens: int,
        temperature: float | None,
        stop: tuple[str, ...] = (),
        *,
        may_call: bool = True,
    ) -> Completion | None:
        """None if the conversation no longer fits the context. With no temperature, the request is `scored`."""
        with suppress(ContextOverflow):
            return await self._sample(self._request(history, seed, max_tokens, temperature, stop, may_call=may_call))
        self.counts["context_overflows"] += 1
        return None

    def _request(
        self,
        history: Conversation,
        seed: int,
        max_tokens: int,
        temperature: float | None,
        stop: tuple[str, ...],
        **others: Any,
    ) -> Request:
        others |= {"group": self._group, "tools": history.tools, "scored": temperature is None}
        return Request(history.messages, seed, max_tokens, temperature or 0.0, self.sampling.top_p, stop, **others)

    async def _sample(self, request: Request) -> Completion:
        await self._gate.enter(self._rank)
        try:
            completion = await self._sampler.sample(request)
        finally:
            self._gate.leave()
        activity.replied(completion.completion_tokens)
        self.tool_protocol = completion.protocol or self.tool_protocol
        self.counts["model_calls"] += 1
        self.counts["prompt_tokens"] += completion.prompt_tokens
        self.counts["completion_tokens"] += completion.completion_tokens
        if completion.stop_in_reasoning:
            self.counts["stops_passed_in_reasoning"] += 1
        return completion

    async def propose(self, history: Conversation, seed: int, grammar: Grammar = DEFAULT_GRAMMAR) -> Reply | None:
        """Sample the next reply. None if the prompt is too long, unless a program sent it and can be told so."""
        sampling, rules, for_rl = self.sampling, grammar.rules, self.sampled is not None
        stop = tuple(dict.fromkeys([*sampling.stop, *grammar.stop]))
        wishes = {"logprobs": for_rl, "limit_is_chosen": sampling.max_tokens is not None}
        request = self._request(history, seed, sampling.reply_tokens, self.temperature, stop, **wishes)
        try:
            completion = await self._sample(self._under(rules, request) if rules else request)
        except ContextOverflow as overflow:
            if rules:
                return Reply("", OVERFLOW, usage=Usage(overflow=str(overflow)))
            self.counts["context_overflows"] += 1
            return None
        if self.sampled is not None:
            self.sampled.append(completion)
        reply = read_reply(grammar, completion.message.rewritten(sanitize), completion.cut_short, completion.syntax)
        self.counts["replies_without_action"] += reply.empty
        self.counts["replies_trimmed"] += reply.trimmed or completion.trimmed
        self.counts["replies_truncated"] += reply.truncated
        if not rules:
            return reply
        stopped_by = next((mark for mark in rules.stop if completion.text.endswith(mark)), "")
        usage = Usage(completion.prompt_tokens, completion.completion_tokens, characters_in(history), stopped_by)
        return reply._replace(usage=usage)

    def _under(self, rules: Rules, request: Request) -> Request:
        """Put a request under the rules of a program's call."""
        limit = limit_of_call(rules.max_tokens, self.sampling)
        return replace(
            request,
            max_tokens=limit or self.sampling.context,
            may_call=rules.tool_choice != "none",
            rules=rules._replace(max_tokens=limit),
        )


def lost_to_overflow(turn: Turn) -> bool:
    """Whether a program was told that its prompt is too long, and gave up. That says nothing of the actor."""
    return turn.action == OVERFLOW and turn.done and not turn.outcome


def ending_of(done: bool, turns_used: int, max_turns: int) -> Ending | None:
    return Ending.DONE if done else Ending.TURNS if turns_used >= max_turns else None


async def play_out(actor: Actor, episode: Episode, max_turns: int, seed: int) -> Ending:
    """Let the actor play up to `max_turns` more turns."""
    used = 0
    while (ending := ending_of(episode.done, used, max_turns)) is None:
        reply = await actor.propose(episode.conversation, derive_seed(seed, used), episode.grammar)
        if reply is None and episode.cut_last_results():
            actor.counts["context_overflows"] -= 1
            continue
        if reply is None:
            return Ending.CONTEXT
        if lost_to_overflow(await episode.take(reply)):
            episode.turns.pop()
            episode.close()
            actor.counts["context_overflows"] += 1
            return Ending.CONTEXT
        used += 1
        activity.advance(1 / max_turns)
    return ending
