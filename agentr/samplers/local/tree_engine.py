"""Continuous batching over the prefix cache: requests join and leave at every step, and no token is computed twice.

A request that draws what an earlier one drew at the same place needs no forward pass: the cache remembers which
range of the uniform number led to which token. Where a reply is likely to copy from its prompt, a pass also computes
a draft of its next tokens.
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
from agentr.samplers.local.drafts import Guess, Record, as_text, look_up
from agentr.samplers.local.drawing import Job, draw_tokens

_STEP_TOKENS = {"cpu": 768}
_ACCELERATOR_STEP_TOKENS = 4096
# What a pass costs whatever it computes, in tokens: for reading the weights, and for reading each cached key.
_PASS_COST = {"cpu": 40}
_ACCELERATOR_PASS_COST = 512
_KEY_COST = 1 / 1500
_Work = dict["_Running", tuple[list[int], list[Token]]]  # a path's slots, and the tokens at its end to compute


@dataclass(eq=False)
class _Running:
    job: Job
    path: list[Token] = field(default_factory=list)
    slots: list[int] = field(default_factory=list)
    text: str = ""  # the path, for `look_up`


class TreeEngine:
    def __init__(self, model: Any, cache_bytes: float, attention: type[SlotAttention] = BlockAttention) -> None:
        self.model = model
        self.attention = attention
        self.waiting: deque[Job] = deque()
        self.computed_tokens = 0
        self._running: list[_Running] = []
        self._step_tokens = _STEP_TOKENS.get(model.device.type, _ACCELERATOR_STEP_TOKENS)
        self._pass_cost = _PASS_COST.get(model.device.type, _ACCELERATOR_PASS_COST)
        self.drafting = True
        self._record = Record()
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
            self._advance(work, scheduled, ready)
        finished = [run for run in self._running if run.job.finished]
        self._running = [run for run in self._running if not run.job.finished]
        for run in finished:
            self.cache.unpin(run.path)
        return [run.job for run in finished]

    def _advance(self, work: _Work, scheduled: set[Token], ready: list[_Running]) -> None:
        """Make one pass. Each `ready` request then draws tokens until it reaches one that the pass did not hold."""
        guesses = {run: look_up(run.text) for run in ready if run in work and self.drafting}
        lengths = {run: len(run.job.ids) for run in guesses}
        drafted = self._add_drafts(work, scheduled, guesses)
        rows = {tip: row for row, tip in enumerate(dict.fromkeys([*(run.path[-1] for run in ready), *drafted]))}
        logits = self._forward(list(work.values()), list(rows))
        self.cache.unpin(drafted)
        while ready:
            draws = draw_tokens(logits, [(rows[run.path[-1]], run.job) for run in ready])
            for run in ready:
                run.path[-1].remember(run.job.style, draws[run.job])
            for run in ready:
                self._follow_known_draws(run)
            ready = [run for run in ready if not run.job.finished and run.path[-1] in rows]
        for run, guessed in guesses.items():
            self._record.add(guessed, run.job.ids[lengths[run] :])

    def _add_drafts(self, work: _Work, scheduled: set[Token], guesses: dict[_Running, list[Guess]]) -> list[Token]:
        """Add to the work each guess that is likely to save more than it costs. Returns their tokens, pinned."""
        drafted: list[Token] = []
        saved = self._pass_cost + _KEY_COST * sum(len(run.path) for run in guesses)
        least_chance = len(guesses) / (len(guesses) + saved)
        for run, guessed in guesses.items():
            (slots, new), room = work[run], run.job.max_tokens - len(run.job.ids) - 1
            ids = self._record.draft(guessed[:room], least_chance)
            for count, id in enumerate(ids, 1):
                if new[-1].children.get(id) in scheduled or run.job.stops(run.job.ids + ids[:count]):
                    break
                token = self.cache.pin(new[-1], id)
                scheduled.add(token)
                drafted.append(token)
                slots.append(token.slot)
                new.append(token)
        return drafted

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
        run.text += as_text(ids)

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

    def _schedule(self) -> tuple[_Work, set[Token]]:
        """List for each request the slots of its path and the tokens at its end that nobody else computes."""
        work: _Work = {}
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
                work[run] = (run.slots[:end], path[start:end])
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
