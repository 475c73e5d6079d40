"""The agent loop: the actor proposes a reply, and the episode takes it. Search and evaluation both use it."""

from collections import Counter

from agentr import activity
from agentr.chat.grammar import DEFAULT_GRAMMAR, Grammar, read_reply
from agentr.chat.messages import Conversation
from agentr.chat.replies import Reply
from agentr.concurrency import PriorityGate
from agentr.config import Sampling
from agentr.envs.episode import Episode
from agentr.errors import ContextOverflow
from agentr.files import sanitize
from agentr.samplers.base import ANY_TOOL, Completion, Request, Sampler
from agentr.seeds import derive_seed
from agentr.types import Ending


class Actor:
    """The model at work on one task.

    Older tasks pass the gate first. So only as many tasks advance as it takes to fill the engine, and their
    prefixes stay in its cache.
    """

    def __init__(self, sampler: Sampler, gate: PriorityGate, sampling: Sampling, group: str = "") -> None:
        self.sampling = sampling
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
        temperature: float,
        stop: tuple[str, ...] = (),
        *,
        logprobs: bool = False,
        may_call: bool = True,
        must_call: str = "",
    ) -> Completion | None:
        """None if the conversation no longer fits the context."""
        request = Request(
            history.messages,
            seed,
            max_tokens,
            temperature,
            self.sampling.top_p,
            stop,
            logprobs,
            self._group,
            history.tools,
            may_call,
            must_call,
        )
        await self._gate.enter(self._rank)
        try:
            completion = await self._sampler.sample(request)
        except ContextOverflow:
            self.counts["context_overflows"] += 1
            return None
        finally:
            self._gate.leave()
        activity.replied(completion.completion_tokens)
        self.tool_protocol = completion.protocol
        self.counts["model_calls"] += 1
        self.counts["prompt_tokens"] += completion.prompt_tokens
        self.counts["completion_tokens"] += completion.completion_tokens
        if completion.stop_in_reasoning:
            self.counts["stops_passed_in_reasoning"] += 1
        return completion

    async def propose(self, history: Conversation, seed: int, grammar: Grammar = DEFAULT_GRAMMAR) -> Reply | None:
        sampling = self.sampling
        stop = tuple(dict.fromkeys([*sampling.stop, *grammar.stop]))
        completion = await self.complete(
            history,
            seed,
            min(sampling.max_tokens, grammar.max_tokens or sampling.max_tokens),
            sampling.temperature,
            stop,
            logprobs=self.sampled is not None,
            may_call=grammar.tool_choice != "none",
            must_call=(grammar.required_tool or ANY_TOOL) if grammar.tool_choice == "required" else "",
        )
        if completion is None:
            return None
        if self.sampled is not None:
            self.sampled.append(completion)
        reply = read_reply(grammar, completion.message.rewritten(sanitize), completion.cut_short, completion.syntax)
        self.counts["replies_without_action"] += reply.empty
        self.counts["replies_trimmed"] += reply.trimmed or completion.trimmed
        self.counts["replies_truncated"] += reply.truncated
        return reply


def ending_of(done: bool, turns_used: int, max_turns: int) -> Ending | None:
    return Ending.DONE if done else Ending.TURNS if turns_used >= max_turns else None


async def play_out(actor: Actor, episode: Episode, max_turns: int, seed: int) -> Ending:
    """Let the actor play up to `max_turns` more turns."""
    used = 0
    while (ending := ending_of(episode.done, used, max_turns)) is None:
        reply = await actor.propose(episode.conversation, derive_seed(seed, used), episode.grammar)
        if reply is None:
            return Ending.CONTEXT
        await episode.take(reply)
        used += 1
        activity.advance(1 / max_turns)
    return ending
