"""The innermost loop of a matrix product: six rows by two registers of columns, all held in registers."""

from functools import partial
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils, codegen

from agentr.model.kernels.vectors import call, cast, emit_prefetch, operation, shuffle, splat

ROWS = 6
WIDTH = 32 if "+avx512f" in codegen.get_host_cpu_features() else 16
_INDEX = ir.IntType(64)
_FLOATS, _INTS = ir.VectorType(ir.FloatType(), WIDTH), ir.VectorType(ir.IntType(32), WIDTH)


def _pair_products(builder: Any, pairs: Any, weights: Any, onto: Any) -> Any:
    """Each lane multiplies two int16 by two int8, and adds both. LLVM knows this form as x86's pmaddwd."""
    wide = ir.VectorType(ir.IntType(32), 2 * WIDTH)
    numbers = builder.bitcast(pairs, ir.VectorType(ir.IntType(16), 2 * WIDTH))
    products = builder.mul(builder.sext(numbers, wide), builder.sext(weights, wide))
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

    whole = right.type.pointee == ir.IntType(8)
    kind, stored = (_INTS, ir.VectorType(ir.IntType(8), 2 * WIDTH)) if whole else (_FLOATS, _FLOATS)
    last = builder.sub(rows, _INDEX(1))  # spare rows repeat it
    own = [builder.select(builder.icmp_signed("<", _INDEX(row), last), _INDEX(row), last) for row in range(ROWS)]
    starts = [builder.gep(left, [place(left_at, row, left_row)]) for row in own]
    targets = [cast(builder, out, place(out_at, row, out_row), _FLOATS) for row in own]
    sums = [cgutils.alloca_once_value(builder, builder.load(t, align=4) if adding else kind(None)) for t in targets]
    with cgutils.for_range(builder, length) as loop:
        if ahead_at is not None:
            emit_prefetch(builder, right, place(ahead_at, loop.index, ahead_step))
        column = builder.load(cast(builder, right, place(right_at, loop.index, right_step), stored), align=4)
        for start, total in zip(starts, sums, strict=True):
            number = splat(builder, builder.load(builder.gep(start, [builder.mul(loop.index, left_step)])), WIDTH)
            operands = (number, column, builder.load(total))
            builder.store(_pair_products(builder, *operands) if whole else call(builder, "fmuladd", *operands), total)
    for total, target in zip(sums, targets, strict=True):
        builder.store(builder.sitofp(builder.load(total), _FLOATS) if whole else builder.load(total), target, align=4)


set_product, add_product = (operation(types.none)(partial(_product, adding)) for adding in (False, True))
