"""RMS norm and rotary positions, each in one pass. Their sizes are whole vectors."""

from typing import Any

from numba import prange

from agentr.model.kernels import vectors as v
from agentr.model.kernels.launching import kernel
from agentr.model.kernels.vectors import LANES


@kernel  # type: ignore[untyped-decorator]
def rms_norm(threads: int, rows: Any, weight: Any, epsilon: float, output: Any) -> None:
    size = len(weight)
    for row in prange(rows.size // size):
        start, squares = int(row) * size, v.spread(0.0)
        for at in range(start, start + size, LANES):
            squares = v.multiply_add(v.load(rows, at), v.load(rows, at), squares)
        factor = (v.first(v.sum_of_all(squares)) / size + epsilon) ** -0.5
        for at in range(0, size, LANES):
            v.store(output, start + at, v.multiply(v.multiply(v.load(rows, start + at), factor), v.load(weight, at)))


@kernel  # type: ignore[untyped-decorator]
def rotate(threads: int, queries: Any, keys: Any, cos: Any, sin: Any) -> None:
    """In place, as Llama does: the first half of each head against its second half."""
    size, half = cos.shape[1], cos.shape[1] // 2
    for token in prange(len(cos)):
        for heads in (queries[token], keys[token]):
            for at in range(0, half, LANES):
                along, across = v.load(cos[token], at), v.load(sin[token], at)
                for place in range(at, len(heads), size):
                    front, back = v.load(heads, place), v.load(heads, place + half)
                    v.store(heads, place, v.subtract(v.multiply(front, along), v.multiply(back, across)))
                    v.store(heads, place + half, v.multiply_add(back, along, v.multiply(front, across)))
