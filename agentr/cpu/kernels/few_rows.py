"""Attention of a few rows, which waits on memory. A vector holds 4 keys by 4 rows of scores: lane = 4 * key + row."""

from typing import Any

import numpy as np

from agentr.cpu.kernels import vectors as v
from agentr.cpu.kernels.launching import inlined
from agentr.cpu.kernels.vectors import LANES

CHUNK = 32  # keys, whose data stays in the first-level cache while the rows pass
_STEP = 2 * LANES
_KEY_OF_LANE = np.repeat(np.arange(4, dtype=np.float32), 4)


@inlined  # type: ignore[untyped-decorator]
def read(
    path: Any, start: int, keys: Any, values: Any, top: int, bottom: int, rows: Any, sums: Any, state: Any, weights: Any
) -> None:
    """Add the keys of `path`, from depth `start` on, to the rows from `top` to `bottom`."""
    peaks, totals, above, at_most = state[0], state[1], state[2], state[3]
    last = len(path) - 1
    for chunk in range(start, len(path), CHUNK):
        length = min(CHUNK, len(path) - chunk)
        for row in range(top, bottom, 4):
            before = peak = v.load_four(peaks, row)
            low, high = v.load_four(above, row), v.load_four(at_most, row)
            for key in range(0, length, 4):
                depth = chunk + key
                if row == top:
                    for ahead in range(depth, min(depth + 4, len(path))):
                        _fetch(values, path[ahead])
                scores = v.fold_outer(
                    _products(rows, row, keys, path[depth]),
                    _products(rows, row, keys, path[min(depth + 1, last)]),
                    _products(rows, row, keys, path[min(depth + 2, last)]),
                    _products(rows, row, keys, path[min(depth + 3, last)]),
                )
                scores = v.unless_outside(scores, v.add(v.load(_KEY_OF_LANE, 0), float(depth)), low, high)
                v.store(weights, 4 * key, scores)
                peak = v.larger(peak, scores)
            peak, total = v.largest_of_fourths(peak), v.spread(0.0)
            for key in range(0, length, 4):
                weight = v.exp2(v.subtract(v.load(weights, 4 * key), peak))
                v.store(weights, 4 * key, weight)
                total = v.add(total, weight)
            decay = v.exp2(v.subtract(before, peak))
            v.store(weights, 4 * CHUNK, decay)
            v.store_four(peaks, row, peak)
            v.store_four(totals, row, v.multiply_add(v.load_four(totals, row), decay, v.sum_of_fourths(total)))
            _add_values(sums, row, weights, values, path, chunk, length, keys, row == top)


@inlined  # type: ignore[untyped-decorator]
def _fetch(table: Any, slot: int) -> None:
    for at in range(0, table.shape[1], LANES):
        v.prefetch(table, slot * table.shape[1] + at)


@inlined  # type: ignore[untyped-decorator]
def _products(rows: Any, row: int, keys: Any, slot: int) -> Any:
    size, start = rows.shape[1], slot * keys.shape[1]
    a = b = c = d = v.spread(0.0)
    for at in range(0, size, LANES):
        key, place = v.load(keys, start + at), row * size + at
        a = v.multiply_add(key, v.load(rows, place), a)
        b = v.multiply_add(key, v.load(rows, place + size), b)
        c = v.multiply_add(key, v.load(rows, place + 2 * size), c)
        d = v.multiply_add(key, v.load(rows, place + 3 * size), d)
    return v.fold_inner(a, b, c, d)


@inlined  # type: ignore[untyped-decorator]
def _add_values(
    sums: Any, row: int, weights: Any, values: Any, path: Any, chunk: int, length: int, keys: Any, fetching: bool
) -> None:
    width = sums.shape[1]
    for at in range(0, width, _STEP):
        a = b = c = d = (v.spread(0.0), v.spread(0.0))
        for key in range(length):
            if fetching and chunk + CHUNK + key < len(path):
                ahead = path[chunk + CHUNK + key] * keys.shape[1] + at
                v.prefetch(keys, ahead)
                v.prefetch(keys, ahead + LANES)
            start = path[chunk + key] * values.shape[1] + at
            value = (v.load(values, start), v.load(values, start + LANES))
            a, b = _weighted(value, weights, 4 * key, a), _weighted(value, weights, 4 * key + 1, b)
            c, d = _weighted(value, weights, 4 * key + 2, c), _weighted(value, weights, 4 * key + 3, d)
        for which, new in enumerate((a, b, c, d)):
            place = (row + which) * width + at
            old = (v.load(sums, place), v.load(sums, place + LANES))
            front, back = _weighted(old, weights, 4 * CHUNK + which, new)
            v.store(sums, place, front)
            v.store(sums, place + LANES, back)


@inlined  # type: ignore[untyped-decorator]
def _weighted(pair: Any, weights: Any, index: int, onto: Any) -> Any:
    weight = v.load_one(weights, index)
    return v.multiply_add(pair[0], weight, onto[0]), v.multiply_add(pair[1], weight, onto[1])
