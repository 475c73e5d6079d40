"""RMS norm, rotary positions and SwiGLU, each in one pass. Their sizes are whole vectors."""

import math
from typing import Any

from numba import prange

from agentr.cpu.kernels import vectors as v
from agentr.cpu.kernels.launching import inlined, kernel
from agentr.cpu.kernels.vectors import LANES


@kernel
def rms_norm(threads: int, rows: Any, weight: Any, epsilon: float, output: Any) -> None:
    size = len(weight)
    for row in prange(rows.size // size):
        start, squares = int(row) * size, v.spread(0.0)
        for at in range(start, start + size, LANES):
            squares = v.multiply_add(v.load(rows, at), v.load(rows, at), squares)
        factor = (v.first(v.sum_of_all(squares)) / size + epsilon) ** -0.5
        for at in range(0, size, LANES):
            v.store(output, start + at, v.multiply(v.multiply(v.load(rows, start + at), factor), v.load(weight, at)))


@kernel
def rotate(threads: int, queries: Any, keys: Any, cos: Any, sin: Any) -> None:
    """Rotate in place, as Llama does: the first half of each head against its second half."""
    size, half = cos.shape[1], cos.shape[1] // 2
    for token in prange(len(cos)):
        for heads in (queries[token], keys[token]):
            for at in range(0, half, LANES):
                along, across = v.load(cos[token], at), v.load(sin[token], at)
                for place in range(at, len(heads), size):
                    front, back = v.load(heads, place), v.load(heads, place + half)
                    v.store(heads, place, v.subtract(v.multiply(front, along), v.multiply(back, across)))
                    v.store(heads, place + half, v.multiply_add(back, along, v.multiply(front, across)))


@kernel
def rms_norm_backward(threads: int, rows: Any, weight: Any, epsilon: float, gradient: Any) -> None:
    """Turn the output's gradient into the input's, in place."""
    size = len(weight)
    for row in prange(rows.size // size):
        start, squares, along = int(row) * size, v.spread(0.0), v.spread(0.0)
        for at in range(0, size, LANES):
            given = v.load(rows, start + at)
            squares = v.multiply_add(given, given, squares)
            along = v.multiply_add(given, v.multiply(v.load(gradient, start + at), v.load(weight, at)), along)
        mean = v.first(v.sum_of_all(squares)) / size + epsilon
        back, factor = -v.first(v.sum_of_all(along)) / size / mean, mean**-0.5
        for at in range(0, size, LANES):
            weighted = v.multiply(v.load(gradient, start + at), v.load(weight, at))
            v.store(gradient, start + at, v.multiply(v.multiply_add(v.load(rows, start + at), back, weighted), factor))


@inlined  # type: ignore[untyped-decorator]
def _sigmoid(vector: Any) -> Any:
    return v.divide(1.0, v.add(1.0, v.exp2(v.multiply(v.larger(vector, -55.0), -1 / math.log(2)))))


@kernel
def swiglu(threads: int, gate: Any, up: Any, output: Any) -> None:
    for index in prange(len(gate) // LANES):
        at = int(index) * LANES
        opening = v.load(gate, at)
        v.store(output, at, v.multiply(v.multiply(opening, _sigmoid(opening)), v.load(up, at)))


@kernel
def swiglu_backward(threads: int, gate: Any, up: Any, gradient: Any, of_gate: Any) -> None:
    """`gradient` is the output's, and becomes that of `up`."""
    for index in prange(len(gate) // LANES):
        at = int(index) * LANES
        opening, upstream = v.load(gate, at), v.load(gradient, at)
        share = _sigmoid(opening)
        silu = v.multiply(opening, share)
        slope = v.multiply_add(silu, v.subtract(1.0, share), share)
        v.store(of_gate, at, v.multiply(v.multiply(upstream, v.load(up, at)), slope))
        v.store(gradient, at, v.multiply(upstream, silu))
