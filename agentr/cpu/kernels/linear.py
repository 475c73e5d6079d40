"""A linear layer in float32, or with 8-bit weights, that fetches its next weights while it multiplies.

At the batch sizes of decoding, oneDNN does the two in turn.
"""

import math
from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor
from torch.nn.functional import pad

from agentr.cpu.kernels import vectors as v
from agentr.cpu.kernels.launching import aligned, helper, inlined, kernel, large_zeros, launch
from agentr.cpu.kernels.tiles import ROWS, WIDTH, set_product
from agentr.cpu.kernels.vectors import LANES

_BLOCK = 11 * ROWS  # rows that stay in the second-level cache while the weights pass
_PANELS = 6  # that a thread takes at a time


class Panels:
    """Weights as panels of `WIDTH` outputs, each read from end to end. In 8 bits, each output has a scale."""

    def __init__(self, weight: Tensor, bias: Tensor | None, int8: bool) -> None:
        self._outputs, self._inputs = weight.shape
        self._int8 = int8
        spare = -self._outputs % WIDTH
        paired = 2 if int8 else 1
        if spare or self._inputs % paired:
            weight = pad(weight, (0, self._inputs % paired, 0, spare))
        scales, offsets = torch.ones(len(weight)), torch.zeros(len(weight))
        if bias is not None:
            offsets[: self._outputs] = bias.detach()
        if int8:
            scales = weight.abs().amax(dim=1).clamp_(min=1e-30) / 127
            weight = (weight / scales[:, None]).round_().to(torch.int8)
        panels = weight.reshape(len(weight) // WIDTH, WIDTH, -1, paired).transpose(1, 2)
        self._weights = large_zeros(panels.shape, panels.dtype).copy_(panels).numpy()
        self._affine = torch.stack([scales, offsets]).numpy()

    def __call__(self, inputs: Tensor) -> Tensor:
        if inputs.shape[-1] != self._inputs or inputs.dtype != torch.float32:  # the kernel checks nothing
            raise RuntimeError(f"A layer for {self._inputs} float32 inputs got {inputs.shape[-1]} of {inputs.dtype}.")
        rows = inputs.contiguous().numpy().reshape(-1, self._inputs)
        scales = np.empty(0, np.float32)
        if self._int8:
            scales = np.empty(len(rows), np.float32)
            whole = np.empty((len(rows), 2 * self._weights.shape[1]), np.int16)
            launch(_quantise, rows, whole, scales)
            rows = whole.view(np.int32)
        padded = self._affine.shape[1]
        output = torch.empty(*inputs.shape[:-1], padded)
        launch(_multiply, rows, scales, self._weights, self._affine, output.numpy().reshape(-1, padded))
        if padded > self._outputs:
            return output[..., : self._outputs].contiguous()
        return output


@kernel
def _quantise(threads: int, inputs: Any, whole: Any, scales: Any) -> None:
    """Round each row to 16 bits, which outliers need, coarsely enough that no sum of products can overflow 32."""
    for row in prange(len(inputs)):
        scales[row] = _quantise_row(inputs[row], whole[row])


@helper  # type: ignore[untyped-decorator]
def _quantise_row(numbers: Any, whole: Any) -> Any:
    largest, total, vectors = v.spread(0.0), v.spread(0.0), len(numbers) // LANES * LANES
    for at in range(0, vectors, LANES):
        size = v.larger(v.load(numbers, at), v.subtract(0.0, v.load(numbers, at)))
        largest, total = v.larger(largest, size), v.add(total, size)
    peak, mass = v.first(v.largest_of_all(largest)), v.first(v.sum_of_all(total))
    for at in range(vectors, len(numbers)):
        peak, mass = max(peak, abs(numbers[at])), mass + abs(numbers[at])
    scale = np.float32(max(peak / 32_000, mass / 2**23, 1e-30))
    factor, whole[-1] = np.float32(1 / scale), 0
    for at in range(len(numbers)):
        whole[at] = np.int32(np.rint(numbers[at] * factor))
    if not math.isfinite(mass):
        return np.float32(np.nan)
    return scale


@kernel
def _multiply(threads: int, inputs: Any, scales: Any, weights: Any, affine: Any, output: Any) -> None:
    taken = np.arange(1)
    for _ in prange(threads):
        _work(taken, threads, inputs, scales, weights, affine, output)


@helper  # type: ignore[untyped-decorator]
def _work(taken: Any, threads: int, inputs: Any, scales: Any, weights: Any, affine: Any, output: Any) -> None:
    """Take pairs of a block of rows and some panels until none is left."""
    (rows, length), (panels, _, _, paired) = inputs.shape, weights.shape
    step, tile = WIDTH * paired, aligned(ROWS * WIDTH)
    blocks = -(-rows // _BLOCK)
    share = -(-panels // threads)  # with one block, a thread's panels are one long stream from memory
    if blocks > 1:
        share = min(share, _PANELS)
    while True:
        item = v.take_next(taken)
        if item >= blocks * -(-panels // share):
            return
        first, top = item // blocks * share, item % blocks * _BLOCK
        bottom = min(top + _BLOCK, rows)
        tiles = -((top - bottom) // ROWS)
        pace = -(-step // tiles)  # each tile of rows fetches its share of the next panel
        for panel in range(first, min(first + share, panels)):
            at = panel * length * step
            for row in range(top, bottom, ROWS):
                ahead = at + length * (step + (row - top) // ROWS * pace)
                count, start = min(ROWS, bottom - row), row * length
                set_product(count, length, inputs, start, length, 1, weights, at, step, tile, 0, WIDTH, ahead, pace)
                _finish(tile, row, count, panel * WIDTH, scales, affine, output)


@inlined  # type: ignore[untyped-decorator]
def _finish(tile: Any, top: int, rows: int, left: int, scales: Any, affine: Any, output: Any) -> None:
    """Scale a tile of products, add the bias, and store it."""
    for column in range(0, WIDTH, LANES):
        scale, bias = v.load(affine[0], left + column), v.load(affine[1], left + column)
        for row in range(rows):
            value, at = v.load(tile, row * WIDTH + column), (top + row) * output.shape[1] + left + column
            if len(scales):
                value = v.multiply(value, v.multiply(scale, v.load_one(scales, top + row)))
            v.store(output, at, v.add(value, bias))
