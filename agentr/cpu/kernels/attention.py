"""Attention that reads keys and values in their slots of the cache, with a running softmax as in FlashAttention.

A row is one query of one head. Its state is its largest score so far, the sum of its weights, and the depths above
which and up to which it sees keys.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor
from torch.nn.functional import pad

from agentr.cpu.kernels import few_rows, many_rows
from agentr.cpu.kernels import vectors as v
from agentr.cpu.kernels.launching import aligned, as_array, helper, inlined, kernel, large_zeros, launch
from agentr.cpu.kernels.spans import TILE, plan_spans
from agentr.cpu.kernels.tiles import WIDTH
from agentr.cpu.kernels.vectors import LANES
from agentr.model.attention import Segment, SlotAttention

_STEP = 2 * LANES  # a head is read in steps of this size. What lies past its end is multiplied by 0, or dropped
_MANY_ROWS = WIDTH * 3 // 4  # from this many rows on, a span is read by matrix products
NO_WINDOW = 2**24


class SpanAttention(SlotAttention):
    def __init__(self, segments: Sequence[Segment], slots: Tensor) -> None:
        self.plan = plan_spans(segments)
        self._slots = slots.numpy()

    @staticmethod
    def new_table(fresh: Tensor, capacity: int) -> Tensor:
        _, heads, size = fresh.shape
        dtype = torch.bfloat16 if fresh.dtype == torch.bfloat16 else torch.float32
        return large_zeros((heads, capacity, size), dtype)

    def attend(self, fresh: Sequence[Tensor], keys: Tensor, values: Tensor, scale: float, window: int | None) -> Tensor:
        return self.with_normalisers(fresh, keys, values, scale, window)[0]

    def with_normalisers(
        self, fresh: Sequence[Tensor], keys: Tensor, values: Tensor, scale: float, window: int | None
    ) -> tuple[Tensor, Tensor]:
        """Attend, and also return each softmax's denominator, as its logarithm to base 2."""
        query, key, value = (part.to(keys.dtype).contiguous() for part in fresh)
        size = value.shape[-1]
        output = query.new_empty(*query.shape[:2], size + -size % _STEP)
        normalisers = torch.empty(query.shape[:2], dtype=torch.float32)
        arrays = map(as_array, (in_whole_steps(query), key, value, keys, values, output, normalisers))
        launch(_attend, *arrays, self._slots, *self.plan, scale / math.log(2), window or NO_WINDOW, _MANY_ROWS)
        return output[..., :size].to(fresh[2].dtype), normalisers


def in_whole_steps(heads: Tensor) -> Tensor:
    spare = -heads.shape[-1] % _STEP
    if spare:
        return pad(heads, (0, spare))
    return heads


@kernel
def _attend(
    threads: int, query: Any, key: Any, value: Any, keys: Any, values: Any, output: Any, normalisers: Any,
    own_slots: Any, slots: Any, depths: Any, tiles: Any, spans: Any, scale: float, window: int, many: int,
) -> None:  # fmt: skip
    for token in prange(len(own_slots)):
        _store(key, keys, token, own_slots[token])
        _store(value, values, token, own_slots[token])
    taken = np.arange(1)
    for _ in prange(threads):
        _work(taken, query, keys, values, output, normalisers, slots, depths, tiles, spans, scale, window, many)


@inlined  # type: ignore[untyped-decorator]
def _store(fresh: Any, table: Any, token: int, slot: int) -> None:
    for head in range(len(table)):
        source, target = fresh[token, head], table[head, slot]
        for place in range(len(source)):
            target[place] = source[place]


@helper  # type: ignore[untyped-decorator]
def _work(
    taken: Any, query: Any, keys: Any, values: Any, output: Any, normalisers: Any,
    slots: Any, depths: Any, tiles: Any, spans: Any, scale: float, window: int, many: int,
) -> None:  # fmt: skip
    """Take pairs of a tile and a key head until none is left."""
    heads, size, width = query.shape[1], query.shape[2], output.shape[2]
    group = heads // len(keys)
    most = many_rows.room_for(TILE * group)
    rows, sums = aligned(most * size).reshape(most, size), aligned(most * width).reshape(most, width)
    columns, weights = aligned(size * most).reshape(size, most), aligned((many_rows.CHUNK + 1) * most)
    copies = aligned(many_rows.CHUNK * size).reshape(-1, size), aligned(many_rows.CHUNK * width).reshape(-1, width)
    state = np.zeros((4, most), np.float32)
    peaks, totals, above, at_most = state[0], state[1], state[2], state[3]
    while True:
        item = v.take_next(taken)
        if item >= len(tiles) * len(keys):
            return
        (first, end, first_span, end_span), head = tiles[item // len(keys)], item % len(keys)
        count = (end - first) * group
        for row in range(count):
            source = ((first + row // group) * heads + head * group + row % group) * size
            for at in range(0, size, LANES):
                v.store(rows, row * size + at, v.multiply(v.load(query, source + at), scale))
            above[row] = depths[first + row // group] - window
        if count >= many:
            many_rows.transpose(rows[:count], columns)
        sums[:count], peaks[:count], totals[:count] = 0, -1e30, 0
        for span in range(first_span, end_span):
            low, high, offset, start, stop = spans[span]
            top, bottom = (low - first) * group, (high - first) * group
            for row in range(top, bottom):
                at_most[row] = min(depths[first + row // group], stop - 1)
            at_most[bottom : bottom + LANES] = -1  # the rows past the span's own see nothing
            start = max(start, int(above[top:bottom].min()) + 1)
            path = slots[offset : offset + stop]
            if bottom - top >= many:
                many_rows.read(
                    path, start, keys[head], values[head], top, bottom, columns, sums, state, weights, copies
                )
            else:
                few_rows.read(path, start, keys[head], values[head], top, bottom, rows, sums, state, weights)
        for row in range(count):
            token, own_head = first + row // group, head * group + row % group
            normalisers[token, own_head] = peaks[row] + np.log2(totals[row])
            target = (token * heads + own_head) * width
            for at in range(0, width, LANES):
                v.store(output, target + at, v.multiply(v.load(sums, row * width + at), 1 / totals[row]))
