"""Continuous batching over the prefix cache: requests join and leave at every step, and no token is computed twice.

A request that draws what an earlier one drew at the same place needs no forward pass: the cache remembers which
range of the uniform number led to which token.
"""

from collections import deque
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.nn.attention import sdpa_kernel

from agentr.errors import BackendError
from agentr.model.attention import Segment, SlotAttention, tree_logits
from agentr.model.blocks import BlockAttention
from agentr.model.gpu import ATTENTION_FOR_ANY_SHAPE
from agentr.samplers.local.cache import CachedLayout, PrefixCache, Token
from agentr.samplers.local.drawing import Job, draw_tokens

_STEP_TOKENS = {"cpu": 768}
_ACCELERATOR_STEP_TOKENS = 4096


@dataclass(eq=False)
class _Running:
    job: Job
    path: list[Token] = field(default_factory=list)
    slots: list[int] = field(default_factory=list)


class TreeEngine:
    def __init__(self, model: Any, cache_bytes: float, attention: type[SlotAttention] = BlockAttention) -> None:
        self.model = model
        self.attention = attention
        self.waiting: deque[Job] = deque()
        self.computed_tokens = 0
        self._running: list[_Running] = []
        self._step_tokens = _STEP_TOKENS.get(model.device.type, _ACCELERATOR_STEP_TOKENS)
        self.cache = PrefixCache(1)
        token = self.cache.pin(self.cache.root, 0)
        with torch.inference_mode():
            self._forward([([token.slot], [token])], [token])  # shows what one token costs
        self.cache = PrefixCache(int(cache_bytes // sum(table.nbytes for table in self.cache.tables)))

    @property
    def busy(self) -> bool:
        return bool(self.waiting or self._running)

    @torch.inference_mode()
    @sdpa_kernel(ATTENTION_FOR_ANY_SHAPE)
    def step(self) -> list[Job]:
        """Advance every request that fits, and return those that finished."""
        self._admit()
        work, scheduled = self._schedule()
        ready = [run for run in self._running if not run.job.finished and run.path[-1] in scheduled]
        if work:
            tips = {tip: row for row, tip in enumerate(dict.fromkeys(run.path[-1] for run in ready))}
            logits = self._forward(work, list(tips))
            draws = draw_tokens(logits, [(tips[run.path[-1]], run.job) for run in ready])
            for run in ready:
                run.path[-1].remember(run.job.style, draws[run.job])
            for run in ready:
                self._follow_known_draws(run)
        finished = [run for run in self._running if run.job.finished]
        self._running = [run for run in self._running if not run.job.finished]
        for run in finished:
            self.cache.unpin(run.path)
        return [run.job for run in finished]

    def _admit(self) -> None:
        """Start a request only if the cache could hold all running ones at their longest."""
        reserved = sum(run.job.max_tokens - len(run.job.ids) for run in self._running)
        while self.waiting:
            job = self.waiting[0]
            needed = len(job.prompt) + job.max_tokens
            if self.cache.pinned + reserved + needed > self.cache.capacity:
                if self._running:
                    return
                raise BackendError(
                    f"A request needs {needed:,} tokens and the cache holds {self.cache.capacity:,}. "
                    "Raise engine.cache_gb."
                )
            run = _Running(self.waiting.popleft())
            self._extend(run, job.prompt)
            self._follow_known_draws(run)
            self._running.append(run)
            reserved += job.max_tokens - len(job.ids)

    def _extend(self, run: _Running, ids: list[int]) -> None:
        token = run.path[-1] if run.path else self.cache.root
        for id in ids:
            token = self.cache.pin(token, id)
            run.path.append(token)
            run.slots.append(token.slot)

    def _follow_known_draws(self, run: _Running) -> None:
        job = run.job
        while not job.finished:
            known = (run.path[-1].draws or {}).get(job.style, ())
            draw = next((draw for draw in known if draw.low <= job.uniform < draw.high), None)
            if draw is None:
                return
            job.accept(draw)
            if not job.finished:
                self._extend(run, [draw.token])

    def _schedule(self) -> tuple[list[tuple[list[int], list[Token]]], set[Token]]:
        """List for each request the slots of its path and the tokens at its end that nobody else computes."""
        work = []
        scheduled: set[Token] = set()
        budget = self._step_tokens
        for run in self._running:
            path = run.path
            if run.job.finished or path[-1] in scheduled:
                continue
            start = len(path) - 1  # the last token always passes through, for its logits
            while start and not (path[start - 1].computed or path[start - 1] in scheduled):
                start -= 1
            end = len(path)
            if start < end - 1:  # a prefill waits for room in a step, and decoding never does
                end = min(end, start + budget)
            if end > start:
                budget = max(0, budget - (end - start))
                scheduled.update(path[start:end])
                work.append((run.slots[:end], path[start:end]))
        return work, scheduled

    def _forward(self, work: list[tuple[list[int], list[Token]]], tips: list[Token]) -> torch.Tensor:
        work.sort(key=lambda entry: entry[0])
        tokens = [token for _, new in work for token in new]
        segments = [Segment(np.array(slots, dtype=np.int64), len(new)) for slots, new in work]
        columns = [(token.id, token.depth, token.slot) for token in tokens]
        ids, depths, slots = torch.tensor(columns, device=self.model.device).T.contiguous()
        place = {token: index for index, token in enumerate(tokens)}
        wanted = ids.new_tensor([place[tip] for tip in tips])
        layout = CachedLayout(self.attention(segments, slots), self.cache)
        logits = tree_logits(self.model, ids, depths, layout, wanted)
        for token in tokens:
            token.computed = True
        self.computed_tokens += len(tokens)
        return logits
