"""The building blocks of the kernels: functions, pointers, reading ops from memory, and atomics. See also `vectors`."""

import operator
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

import msgspec
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, lower_builtin, type_callable

from baton_worker.kernels.cpu.source.language import numba_private
from baton_worker.kernels.cpu.target import Bundle

BUNDLE = msgspec.json.decode(sys.argv[1], type=Bundle)

Pointer = Any
Function = TypeVar("Function", bound=Callable[..., Any])

FLOATS = types.CPointer(types.float32)
BFLOATS = types.CPointer(types.uint16)
_POINTERS = {
    "float32": FLOATS,
    "int32": types.CPointer(types.int32),
    "cell": types.CPointer(types.int64),
    "operand": BFLOATS if BUNDLE.narrow_operands else FLOATS,
    "page": BFLOATS if BUNDLE.kernels == "bfloat16" else FLOATS,
}
I32 = ir.IntType(32)
INLINED: list[Any] = []


def function(body: Function) -> Function:
    return cast(Function, numba_private.jit(body))


def inline(body: Function) -> Function:
    """A function that is copied into its callers, where loops over constant arguments unroll."""
    INLINED.append(function(body))
    return cast(Function, INLINED[-1])


def primitive(result: Any, emit: Callable[..., Any]) -> Any:
    """A function whose code is `emit(builder, *arguments)`. Its type is `result`, or `result(*argument_types)`."""

    def signature(context: Any, *arguments: Any) -> Any:
        def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Any:
            value = emit(builder, *numba_private.unpack_tuple(builder, values[0]))
            return context.get_dummy_value() if result is types.void else value

        returned = result if isinstance(result, types.Type) else result(*arguments)
        return returned(types.StarArgTuple.from_types(arguments)), generate

    return intrinsic(signature)


def call(builder: ir.IRBuilder, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(numba_private.declare_function(builder.module, kind, name), arguments)


@type_callable(operator.add)
def _type_offset(context: Any) -> Any:
    return lambda base, count: base if isinstance(base, types.CPointer) and isinstance(count, types.Integer) else None


def _offset(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Any:
    return builder.gep(values[0], [context.cast(builder, values[1], signature.args[1], types.int64)])


lower_builtin(operator.add, types.CPointer, types.Integer)(_offset)


def _caster(pointer: Any) -> Any:
    element = ir.FloatType() if pointer == FLOATS else ir.IntType(pointer.dtype.bitwidth)
    return primitive(pointer, lambda builder, value: builder.bitcast(value, element.as_pointer()))


as_words = _caster(FLOATS)
as_bfloats = _caster(BFLOATS)
as_ints = _caster(_POINTERS["int32"])
as_operands = _caster(_POINTERS["operand"])
as_pages = _caster(_POINTERS["page"])
is_given = primitive(types.boolean, numba_private.is_not_null)


def _per_word(context: Any, pointer: Any) -> Any:
    """How many of the pointer's elements make four bytes: a constant."""
    return types.int64(pointer), lambda context, *_: context.get_constant(types.int64, 32 // pointer.dtype.bitwidth)


per_word: Any = intrinsic(_per_word)


def reader(kind: Any) -> Any:
    """A function that loads one of the tuples of `ops` from a pointer."""
    scalars = {int: types.int64, float: types.float64}
    fields = [scalars.get(field) or _POINTERS[field.__metadata__[0]] for field in kind.__annotations__.values()]
    result = types.BaseTuple.from_types(fields, kind)

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Any:
        return builder.load(builder.bitcast(values[0], context.get_value_type(result).as_pointer()))

    return intrinsic(lambda context, pointer: (result(pointer), generate))


def scratch(num_words: int) -> Any:
    """A function that allocates this many words on its caller's stack.

    Words that are only accessed at constant offsets end up in registers.
    """

    def emit(builder: ir.IRBuilder) -> ir.Value:
        with builder.goto_entry_block():
            memory = builder.alloca(ir.ArrayType(ir.FloatType(), num_words))
        memory.align = 64
        return builder.bitcast(memory, ir.FloatType().as_pointer())

    return primitive(FLOATS, emit)


def _prefetch(builder: ir.IRBuilder, pointer: ir.Value) -> None:
    for_reading, second_level, data = I32(0), I32(2), I32(1)
    call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, for_reading, second_level, data)


def _pause(builder: ir.IRBuilder) -> None:
    if BUNDLE.target.has("sse2"):
        call(builder, "llvm.x86.sse2.pause", ir.VoidType())


prefetch = primitive(types.void, _prefetch)
pause = primitive(types.void, _pause)
yield_core = primitive(types.void, lambda builder: call(builder, "sched_yield", I32))
increment = primitive(types.int64, lambda builder, at: builder.atomic_rmw("add", at, ir.IntType(64)(1), "acq_rel"))
observe = primitive(types.int64, lambda builder, at: builder.load_atomic(at, "acquire", 8))
# Emits nothing, but the compiler may neither move a load across it nor reuse one from before it.
forget_loads = primitive(
    types.void, lambda builder: builder.asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], True)
)


@inline
def ceil_div(total: int, part: int) -> int:
    return (total + part - 1) // part


@inline
def share(total: int, index: int, count: int) -> tuple[int, int]:
    """The bounds of one of `count` near-equal parts of `range(total)`."""
    return total * index // count, total * (index + 1) // count
