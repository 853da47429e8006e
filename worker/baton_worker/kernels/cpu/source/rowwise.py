"""The ops that treat each row by itself: embedding, norms, elementwise products and rotary embedding."""

import math
from typing import Any

from baton_worker.kernels.cpu.ops import ADD, AS_IS, LANES, SILU, Gather, LayerNorm, LookUp, Multiply, Normalize, Rotate
from baton_worker.kernels.cpu.source.language.scalars import (
    Pointer,
    as_bfloats,
    as_ints,
    ceil_div,
    function,
    inline,
    is_given,
    share,
)
from baton_worker.kernels.cpu.source.language.vectors import Vector, load, sigmoid, spread, store, total
from baton_worker.kernels.cpu.source.projection import read_rows, strip_place


@function
def count_rowwise(op: Any, num_threads: int) -> int:
    """For any op that has `rows`."""
    return min(ceil_div(read_rows(op.rows).num_rows, 4), num_threads)


@function
def look_up(op: LookUp, task: int, num_tasks: int, num_threads: int) -> None:
    first, stop = share(read_rows(op.rows).num_rows, task, num_tasks)
    for row in range(first, stop):
        strip, lane = divmod(op.columns[row], LANES)
        target = op.target + row * op.target_stride
        for start in range(0, op.depth, op.chunk):
            place = strip_place(op, start, strip)
            for at in range(min(op.chunk, op.depth - start)):
                if op.narrow:
                    bits = as_bfloats(op.weight)[place + (at // 2 * LANES + lane) * 2 + at % 2]
                    as_ints(target)[start + at] = bits << 16
                else:
                    target[start + at] = op.weight[place + at * LANES + lane]
                target[start + at] *= op.scale


@function
def normalize(op: Normalize, task: int, num_tasks: int, num_threads: int) -> None:
    first, stop = share(read_rows(op.rows).num_rows, task, num_tasks)
    for row in range(first, stop):
        source = op.source + row * op.source_stride
        for group in range(0, op.width, op.group_size):
            factor = _inverse_rms(source + group, op.group_size, op.epsilon)
            for at in range(group, group + op.group_size, LANES):
                value, place = load(source + at) * factor * load(op.weight + at), row * op.target_stride + at
                if op.ending == ADD:
                    value += load(op.target + place)
                _store_result(op, place, value)


@function
def layer_norm(op: LayerNorm, task: int, num_tasks: int, num_threads: int) -> None:
    first, stop = share(read_rows(op.rows).num_rows, task, num_tasks)
    for row in range(first, stop):
        source, sums = op.source + row * op.stride, spread(0.0)
        for at in range(0, op.width, LANES):
            sums += load(source + at)
        mean = total(sums) / op.width
        for at in range(0, op.width, LANES):
            store(source + at, load(source + at) - mean)
        factor = _inverse_rms(source, op.width, op.epsilon)
        for at in range(0, op.width, LANES):
            store(source + at, load(source + at) * factor * load(op.weight + at) + load(op.bias + at))


@function
def multiply_rows(op: Multiply, task: int, num_tasks: int, num_threads: int) -> None:
    first, stop = share(read_rows(op.rows).num_rows, task, num_tasks)
    for row in range(first, stop):
        factors = op.factor + row * op.factor_stride
        for at in range(0, op.width, LANES):
            place = row * op.source_stride + at
            value = load(as_bfloats(op.source) + place) if op.narrow_source else load(op.source + place)
            if is_given(op.factor):
                factor = spread(factors[0]) if op.factor_width == 1 else load(factors + at)
                if op.function != AS_IS:
                    factor = sigmoid(factor) * factor if op.function == SILU else sigmoid(factor)
                value *= factor
            _store_result(op, row * op.target_stride + at, value)


@function
def gather(op: Gather, task: int, num_tasks: int, num_threads: int) -> None:
    first, stop = share(read_rows(op.rows).num_rows, task, num_tasks)
    for row in range(first, stop):
        source, target = op.source + op.indexes[row] * op.source_stride, op.target + row * op.target_stride
        for at in range(0, op.width, LANES):
            store(target + at, load(source + at))


@inline
def _store_result(op: Normalize | Multiply, place: int, value: Vector) -> None:
    if op.narrow_target:
        store(as_bfloats(op.target) + place, value)
    else:
        store(op.target + place, value)


@function
def rotate(op: Rotate, task: int, num_tasks: int, num_threads: int) -> None:
    first, stop = share(read_rows(op.rows).num_rows, task, num_tasks)
    half = op.rotary_size // 2
    whole = half // LANES * LANES
    for row in range(first, stop):
        cos = op.angles + row * op.angle_stride
        sin = cos + half
        for index in range(op.num_heads + op.num_kv_heads):
            if index < op.num_heads:
                front, weight = op.query + (row * op.query_stride + index * op.head_size), op.query_weight
            else:
                front, weight = op.key + (row * op.key_stride + (index - op.num_heads) * op.head_size), op.key_weight
            back = front + half
            if is_given(weight):
                factor = _inverse_rms(front, op.head_size, op.epsilon)
                for at in range(0, op.head_size, LANES):
                    store(front + at, load(front + at) * factor * load(weight + at))
            for at in range(0, whole, LANES):
                x, y = _turn(load(front + at), load(back + at), load(cos + at), load(sin + at))
                store(front + at, x)
                store(back + at, y)
            for at in range(whole, half):
                front[at], back[at] = _turn(front[at], back[at], cos[at], sin[at])


@inline
def _turn(x: Vector, y: Vector, cos: Vector, sin: Vector) -> tuple[Vector, Vector]:
    return x * cos - y * sin, y * cos + x * sin


@inline
def _inverse_rms(source: Pointer, width: int, epsilon: float) -> float:
    squares = spread(0.0)
    for at in range(0, width, LANES):
        squares += load(source + at) * load(source + at)
    return 1 / math.sqrt(total(squares) / width + epsilon)
