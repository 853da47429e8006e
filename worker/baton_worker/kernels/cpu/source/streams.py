"""The ops of a decoder that has several residual streams."""

import math

from baton_worker.kernels.cpu.ops import ADD, LANES, AddToStreams, MatchStreams, MixStreams
from baton_worker.kernels.cpu.source.language.scalars import function, is_given, share
from baton_worker.kernels.cpu.source.language.vectors import load, sigmoid, spread, store, total
from baton_worker.kernels.cpu.source.projection import read_rows


@function
def add_to_streams(op: AddToStreams, task: int, num_tasks: int, num_threads: int) -> None:
    first, stop = share(read_rows(op.rows).num_rows, task, num_tasks)
    for row in range(first, stop):
        source = op.source + row * op.source_stride
        for stream in range(op.num_streams):
            target = op.streams + (row * op.stride + stream * op.width)
            part = source + (0 if op.is_shared else stream * op.width)
            factor = spread(1.0)
            if is_given(op.injection):
                factor = sigmoid(spread(op.injection[row * op.injection_stride + stream])) * 2.0
            for at in range(0, op.width, LANES):
                value = load(part + at) * factor
                store(target + at, value + load(target + at) if op.ending == ADD else value)
        for at in range(0, op.width if op.is_shared else 0, LANES):
            store(source + at, spread(0.0))


@function
def mix_streams(op: MixStreams, task: int, num_tasks: int, num_threads: int) -> None:
    first, stop = share(read_rows(op.rows).num_rows, task, num_tasks)
    for row in range(first, stop):
        source, gates = op.source + row * op.source_stride, op.gates + row * op.gate_stride
        for at in range(0, op.width, LANES):
            sums = spread(0.0)
            for place in range(at, op.num_streams * op.width, op.width):
                sums += load(source + place) * sigmoid(load(gates + place))
            store(op.target + (row * op.target_stride + at), sums * (1 / op.num_streams))


@function
def match_streams(op: MatchStreams, task: int, num_tasks: int, num_threads: int) -> None:
    first, stop = share(read_rows(op.rows).num_rows, task, num_tasks)
    for row in range(first, stop):
        query, key = op.query + row * op.query_stride, op.key + row * op.key_stride
        value, target = op.value + row * op.value_stride, op.target + row * op.target_stride
        for stream in range(0, op.num_streams * op.width, op.width):
            sums = spread(0.0)
            for at in range(stream, stream + op.width, LANES):
                sums += load(query + at) * load(key + at)
            match = total(sums) / math.sqrt(op.width)
            root = math.sqrt(max(abs(match), 1e-6))
            gate = sigmoid(spread(-root if match < 0 else root))
            for at in range(0, op.width, LANES):
                store(target + (stream + at), load(value + at) * gate)
