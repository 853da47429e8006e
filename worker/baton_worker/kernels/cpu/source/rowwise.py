"""Norms and rotary embedding."""

import math

from baton_worker.kernels.cpu.ops import LANES, Normalize, Rotate
from baton_worker.kernels.cpu.source.language import Pointer, ceil_div, function, inline, is_given, share
from baton_worker.kernels.cpu.source.projection import read_rows
from baton_worker.kernels.cpu.source.vectors import load, spread, store, total


@function
def count_rowwise(op: Normalize | Rotate, num_threads: int) -> int:
    return min(ceil_div(read_rows(op.rows).num_rows, 4), num_threads)


@function
def normalize(op: Normalize, task: int, num_tasks: int, num_threads: int) -> None:
    first, stop = share(read_rows(op.rows).num_rows, task, num_tasks)
    for row in range(first, stop):
        _rms_norm(op.source + row * op.width, op.width, op.weight, op.epsilon, op.target + row * op.target_stride)


@function
def rotate(op: Rotate, task: int, num_tasks: int, num_threads: int) -> None:
    first, stop = share(read_rows(op.rows).num_rows, task, num_tasks)
    half = op.head_size // 2
    for row in range(first, stop):
        cos = op.angles + row * 2 * op.head_size
        sin = cos + op.head_size
        for index in range(op.num_heads):
            head = op.heads + (row * op.stride + index * op.head_size)
            if is_given(op.weight):
                _rms_norm(head, op.head_size, op.weight + index * op.head_size, op.epsilon, head)
            if is_given(op.angles):
                for at in range(0, half, LANES):
                    front, back = load(head + at), load(head + (half + at))
                    store(head + at, front * load(cos + at) - back * load(sin + at))
                    store(head + (half + at), back * load(cos + (half + at)) + front * load(sin + (half + at)))


@inline
def _rms_norm(source: Pointer, width: int, weight: Pointer, epsilon: float, target: Pointer) -> None:
    squares = spread(0.0)
    for at in range(0, width, LANES):
        squares += load(source + at) * load(source + at)
    factor = 1 / math.sqrt(total(squares) / width + epsilon)
    for at in range(0, width, LANES):
        store(target + at, load(source + at) * factor * load(weight + at))
