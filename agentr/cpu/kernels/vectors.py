"""Vectors of 16 float32 lanes for numba, which LLVM maps onto whatever registers the processor has.

Memory is an array and a flat index into it, unchecked. An int16 array holds bfloat16, which NumPy lacks.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

LANES = 16
_FLOAT, _INT = ir.FloatType(), ir.IntType(32)
_FLOATS, _INTS, _HALVES = (ir.VectorType(kind, LANES) for kind in (_FLOAT, _INT, ir.IntType(16)))


class _Vector(types.Type):  # type: ignore[misc]
    pass


_VECTOR = _Vector("float32x16")
register_model(_Vector)(lambda manager, kind: models.PrimitiveModel(manager, kind, _FLOATS))


def operation(result: Any) -> Callable[[Callable[..., Any]], Any]:
    """Turn `emit(builder, *operands)` into a function for kernels. An array arrives as the address of its data."""

    def define(emit: Callable[..., Any]) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            operands = []
            for kind, value in zip(signature.args[0], cgutils.unpack_tuple(builder, arguments[0]), strict=True):
                if isinstance(kind, types.Array):
                    value = context.make_array(kind)(context, builder, value).data
                elif isinstance(kind, types.Float):
                    value = splat(builder, context.cast(builder, value, kind, types.float32))
                operands.append(value)
            return emit(builder, *operands) or context.get_dummy_value()

        return intrinsic(lambda _, *kinds: (result(types.StarArgTuple.from_types(kinds)), generate))

    return define


def shuffle(builder: Any, first: Any, second: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(_INT, len(lanes)), lanes))


def splat(builder: Any, number: Any, lanes: int = LANES) -> Any:
    one = builder.insert_element(ir.VectorType(number.type, lanes)(ir.Undefined), number, _INT(0))
    return shuffle(builder, one, one, [0] * lanes)


def cast(builder: Any, data: Any, index: Any, kind: Any) -> Any:
    return builder.bitcast(builder.gep(data, [index]), kind.as_pointer())


def call(builder: Any, name: str, *operands: Any) -> Any:
    kind = operands[0].type
    signature, name = ir.FunctionType(kind, [kind] * len(operands)), f"llvm.{name}.v{kind.count}f32"
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), operands)


def _all(number: float) -> Any:
    kind = _INTS if isinstance(number, int) else _FLOATS
    return kind([number] * LANES)


@operation(_VECTOR)
def spread(builder: Any, number: Any) -> Any:
    """Put a float in every lane. Any operation does so with a float that stands for a vector."""
    return number


@operation(_VECTOR)
def load(builder: Any, data: Any, index: Any) -> Any:
    if data.type.pointee == _FLOAT:
        return builder.load(cast(builder, data, index, _FLOATS), align=4)
    halves = builder.load(cast(builder, data, index, _HALVES), align=2)
    return builder.bitcast(builder.shl(builder.zext(halves, _INTS), _all(16)), _FLOATS)


@operation(types.none)
def store(builder: Any, data: Any, index: Any, vector: Any) -> None:
    if data.type.pointee == _FLOAT:
        builder.store(vector, cast(builder, data, index, _FLOATS), align=4)
        return
    bits = builder.bitcast(vector, _INTS)
    to_even = builder.add(builder.and_(builder.lshr(bits, _all(16)), _all(1)), _all(0x7FFF))
    halves = builder.trunc(builder.lshr(builder.add(bits, to_even), _all(16)), _HALVES)
    builder.store(halves, cast(builder, data, index, _HALVES), align=2)


@operation(_VECTOR)
def load_one(builder: Any, data: Any, index: Any) -> Any:
    """Load one float32 into every lane."""
    return splat(builder, builder.load(builder.gep(data, [index])))


@operation(_VECTOR)
def load_four(builder: Any, data: Any, index: Any) -> Any:
    """Load four float32s, four times over."""
    four = builder.load(cast(builder, data, index, ir.VectorType(_FLOAT, 4)), align=4)
    return shuffle(builder, four, four, [0, 1, 2, 3] * 4)


@operation(types.none)
def store_four(builder: Any, data: Any, index: Any, vector: Any) -> None:
    four = shuffle(builder, vector, vector, [0, 1, 2, 3])
    builder.store(four, cast(builder, data, index, four.type), align=4)


def emit_prefetch(builder: Any, data: Any, index: Any) -> None:
    address = cast(builder, data, index, ir.IntType(8))
    signature = ir.FunctionType(ir.VoidType(), [address.type, _INT, _INT, _INT])
    function = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
    builder.call(function, [address, _INT(0), _INT(2), _INT(1)])  # for reading, into the second level, as data


prefetch = operation(types.none)(emit_prefetch)


@operation(types.int64)
def take_next(builder: Any, counter: Any) -> Any:
    """Add one to an int64 that threads share, and return what it was."""
    return builder.atomic_rmw("add", counter, ir.IntType(64)(1), "monotonic")


def _larger(builder: Any, first: Any, second: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", first, second), first, second)


add = operation(_VECTOR)(ir.IRBuilder.fadd)
subtract = operation(_VECTOR)(ir.IRBuilder.fsub)
multiply = operation(_VECTOR)(ir.IRBuilder.fmul)
divide = operation(_VECTOR)(ir.IRBuilder.fdiv)
multiply_add = operation(_VECTOR)(lambda builder, *operands: call(builder, "fmuladd", *operands))
larger = operation(_VECTOR)(_larger)


@operation(_VECTOR)
def unless_outside(builder: Any, vector: Any, place: Any, above: Any, at_most: Any) -> Any:
    """Put minus infinity in the lanes whose `place` is out of range."""
    inside = builder.and_(builder.fcmp_ordered(">", place, above), builder.fcmp_ordered("<=", place, at_most))
    return builder.select(inside, vector, _all(-float("inf")))


@operation(_VECTOR)
def exp2(builder: Any, power: Any) -> Any:
    """Raise 2 to powers up to 80, within 2e-7. Below -80 it gives 0, since subnormal numbers are slow."""
    rounder = _all(1.5 * 2**23)  # adding it leaves the nearest integer in the low bits
    shifted = builder.fadd(power, rounder)
    rest = builder.fsub(power, builder.fsub(shifted, rounder))
    series = _all(0.00015403530)
    for coefficient in (0.0013333558, 0.0096181291, 0.055504109, 0.24022651, 0.69314718, 1.0):  # Taylor's
        series = call(builder, "fmuladd", series, rest, _all(coefficient))
    exponent = builder.shl(builder.add(builder.bitcast(shifted, _INTS), _all(127)), _all(23))
    result = builder.fmul(series, builder.bitcast(exponent, _FLOATS))
    return builder.select(builder.fcmp_ordered("<", power, _all(-80.0)), _all(0.0), result)


def _fold(builder: Any, first: Any, second: Any, bit: int) -> Any:
    """Add the lanes that differ in `bit`: those of `first` where it is clear, and of `second` where it is set."""
    own = [lane + LANES * bool(lane & bit) for lane in range(LANES)]
    return builder.fadd(*(shuffle(builder, first, second, [lane ^ flip for lane in own]) for flip in (0, bit)))


def _folding(bit: int) -> Any:
    return operation(_VECTOR)(
        lambda builder, a, b, c, d: _fold(builder, _fold(builder, a, b, bit), _fold(builder, c, d, bit), 2 * bit)
    )


# Together they sum sixteen vectors: the i-th of the j-th inner fold lands in lane 4j + i.
fold_inner, fold_outer = _folding(1), _folding(4)


def _across(combine: Callable[..., Any], bits: tuple[int, ...]) -> Any:
    def emit(builder: Any, vector: Any) -> Any:
        for bit in bits:
            vector = combine(builder, vector, shuffle(builder, vector, vector, [lane ^ bit for lane in range(LANES)]))
        return vector

    return operation(_VECTOR)(emit)


# Over the lanes that are a multiple of four apart.
largest_of_fourths, sum_of_fourths = _across(_larger, (4, 8)), _across(ir.IRBuilder.fadd, (4, 8))
sum_of_all = _across(ir.IRBuilder.fadd, (1, 2, 4, 8))
largest_of_all = _across(_larger, (1, 2, 4, 8))
first = operation(types.float32)(lambda builder, vector: builder.extract_element(vector, _INT(0)))
