"""Plain batches through `generate`, for architectures that the prefix cache does not fit."""

from collections import deque
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import sdpa_kernel
from transformers import GenerationConfig

from agentr.model.gpu import ATTENTION_FOR_ANY_SHAPE
from agentr.samplers.local.drawing import Job, draw_tokens

_BATCH_TOKENS = {"cpu": 6_000}
_ACCELERATOR_BATCH_TOKENS = 48_000


class PlainEngine:
    def __init__(self, model: Any) -> None:
        self.model = model
        self.waiting: deque[Job] = deque()
        self._batch_tokens = _BATCH_TOKENS.get(model.device.type, _ACCELERATOR_BATCH_TOKENS)
        model.generation_config = GenerationConfig(pad_token_id=0)  # the model's own penalties must not apply

    @property
    def busy(self) -> bool:
        return bool(self.waiting)

    @torch.inference_mode()
    @sdpa_kernel(ATTENTION_FOR_ANY_SHAPE)
    def step(self) -> list[Job]:
        jobs = self._next_batch()
        width = max(len(job.prompt) for job in jobs)
        device = self.model.device
        ids = torch.tensor([[0] * (width - len(job.prompt)) + job.prompt for job in jobs], device=device)
        mask = torch.arange(width, device=device) >= ids.new_tensor([[width - len(job.prompt)] for job in jobs])

        def choose(_: Tensor, logits: Tensor) -> Tensor:
            """Draw by each request's own seed, and leave `generate` no other choice."""
            live = [(row, job) for row, job in enumerate(jobs) if not job.finished]
            draws = draw_tokens(logits, live)
            forced = torch.full_like(logits, -torch.inf)
            for row, job in live:
                job.accept(draws[job])
                forced[row, draws[job].token] = 0
            return forced

        def finished(*_: Any, **__: Any) -> Tensor:
            return torch.tensor([job.finished for job in jobs], device=device)

        self.model.generate(
            input_ids=ids,
            attention_mask=mask.long(),
            max_new_tokens=max(job.max_tokens for job in jobs),
            logits_processor=[choose],
            stopping_criteria=[finished],
        )
        return jobs

    def _next_batch(self) -> list[Job]:
        jobs = [self.waiting.popleft()]
        # One length limit for the batch, so that a long prompt is never carried past the context.
        while self.waiting and self.waiting[0].max_tokens == jobs[0].max_tokens:
            longest = max(len(job.prompt) + job.max_tokens for job in (*jobs, self.waiting[0]))
            if longest * (len(jobs) + 1) > self._batch_tokens:
                break
            jobs.append(self.waiting.popleft())
        return jobs
