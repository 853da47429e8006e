"""A vector of 16 floats, which LLVM maps to one AVX-512 register, two of AVX2 or four of NEON.

Arithmetic operators work on vectors, and `a * b + c` is one fused operation. A vector may also hold 16 pairs of
bfloat16, the even one of each in the low half of its word.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import lower_builtin, models, register_model, type_callable

from baton_worker.kernels.cpu.ops import LANES
from baton_worker.kernels.cpu.source.language.numba_private import BFloatType
from baton_worker.kernels.cpu.source.language.scalars import BUNDLE, I32, call, inline, primitive

Vector = Any

_F32 = ir.FloatType()
_FLOATS, _INTS, _SHORTS = (ir.VectorType(element, LANES) for element in (_F32, I32, ir.IntType(16)))
_HAS_BFLOAT16 = BUNDLE.target.has("avx512bf16")


class _VectorType(types.Type):
    pass


_VECTOR = _VectorType("vector")
register_model(_VectorType)(lambda manager, kind: models.PrimitiveModel(manager, kind, _FLOATS))


def _spread(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    """Broadcast a number to every lane. A vector is returned unchanged."""
    if isinstance(value.type, ir.VectorType):
        return value
    if isinstance(value.type, ir.IntType):
        value = builder.sitofp(value, _F32)
    first = builder.insert_element(_FLOATS(ir.Undefined), builder.fptrunc(value, _F32), I32(0))
    return builder.shuffle_vector(first, first, _INTS(None))


def _lanewise(emit: Callable[..., ir.Value]) -> Any:
    return primitive(_VECTOR, lambda builder, *values: emit(builder, *(_spread(builder, value) for value in values)))


def _define_operator(symbol: Any, instruction: str) -> None:
    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        return getattr(builder, instruction)(*(_spread(builder, value) for value in values), flags=["contract"])

    type_callable(symbol)(lambda context: lambda left, right: _VECTOR if _VECTOR in (left, right) else None)
    for sides in [(_VectorType, _VectorType), (_VectorType, types.Number), (types.Number, _VectorType)]:
        lower_builtin(symbol, *sides)(generate)


for _name, _instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    _define_operator(getattr(operator, _name), _instruction)
    _define_operator(getattr(operator, f"i{_name}"), _instruction)


def _on_bits(builder: ir.IRBuilder, instruction: str, vector: ir.Value, constant: int) -> ir.Value:
    return builder.bitcast(getattr(builder, instruction)(builder.bitcast(vector, _INTS), _INTS(constant)), _FLOATS)


def _load(builder: ir.IRBuilder, pointer: ir.Value) -> ir.Value:
    """Widens the numbers if the pointer holds bfloat16."""
    if pointer.type.pointee == _F32:
        return builder.load(builder.bitcast(pointer, _FLOATS.as_pointer()), align=4)
    bits = builder.load(builder.bitcast(pointer, _SHORTS.as_pointer()), align=2)
    return _on_bits(builder, "shl", builder.zext(bits, _INTS), 16)


def _store(builder: ir.IRBuilder, pointer: ir.Value, vector: ir.Value) -> None:
    """Rounds to the nearest even bfloat16 if that is what the pointer holds."""
    if pointer.type.pointee != _F32 and _HAS_BFLOAT16:
        vector = call(builder, "llvm.x86.avx512bf16.cvtneps2bf16.512", ir.VectorType(BFloatType(), LANES), vector)
    elif pointer.type.pointee != _F32:
        bits = builder.bitcast(vector, _INTS)
        half = builder.add(builder.and_(builder.lshr(bits, _INTS(16)), _INTS(1)), _INTS(0x7FFF))
        vector = builder.trunc(builder.lshr(builder.add(bits, half), _INTS(16)), _SHORTS)
    builder.store(vector, builder.bitcast(pointer, vector.type.as_pointer()), align=2)


def _if_less(builder: ir.IRBuilder, left: ir.Value, right: ir.Value, then: ir.Value, otherwise: ir.Value) -> ir.Value:
    return builder.select(builder.fcmp_ordered("<", left, right), then, otherwise)


def _reducer(combine: Callable[[ir.IRBuilder, ir.Value, ir.Value], ir.Value]) -> Any:
    def emit(builder: ir.IRBuilder, vector: ir.Value) -> ir.Value:
        for distance in (8, 4, 2, 1):
            partners = _INTS([lane ^ distance for lane in range(LANES)])
            vector = combine(builder, vector, builder.shuffle_vector(vector, vector, partners))
        return builder.extract_element(vector, I32(0))

    return primitive(types.float32, emit)


def _maximum(builder: ir.IRBuilder, left: ir.Value, right: ir.Value) -> ir.Value:
    return _if_less(builder, left, right, right, left)


def _dot_pairs(builder: ir.IRBuilder, sums: ir.Value, *sides: ir.Value) -> ir.Value:
    """`sums + odds(left) * odds(right) + evens(left) * evens(right)`."""
    if _HAS_BFLOAT16:
        pairs = (builder.bitcast(side, ir.VectorType(BFloatType(), 2 * LANES)) for side in sides)
        return call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", _FLOATS, sums, *pairs)
    for half in (_odds, _evens):
        sums = call(builder, "llvm.fmuladd.v16f32", _FLOATS, *(half(builder, side) for side in sides), sums)
    return sums


def _transpose(builder: ir.IRBuilder, source: ir.Value, target: ir.Value) -> None:
    """Transpose 16 by 16 numbers, from 16 steps of depth of one strip into those of another.

    Each round interleaves the words of the first half of the vectors with those of the second half.
    """
    is_narrow = source.type.pointee != _F32
    count = LANES // 2 if is_narrow else LANES
    source, target = (builder.bitcast(pointer, _INTS.as_pointer()) for pointer in (source, target))
    vectors = [builder.load(builder.gep(source, [I32(index)]), align=4) for index in range(count)]
    zipped = [lane + side * LANES for lane in range(LANES) for side in range(2)]
    halves = _INTS(zipped[:LANES]), _INTS(zipped[LANES:])
    for _ in range(count.bit_length() - 1):
        pairs = zip(vectors[: count // 2], vectors[count // 2 :], strict=True)
        vectors = [builder.shuffle_vector(*pair, half) for pair in pairs for half in halves]
    for index, vector in enumerate(vectors):
        if is_narrow:  # The vector holds two whole rows, which the strip wants in pairs.
            shorts = builder.bitcast(vector, ir.VectorType(ir.IntType(16), 2 * LANES))
            vector = builder.bitcast(
                builder.shuffle_vector(shorts, shorts, ir.VectorType(I32, 2 * LANES)(zipped)), _INTS
            )
        builder.store(vector, builder.gep(target, [I32(index)]), align=4)


def _evens(builder: ir.IRBuilder, pairs: ir.Value) -> ir.Value:
    return _on_bits(builder, "shl", pairs, 16)


def _odds(builder: ir.IRBuilder, pairs: ir.Value) -> ir.Value:
    return _on_bits(builder, "and_", pairs, -(1 << 16))


load = primitive(_VECTOR, _load)
store = primitive(types.void, _store)
spread = _lanewise(lambda builder, value: value)
lane_numbers = _lanewise(lambda builder: _FLOATS([float(lane) for lane in range(LANES)]))
if_less = _lanewise(_if_less)
maximum = _lanewise(_maximum)
minimum = _lanewise(lambda builder, left, right: _if_less(builder, right, left, right, left))
transpose = primitive(types.void, _transpose)
total = _reducer(ir.IRBuilder.fadd)
largest = _reducer(_maximum)
evens = _lanewise(_evens)
odds = _lanewise(_odds)
dot_pairs = _lanewise(_dot_pairs)
_into_exponent = _lanewise(lambda builder, vector: _on_bits(builder, "shl", vector, 23))

LOG2_E = math.log2(math.e)
# Adding this rounds a float to an integer, and leaves that integer plus the exponent's bias in the low bits.
_ROUNDER = 1.5 * 2**23 + 127
# The minimax polynomial for 2**x on [-0.5, 0.5] that is 1 at 0. Its relative error is 1e-7.
_C1, _C2, _C3, _C4, _C5 = 0.693146978, 0.24022242, 0.0555073375, 0.00967151585, 0.0013264736
# The same kind of polynomial, of degree 3. Its error is 1e-4, a twentieth of the error of rounding to bfloat16.
_R1, _R2, _R3 = 0.693282927, 0.242210959, 0.055008931


@inline
def exp2(power: Vector, rough: bool = False) -> Vector:
    """For powers up to 127. Tiny results are 0, since denormal numbers are slow to multiply."""
    rounded = power + _ROUNDER
    rest = power - (rounded - _ROUNDER)
    if rough:
        result = ((rest * _R3 + _R2) * rest + _R1) * rest + 1.0
    else:
        result = ((((rest * _C5 + _C4) * rest + _C3) * rest + _C2) * rest + _C1) * rest + 1.0
    return if_less(power, -100.0, 0.0, result * _into_exponent(rounded))


@inline
def sigmoid(value: Vector) -> Vector:
    return 1.0 / (1.0 + exp2(maximum(value, -80.0) * -LOG2_E))


@inline
def tanh(value: Vector) -> Vector:
    square = value * value
    series = (((square * (62 / 2835) - 17 / 315) * square + 2 / 15) * square - 1 / 3) * square * value + value
    return if_less(square, 0.09, series, sigmoid(value * 2.0) * 2.0 - 1.0)  # the second form loses precision near 0
