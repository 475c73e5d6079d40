"""What the backends that work on token ids share: the template, the context limit and the stop strings."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date
from functools import cached_property

from agentr.config import Settings
from agentr.errors import ContextOverflow
from agentr.model.source import ModelText, load_text
from agentr.samplers.base import Completion, Request, through_stop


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

    @abstractmethod
    async def generate(self, prompt: list[int], request: Request, max_tokens: int) -> Generated:
        """Sample until one of `text.stop_ids`, one of the request's stop strings, or `max_tokens`."""

    async def sample(self, request: Request) -> Completion:
        prompt = self.text.template.prompt(request.messages)
        room = self.text.context - len(prompt)
        if room < 1:
            raise ContextOverflow(f"The prompt has {len(prompt)} tokens; the context holds {self.text.context}.")
        generated = await self.generate(prompt, request, min(request.max_tokens, room))
        ids = tuple(generated.ids)
        ended = bool(ids) and ids[-1] in self.text.stop_ids
        text = self.text.template.decode(ids[:-1] if ended else ids)
        stopped = through_stop(text, request.stop)
        cut_short = not ended and stopped is None
        if cut_short and room < request.max_tokens:
            raise ContextOverflow(f"The reply reached the end of the context, at {self.text.context} tokens.")
        return Completion(stopped or text, cut_short, len(prompt), len(ids), ids, tuple(generated.logprobs))
