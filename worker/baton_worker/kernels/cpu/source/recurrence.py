"""Recurrent layers on packed sequences: a short convolution, and the scan of the gated delta rule and of Mamba-2.

Both update their states in the pool.
"""

import math

from baton_worker.kernels.cpu.ops import LANES, MAX_STATE_SIZE, Convolve, Scan, StateBatch
from baton_worker.kernels.cpu.source.language.scalars import (
    Pointer,
    ceil_div,
    function,
    inline,
    is_given,
    reader,
    scratch,
)
from baton_worker.kernels.cpu.source.language.vectors import load, sigmoid, spread, store, total

_TASK_CHANNELS = 1024
_TILE_VECTORS = 4  # A scan takes this many vectors of a state's columns at a time, to have enough sums in flight.
_UNIT_EPSILON = 1e-6

_read_batch = reader(StateBatch)
_whole_state = scratch(MAX_STATE_SIZE)
_registers = scratch(_TILE_VECTORS * LANES)


@inline
def _state_at(batch: StateBatch, span: int, offset: int) -> Pointer:
    column, within = divmod(offset, batch.page_size)
    return batch.pool + (batch.blocks[span * batch.num_pages + column] * batch.page_size + within)


@function
def count_convolve(op: Convolve, num_threads: int) -> int:
    batch: StateBatch = _read_batch(op.batch)
    return batch.num_spans * ceil_div(op.width, _TASK_CHANNELS)


@function
def convolve(op: Convolve, task: int, num_tasks: int, num_threads: int) -> None:
    batch = _read_batch(op.batch)
    span, part = divmod(task, num_tasks // batch.num_spans)
    first, stop = part * _TASK_CHANNELS, min((part + 1) * _TASK_CHANNELS, op.width)
    first_row, length = batch.offsets[span], batch.offsets[span + 1] - batch.offsets[span]
    num_kept = op.num_taps - 1
    if batch.starts[span] == 0:
        for token in range(-num_kept, 0):
            for at in range(first, stop, LANES):
                store(_input_at(op, batch, span, token, at), spread(0.0))

    for token in range(length):
        for at in range(first, stop, LANES):
            result = load(op.bias + at) if is_given(op.bias) else spread(0.0)
            for tap in range(op.num_taps):
                result += load(_input_at(op, batch, span, token - num_kept + tap, at)) * load(
                    op.weight + (tap * op.width + at)
                )
            store(
                op.target + ((first_row + token) * op.target_stride + at),
                result * sigmoid(result) if op.has_silu else result,
            )

    for token in range(-num_kept, 0):
        for at in range(first, stop, LANES):
            store(_input_at(op, batch, span, token, at), load(_input_at(op, batch, span, length + token, at)))


@inline
def _input_at(op: Convolve, batch: StateBatch, span: int, token: int, channel: int) -> Pointer:
    """`token` counts from the span's first. The inputs before that are in the state."""
    if token < 0:
        return _state_at(batch, span, op.state_offset + (op.num_taps - 1 + token) * op.width + channel)
    return op.source + ((batch.offsets[span] + token) * op.source_stride + channel)


@function
def count_scan(op: Scan, num_threads: int) -> int:
    batch: StateBatch = _read_batch(op.batch)
    return batch.num_spans * op.num_heads


@function
def scan(op: Scan, task: int, num_tasks: int, num_threads: int) -> None:
    """One head of one span. A state that continues from one page into the next is worked on in a copy."""
    batch = _read_batch(op.batch)
    span, head = divmod(task, op.num_heads)
    size = op.key_size * op.value_size
    offset = op.state_offset + head * size
    is_split = offset % batch.page_size + size > batch.page_size
    state = _whole_state() if is_split else _state_at(batch, span, offset)
    if batch.starts[span] == 0:
        for at in range(0, size, LANES):
            store(state + at, spread(0.0))
    elif is_split:
        _copy_split_state(batch, span, offset, size, state, False)

    for row in range(batch.offsets[span], batch.offsets[span + 1]):
        _scan_token(op, state, row, head)

    if is_split:
        _copy_split_state(batch, span, offset, size, state, True)


@inline
def _copy_split_state(batch: StateBatch, span: int, offset: int, size: int, whole: Pointer, into_pool: bool) -> None:
    done = 0
    while done < size:
        count = min(size - done, batch.page_size - (offset + done) % batch.page_size)
        piece = _state_at(batch, span, offset + done)
        source, target = (whole + done, piece) if into_pool else (piece, whole + done)
        for at in range(0, count, LANES):
            store(target + at, load(source + at))
        done += count


# One token's query, key, value and result, for one head.
Token = tuple[Pointer, Pointer, Pointer, Pointer]
# The state's decay, the factors of the value and of the recalled value in what is written, and those of the state's
# answer and of the value in the result.
Gates = tuple[float, float, float, float, float]


@inline
def _scan_token(op: Scan, state: Pointer, row: int, head: int) -> None:
    key_place = row * op.stride + head // (op.num_heads // op.num_key_heads) * op.key_size
    query, key = op.query + key_place, op.key + key_place
    value = op.value + (row * op.stride + head * op.value_size)
    token = (query, key, value, op.target + (row * op.target_stride + head * op.value_size))

    step = _softplus(op.step[row * op.gate_stride + head] + op.step_bias[head])
    decay = math.exp(-op.decay_rate[head] * step)
    if is_given(op.strength):  # The delta rule takes its query and key at unit length.
        strength = 1 / (1 + math.exp(-op.strength[row * op.gate_stride + head]))
        to_unit = _inverse_length(key, op.key_size)
        query_factor = _inverse_length(query, op.key_size) / math.sqrt(op.key_size)
        gates = (decay, strength * to_unit, -strength * to_unit * to_unit * decay, query_factor, 0.0)
    else:
        gates = (decay, step, 0.0, 1.0, op.skip[head] * 1.0)

    num_tiled = op.value_size // (_TILE_VECTORS * LANES) * (_TILE_VECTORS * LANES)
    for column in range(0, num_tiled, _TILE_VECTORS * LANES):
        _update_columns(op, state, column, _TILE_VECTORS, token, gates)
    for column in range(num_tiled, op.value_size, LANES):
        _update_columns(op, state, column, 1, token, gates)


@inline
def _update_columns(op: Scan, state: Pointer, column: int, num_vectors: int, token: Token, gates: Gates) -> None:
    (query, key, value, result), (decay, of_value, of_recalled, of_answer, skip) = token, gates
    written, sums = _registers(), _registers()
    for at in range(0, num_vectors * LANES, LANES):
        store(written + at, spread(0.0))
        store(sums + at, spread(0.0))
    if is_given(op.strength):
        for index in range(op.key_size):
            line = state + (index * op.value_size + column)
            for at in range(0, num_vectors * LANES, LANES):
                store(written + at, load(line + at) * key[index] + load(written + at))
    for at in range(0, num_vectors * LANES, LANES):
        store(written + at, load(written + at) * of_recalled + load(value + (column + at)) * of_value)

    for index in range(op.key_size):
        line, key_part, query_part = state + (index * op.value_size + column), key[index], query[index]
        for at in range(0, num_vectors * LANES, LANES):
            updated = load(line + at) * decay + load(written + at) * key_part
            store(line + at, updated)
            store(sums + at, updated * query_part + load(sums + at))
    for at in range(0, num_vectors * LANES, LANES):
        store(result + (column + at), load(sums + at) * of_answer + load(value + (column + at)) * skip)


@inline
def _inverse_length(vector: Pointer, size: int) -> float:
    squares = spread(0.0)
    for at in range(0, size, LANES):
        squares += load(vector + at) * load(vector + at)
    return 1 / math.sqrt(total(squares) + _UNIT_EPSILON)


@inline
def _softplus(value: float) -> float:
    return max(value, 0.0) + math.log(1 + math.exp(-abs(value * 1.0)))
