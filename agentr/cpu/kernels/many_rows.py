"""Attention of many rows to the same keys, as two matrix products. In the softmax each lane is a row."""

from typing import Any

from agentr.cpu.kernels import vectors as v
from agentr.cpu.kernels.launching import inlined
from agentr.cpu.kernels.tiles import ROWS, WIDTH, add_product, set_product
from agentr.cpu.kernels.vectors import LANES

CHUNK = 16 * ROWS  # keys


@inlined  # type: ignore[untyped-decorator]
def room_for(rows: int) -> int:
    """Rows are read past a tile's end. An odd number of cache lines spreads a column over the cache's sets."""
    return ((rows + WIDTH) // LANES + 1 | 1) * LANES


@inlined  # type: ignore[untyped-decorator]
def transpose(rows: Any, columns: Any) -> None:
    for at in range(rows.shape[1]):
        for row in range(len(rows)):
            columns[at, row] = rows[row, at]


@inlined  # type: ignore[untyped-decorator]
def score(near: Any, length: int, columns: Any, top: int, bottom: int, scores: Any) -> None:
    """scores[key, row] = near[key] . columns[:, row]"""
    size, most = columns.shape
    for row in range(top, bottom, WIDTH):
        for key in range(0, length, ROWS):
            set_product(
                length - key, size, near, key * size, size, 1, columns, row, most, scores, key * most + row, most
            )


@inlined  # type: ignore[untyped-decorator]
def add_weighted(weights: Any, most: int, near: Any, length: int, top: int, bottom: int, sums: Any) -> None:
    """sums[row] += weights[:, row] . near"""
    width = sums.shape[1]
    for row in range(top, bottom, ROWS):
        for at in range(0, width, WIDTH):
            add_product(bottom - row, length, weights, row, 1, most, near, at, width, sums, row * width + at, width)


@inlined  # type: ignore[untyped-decorator]
def read(
    path: Any, start: int, keys: Any, values: Any, top: int, bottom: int,
    columns: Any, sums: Any, state: Any, weights: Any, copies: Any,
) -> None:  # fmt: skip
    """Add the keys of `path`, from depth `start` on, to the rows from `top` to `bottom`. `columns` has the queries."""
    most, width = columns.shape[1], sums.shape[1]
    near_keys, near_values = copies
    for chunk in range(start, len(path), CHUNK):
        length = min(CHUNK, len(path) - chunk)
        gather(keys, path[chunk : chunk + length], near_keys)
        gather(values, path[chunk : chunk + length], near_values)
        score(near_keys, length, columns, top, bottom, weights)
        for row in range(top, bottom, LANES):
            _softmax(weights, state, row, chunk, length)
        for row in range(top, bottom):
            decay = v.load_one(weights, CHUNK * most + row)
            for at in range(row * width, (row + 1) * width, LANES):
                v.store(sums, at, v.multiply(v.load(sums, at), decay))
        add_weighted(weights, most, near_values, length, top, bottom, sums)


@inlined  # type: ignore[untyped-decorator]
def gather(table: Any, slots: Any, near: Any) -> None:
    size, width = table.shape[1], near.shape[1]
    for key in range(len(slots)):
        source, ahead = slots[key] * size, slots[min(key + 8, len(slots) - 1)] * size
        for at in range(0, width, LANES):
            v.prefetch(table, ahead + at)
            v.store(near, key * width + at, v.load(table, source + at))


@inlined  # type: ignore[untyped-decorator]
def _softmax(weights: Any, state: Any, row: int, depth: int, length: int) -> None:
    """Turn scores into weights. After the last key's comes the factor by which earlier sums shrink."""
    peaks, totals, most = state[0], state[1], state.shape[1]
    before = peak = v.load(peaks, row)
    low, high, place = v.load(state[2], row), v.load(state[3], row), v.spread(float(depth))
    for key in range(length):
        scores = v.unless_outside(v.load(weights, key * most + row), place, low, high)
        v.store(weights, key * most + row, scores)
        peak, place = v.larger(peak, scores), v.add(place, 1.0)
    decay = v.exp2(v.subtract(before, peak))
    total = v.multiply(v.load(totals, row), decay)
    for key in range(length):
        weight = v.exp2(v.subtract(v.load(weights, key * most + row), peak))
        v.store(weights, key * most + row, weight)
        total = v.add(total, weight)
    v.store(weights, CHUNK * most + row, decay)
    v.store(peaks, row, peak)
    v.store(totals, row, total)
