"""What the backends that work on token ids share: the template, the context limit and the stop strings."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import date
from functools import cached_property

from agentr.chat.calls import CallSyntax
from agentr.chat.replies import answer_start, split_reasoning
from agentr.config import Settings
from agentr.errors import ContextOverflow
from agentr.model.source import ModelText, load_text
from agentr.samplers.base import (
    Completion,
    Request,
    announce_protocol,
    stop_in_reasoning,
    through_answer_stop,
    through_stop,
)
from agentr.seeds import derive_seed


@dataclass(frozen=True, slots=True)
class Generated:
    ids: Sequence[int]  # with the stop token, if one was sampled
    logprobs: Sequence[float] = ()


class TokenSampler(ABC):
    def __init__(self, settings: Settings, today: date) -> None:
        self.settings = settings
        self._today = today

    @cached_property
    def text(self) -> ModelText:
        return load_text(self.settings, self._today)

    @cached_property
    def _call_syntax(self) -> CallSyntax | None:
        syntax = self.text.template.native_syntax
        announce_protocol(self.settings.model or "the model", native=syntax is not None)
        return syntax

    @abstractmethod
    async def generate(self, prompt: list[int], request: Request, max_tokens: int) -> Generated:
        """Sample until one of `text.stop_ids`, one of the request's stop strings, or `max_tokens`."""

    async def sample(self, request: Request) -> Completion:
        prompt = self.text.template.prompt(request.conversation)
        syntax = self._call_syntax if request.tools else None
        room = self.text.context - len(prompt)
        if room < 1:
            raise ContextOverflow(f"The prompt has {len(prompt)} tokens; the context holds {self.text.context}.")
        generated = await self._past_reasoning(prompt, request, min(request.max_tokens, room))
        ids = tuple(generated.ids)
        ended = bool(ids) and ids[-1] in self.text.stop_ids
        text = self.text.template.decode(ids[:-1] if ended else ids)
        stopped = through_answer_stop(text, request.stop)
        cut_short = not ended and stopped is None
        if cut_short and room < request.max_tokens:
            raise ContextOverflow(f"The reply reached the end of the context, at {self.text.context} tokens.")
        reasoning, answer = split_reasoning(stopped or text) if self.text.template.thinks else ("", stopped or text)
        return Completion(
            answer,
            cut_short,
            len(prompt),
            len(ids),
            token_ids=ids,
            logprobs=tuple(generated.logprobs) if request.logprobs else (),
            prompt_ids=prompt if request.logprobs else (),
            stop_in_reasoning=stop_in_reasoning(text, request.stop),
            reasoning=reasoning,
            syntax=syntax,
            protocol=("native" if syntax else "text") if request.tools else "",
        )

    async def _past_reasoning(self, prompt: list[int], request: Request, max_tokens: int) -> Generated:
        """An engine stops at any stop string. If that lay in the reasoning, sample on from the very same ids."""
        part = generated = await self.generate(prompt, request, max_tokens)
        asked, decode = request, self.text.template.decode
        while request.stop and 0 < len(generated.ids) < max_tokens and generated.ids[-1] not in self.text.stop_ids:
            text = decode(generated.ids)
            if through_answer_stop(text, request.stop) or not (part.ids and through_stop(text, asked.stop)):
                break
            stop = request.stop if answer_start(text) is not None else ("</think>",)
            asked = replace(request, stop=stop, seed=derive_seed(request.seed, len(generated.ids)))
            part = await self.generate([*prompt, *generated.ids], asked, max_tokens - len(generated.ids))
            generated = Generated([*generated.ids, *part.ids], [*generated.logprobs, *part.logprobs])
        return generated
