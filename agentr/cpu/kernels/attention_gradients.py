"""Tree attention for training. As in FlashAttention, the backward pass computes the weights again from the scores."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor

from agentr.cpu.kernels import vectors as v
from agentr.cpu.kernels.attention import NO_WINDOW, SpanAttention, in_whole_steps
from agentr.cpu.kernels.launching import aligned, as_array, helper, inlined, kernel, launch
from agentr.cpu.kernels.many_rows import CHUNK, add_weighted, gather, room_for, score, transpose
from agentr.cpu.kernels.spans import TILE
from agentr.cpu.kernels.tiles import ROWS, WIDTH, set_product
from agentr.cpu.kernels.vectors import LANES
from agentr.model.attention import Segment


class SpanLayout:
    """The flat row holds each segment's queries in turn, and all the keys."""

    def __init__(self, segments: Sequence[Segment], device: torch.device) -> None:
        self._spans = SpanAttention(segments, torch.arange(sum(segment.queries for segment in segments)))

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        fresh = (part.squeeze(0).transpose(0, 1) for part in (query, key, value))
        output: Tensor = _Attention.apply(*fresh, self._spans, scale, window)  # type: ignore[no-untyped-call]
        return output[None]


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, spans: SpanAttention, scale: float, window: int | None
    ) -> Tensor:
        # Under autocast the rotation leaves keys in float32.
        keys, values = (spans.new_table(part.to(value.dtype), len(part)) for part in (key, value))
        fresh = [part.detach() for part in (query, key, value)]
        output, normalisers = spans.with_normalisers(fresh, keys, values, scale, window)
        ctx.save_for_backward(query, keys, values, output, normalisers)
        ctx.plan, ctx.scale, ctx.window = spans.plan, scale, window or NO_WINDOW
        return output

    @staticmethod
    def backward(ctx: Any, *outputs: Tensor) -> tuple[Tensor | None, ...]:
        query, keys, values, output, normalisers = (each.detach() for each in ctx.saved_tensors)
        upstream, (heads, tokens, size) = outputs[0].float(), keys.shape

        def by_key_head(part: Tensor) -> Tensor:
            return torch.unflatten(part, 1, (heads, -1)).transpose(0, 1).flatten(1, 2).contiguous()

        rows = in_whole_steps(by_key_head(query.to(keys.dtype)).float() * (ctx.scale / math.log(2)))
        known = by_key_head(torch.stack([normalisers, (upstream * output).sum(dim=-1)], dim=-1))
        upstream = in_whole_steps(by_key_head(upstream))
        of_rows = torch.zeros_like(rows)
        # Each part of the work has sums of its own, so that the result does not depend on the threads' timing.
        parts = min(torch.get_num_threads(), 16)
        of_keys, of_values = (rows.new_zeros(parts, heads, tokens, like.shape[-1]) for like in (rows, upstream))
        arrays = map(as_array, (rows, upstream, known, keys, values, of_rows, of_keys, of_values))
        launch(_backward, *arrays, *ctx.plan, ctx.window)
        of_query = of_rows.mul_(ctx.scale)[..., :size].unflatten(1, (tokens, -1)).transpose(0, 1).flatten(1, 2)
        of_key = of_keys.sum(dim=0).mul_(math.log(2))[..., :size].transpose(0, 1)
        of_value = of_values.sum(dim=0)[..., : values.shape[-1]].transpose(0, 1)
        return of_query, of_key, of_value, None, None, None


@kernel
def _backward(
    threads: int, rows: Any, upstream: Any, known: Any, keys: Any, values: Any,
    of_rows: Any, of_keys: Any, of_values: Any, slots: Any, depths: Any, tiles: Any, spans: Any, window: int,
) -> None:  # fmt: skip
    for part in prange(len(of_keys)):
        for item in range(np.int64(part), len(tiles) * len(keys), len(of_keys)):
            head = item % len(keys)
            _tile(
                rows[head], upstream[head], known[head], keys[head], values[head], of_rows[head],
                of_keys[part, head], of_values[part, head], slots, depths, tiles[item // len(keys)], spans, window,
            )  # fmt: skip


@helper  # type: ignore[untyped-decorator]
def _tile(
    rows: Any, upstream: Any, known: Any, keys: Any, values: Any, of_rows: Any,
    of_keys: Any, of_values: Any, slots: Any, depths: Any, tile: Any, spans: Any, window: int,
) -> None:  # fmt: skip
    first, end, first_span, end_span = tile
    group, size, width = len(rows) // len(keys), rows.shape[1], upstream.shape[1]
    own, most = slice(first * group, end * group), room_for(TILE * group)
    rows, upstream, of_rows = rows[own], upstream[own], of_rows[own]
    columns, upstream_columns = aligned(size * most).reshape(size, most), aligned(width * most).reshape(width, most)
    near_keys, near_values = aligned(CHUNK * size).reshape(-1, size), aligned(CHUNK * width).reshape(-1, width)
    weights, of_scores, spare = aligned(CHUNK * most), aligned(CHUNK * most), aligned(ROWS * WIDTH)
    state = np.zeros((4, most), np.float32)  # the normaliser, output . upstream, and the range of depths seen
    transpose(rows, columns)
    transpose(upstream, upstream_columns)
    transpose(known[own], state)
    for span in range(first_span, end_span):
        low, high, offset, start, stop = spans[span]
        top, bottom = (low - first) * group, (high - first) * group
        for row in range(top, bottom):
            depth = depths[first + row // group]
            state[2, row], state[3, row] = depth - window, depth
        for chunk in range(max(start, int(state[2, top:bottom].min()) + 1), stop, CHUNK):
            path = slots[offset + chunk : offset + min(chunk + CHUNK, stop)]
            gather(keys, path, near_keys)
            gather(values, path, near_values)
            score(near_keys, len(path), columns, top, bottom, weights)
            score(near_values, len(path), upstream_columns, top, bottom, of_scores)
            for row in range(top, bottom, LANES):
                _through_softmax(weights, of_scores, state, row, chunk, len(path))
            add_weighted(of_scores, most, near_keys, len(path), top, bottom, of_rows)
            _add_to_slots(of_scores, most, rows, top, bottom, path, of_keys, spare)
            _add_to_slots(weights, most, upstream, top, bottom, path, of_values, spare)


@inlined  # type: ignore[untyped-decorator]
def _through_softmax(weights: Any, gradient: Any, state: Any, row: int, depth: int, length: int) -> None:
    """Scores become weights, and the weights' gradient becomes the scores'."""
    normaliser, mean = v.load(state[0], row), v.load(state[1], row)
    low, high, place, most = v.load(state[2], row), v.load(state[3], row), v.spread(float(depth)), state.shape[1]
    for at in range(row, row + length * most, most):
        weight = v.exp2(v.unless_outside(v.subtract(v.load(weights, at), normaliser), place, low, high))
        v.store(weights, at, weight)
        v.store(gradient, at, v.multiply(weight, v.subtract(v.load(gradient, at), mean)))
        place = v.add(place, 1.0)


@inlined  # type: ignore[untyped-decorator]
def _add_to_slots(weights: Any, most: int, rows: Any, top: int, bottom: int, path: Any, table: Any, spare: Any) -> None:
    """table[path[key]] += weights[key, top:bottom] . rows[top:bottom]"""
    size = rows.shape[1]
    for key in range(0, len(path), ROWS):
        count = min(ROWS, len(path) - key)
        for at in range(0, size, WIDTH):
            set_product(
                count, bottom - top, weights, key * most + top, most, 1, rows, top * size + at, size, spare, 0, WIDTH
            )
            for each in range(count):
                for lane in range(0, WIDTH, LANES):
                    target = path[key + each] * size + at + lane
                    v.store(table, target, v.add(v.load(table, target), v.load(spare, each * WIDTH + lane)))
