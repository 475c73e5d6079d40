"""The innermost loop of a matrix product: six rows by two registers of columns, all held in registers."""

from functools import partial
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from agentr.cpu.kernels.launching import TARGET_FEATURES
from agentr.cpu.kernels.vectors import call, cast, emit_prefetch, operation, shuffle, splat

ROWS = 6
WIDTH = 32 if "+avx512f" in TARGET_FEATURES else 16
_INDEX = ir.IntType(64)
_FLOATS, _INTS = ir.VectorType(ir.FloatType(), WIDTH), ir.VectorType(ir.IntType(32), WIDTH)


def _float_products(builder: Any, numbers: Any, weights: Any, onto: Any) -> Any:
    return call(builder, "fmuladd", numbers, weights, onto)


def _pair_products(builder: Any, numbers: Any, weights: Any, onto: Any) -> Any:
    """Each lane multiplies two int16 by two int8, and adds both. LLVM knows this form as x86's pmaddwd."""
    wide = ir.VectorType(ir.IntType(32), 2 * WIDTH)
    pairs = builder.bitcast(numbers, ir.VectorType(ir.IntType(16), 2 * WIDTH))
    products = builder.mul(builder.sext(pairs, wide), builder.sext(weights, wide))
    even, odd = (shuffle(builder, products, products, list(range(first, 2 * WIDTH, 2))) for first in (0, 1))
    return builder.add(onto, builder.add(even, odd))


def _product(
    adding: bool, builder: Any, rows: Any, length: Any,
    left: Any, left_at: Any, left_row: Any, left_step: Any,
    right: Any, right_at: Any, right_step: Any,
    out: Any, out_at: Any, out_row: Any,
    ahead_at: Any = None, ahead_step: Any = None,
) -> None:  # fmt: skip
    """out[row, :] = the sum over `length` steps of left[row, step] * right[step, :], for up to six `rows`.

    Each matrix is an array, a start and its strides. With int8 on the right, a step takes two of them for each column,
    and an int32 on the left that holds two int16. From `ahead_at` on, more of `right` is fetched on the way.
    """

    def place(start: Any, count: Any, stride: Any) -> Any:
        return builder.add(start, builder.mul(count, stride))

    kind = stored = _FLOATS
    multiply_add = _float_products
    if right.type.pointee == ir.IntType(8):
        kind, stored = _INTS, ir.VectorType(ir.IntType(8), 2 * WIDTH)
        multiply_add = _pair_products
    last = builder.sub(rows, _INDEX(1))  # spare rows repeat it
    own = [builder.select(builder.icmp_signed("<", _INDEX(row), last), _INDEX(row), last) for row in range(ROWS)]
    starts = [builder.gep(left, [place(left_at, row, left_row)]) for row in own]
    targets = [cast(builder, out, place(out_at, row, out_row), _FLOATS) for row in own]
    sums = [cgutils.alloca_once_value(builder, kind(None)) for _ in targets]
    if adding:
        for total, target in zip(sums, targets, strict=True):
            builder.store(builder.load(target, align=4), total)
    with cgutils.for_range(builder, length) as loop:
        if ahead_at is not None:
            emit_prefetch(builder, right, place(ahead_at, loop.index, ahead_step))
        column = builder.load(cast(builder, right, place(right_at, loop.index, right_step), stored), align=4)
        for start, total in zip(starts, sums, strict=True):
            number = splat(builder, builder.load(builder.gep(start, [builder.mul(loop.index, left_step)])), WIDTH)
            builder.store(multiply_add(builder, number, column, builder.load(total)), total)
    for total, target in zip(sums, targets, strict=True):
        result = builder.load(total)
        if kind is _INTS:
            result = builder.sitofp(result, _FLOATS)
        builder.store(result, target, align=4)


set_product, add_product = (operation(types.none)(partial(_product, adding)) for adding in (False, True))
