"""What the backends that work on token ids share: the template, the context limit and the stop strings."""

from abc import ABC, abstractmethod
from dataclasses import replace
from datetime import date
from functools import cached_property

from agentr.chat.calls import CallSyntax
from agentr.chat.reasoning import will_reason
from agentr.chat.replies import answer_start, split_reasoning
from agentr.config import ModelSpec
from agentr.errors import ContextOverflow
from agentr.model.source import ModelText, load_text
from agentr.samplers.base import (
    Completion,
    Generated,
    Request,
    announce_protocol,
    stop_in_reasoning,
    through_answer_stop,
    through_stop,
)
from agentr.samplers.constrained import ConstrainedReply
from agentr.samplers.limits import ReasoningLimit
from agentr.seeds import derive_seed


class TokenSampler(ABC):
    def __init__(self, spec: ModelSpec, today: date) -> None:
        self.spec = spec
        self._today = today
        self._reasoning_limit = ReasoningLimit(spec)

    @cached_property
    def text(self) -> ModelText:
        text = load_text(self.spec, self._today)
        text.template.require_readable()
        return text

    @cached_property
    def _call_syntax(self) -> CallSyntax | None:
        syntax = self.text.template.native_syntax
        announce_protocol(self.spec.model or "the model", native=syntax is not None)
        return syntax

    @abstractmethod
    async def generate(self, prompt: list[int], request: Request, max_tokens: int) -> Generated:
        """Sample under the request's `schema`, until one of its stop strings or `text.stop_ids`, or `max_tokens`."""

    async def sample(self, request: Request) -> Completion:
        if request.scored and will_reason(self.text.template.for_prompt(request.conversation)):
            temperature, top_p, top_k = self.text.own_sampling  # greedy reasoning may repeat itself without end
            request = replace(request, temperature=temperature, top_p=min(top_p, request.top_p), top_k=top_k)
        if request.rules and request.rules.constrains:
            reply = ConstrainedReply(request, request.rules, self.text, self.generate)
            return await reply.sample(self._sample_freely)
        return await self._sample_freely(request)

    async def _sample_freely(self, request: Request) -> Completion:
        template = self.text.template.for_prompt(request.conversation)
        prompt = template.prompt(request.conversation)
        syntax = self._call_syntax if request.tools else None
        room = self.text.context - len(prompt)
        if room < 1:
            raise self._overflow(f"The prompt has {len(prompt)} tokens; the context holds {self.text.context}.")
        generated = await self._past_reasoning(prompt, request, room)
        ids = tuple(generated.ids)
        ended = bool(ids) and ids[-1] in self.text.stop_ids
        text = template.decode(ids[:-1] if ended else ids, prompt)
        stopped = through_answer_stop(text, request.stop)
        cut_short = not ended and stopped is None
        unlimited = request.rules is not None and request.rules.max_tokens is None
        if cut_short and room < request.max_tokens and not unlimited:
            raise self._overflow(f"The reply reached the end of the context, at {self.text.context} tokens.")
        reasoning, answer = "", stopped or text
        if template.thinks:
            reasoning, answer = split_reasoning(answer)
        if cut_short and reasoning and not answer and not request.rules:
            self._reasoning_limit.report_cut(len(ids))
        completion = Completion(
            answer,
            cut_short,
            len(prompt),
            len(ids),
            token_ids=ids,
            stop_in_reasoning=stop_in_reasoning(text, request.stop),
            reasoning=reasoning,
            syntax=syntax,
            protocol=request.protocol(native=syntax is not None),
        )
        if request.logprobs:
            return replace(completion, logprobs=tuple(generated.logprobs), prompt_ids=prompt)
        return completion

    def _overflow(self, what: str) -> ContextOverflow:
        if self.text.context < self.spec.sampling.context:
            return ContextOverflow(f"{what} That is all that the model or its server takes.")
        return ContextOverflow(f"{what} Raise sampling.context.")

    async def _past_reasoning(self, prompt: list[int], request: Request, room: int) -> Generated:
        """Generate, and go on wherever the engine stopped for a stop string or the limit inside the reasoning."""
        template, limit = self.text.template, min(request.max_tokens, room)
        part = generated = await self.generate(prompt, request, limit)
        asked = request
        while part.ids and generated.ids[-1] not in self.text.stop_ids:
            text = template.decode(generated.ids, prompt)
            if through_answer_stop(text, request.stop):
                break
            if len(generated.ids) >= limit:
                if template.thinks and split_reasoning(text)[0] and not request.rules:
                    limit = min(self._reasoning_limit.raise_for_reasoning(request), room)
                if len(generated.ids) >= limit:
                    break
            elif not through_stop(template.spelled(part.ids), asked.stop):
                break
            stop = request.stop
            if stop and answer_start(text) is None:
                stop = (template.reasoning_end, "</think>")
            seed = derive_seed(request.seed, len(generated.ids))
            asked = replace(request, stop=tuple(dict.fromkeys(stop)), seed=seed)
            part = await self.generate([*prompt, *generated.ids], asked, limit - len(generated.ids))
            generated = Generated([*generated.ids, *part.ids], [*generated.logprobs, *part.logprobs])
        return generated
