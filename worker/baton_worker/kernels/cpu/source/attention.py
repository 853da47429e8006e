"""Paged attention, with a running softmax over a few blocks of keys at a time."""

import math

from baton_worker.kernels.cpu.ops import LANES, MAX_HEAD_SIZE, Attend, AttentionBatch, Merge, Write
from baton_worker.kernels.cpu.source.language.scalars import (
    BUNDLE,
    Pointer,
    as_ints,
    as_operands,
    as_pages,
    as_words,
    ceil_div,
    function,
    inline,
    is_given,
    per_word,
    reader,
    scratch,
    share,
)
from baton_worker.kernels.cpu.source.language.vectors import (
    LOG2_E,
    Vector,
    exp2,
    if_less,
    lane_numbers,
    largest,
    load,
    maximum,
    spread,
    store,
    tanh,
    total,
    transpose,
)
from baton_worker.kernels.cpu.source.product import Strided, multiply

# A row is one head of one query token. These constants set how many rows one pass handles, and how many keys it reads
# before it rescales the running softmax.
_PASS_ROWS = 48
_PASS_KEYS = 512
_VALUE_COLUMNS = 4 * LANES
_SCORE_STRIDE = _PASS_KEYS + LANES
# The top score of a row that has seen no key yet. It is finite, so that subtracting it from itself gives no NaN.
_UNSEEN = -1e30
_NARROW_WEIGHTS = BUNDLE.narrow_operands

read_batch = reader(AttentionBatch)
_head = scratch(MAX_HEAD_SIZE)
_queries = scratch(_PASS_ROWS * MAX_HEAD_SIZE)
_values = scratch(_VALUE_COLUMNS * 256)  # for the largest block
_scores = scratch(_PASS_ROWS * _SCORE_STRIDE)


@inline
def _keys(op: Write | Attend, table: Pointer, head: int, position: int) -> Pointer:
    """One head's keys in the block of a position. Its values lie `_to_values` further."""
    return op.pages + (table[position // op.block_size] * op.page_stride + head * op.block_size * op.head_size)


@inline
def _to_values(op: Write | Attend) -> int:
    return op.num_kv_heads * op.block_size * op.head_size


@function
def count_write(op: Write, num_threads: int) -> int:
    return min(read_batch(op.batch).num_tokens * op.num_kv_heads, num_threads)


@function
def write(op: Write, task: int, num_tasks: int, num_threads: int) -> None:
    batch = read_batch(op.batch)
    rounded = as_pages(_head())
    pair = per_word(rounded)
    first, stop = share(batch.num_tokens * op.num_kv_heads, task, num_tasks)
    for index in range(first, stop):
        head, token = divmod(index, batch.num_tokens)
        span, position = batch.spans[token], batch.positions[token]
        keys = _keys(op, batch.tables + span * batch.table_stride, head, position)
        slot = position % op.block_size
        source = token * op.stride + head * op.head_size

        copy(op.key + source, rounded, op.head_size)
        column = keys + (slot // LANES * LANES * op.head_size + slot % LANES * pair)
        for step in range(op.head_size // pair):
            as_words(column)[step * LANES] = as_words(rounded)[step]

        # A product reads both halves of a bfloat16 pair. A NaN left in the second half would spread even with a weight
        # of 0.
        ends_in_pair = slot % pair < pair - 1 and (token + 1 == batch.num_tokens or batch.spans[token + 1] != span)
        if not is_given(op.value):
            for step in range(op.head_size // pair if ends_in_pair else 0):
                as_words(column)[step * LANES + 1] = 0
            continue

        copy(op.value + source, rounded, op.head_size)
        row = keys + (_to_values(op) + slot // pair * pair * LANES + slot % pair)
        for at in range(0, op.head_size, LANES):
            for lane in range(LANES):
                row[at * op.block_size + lane * pair] = rounded[at + lane]
                if ends_in_pair:
                    row[at * op.block_size + lane * pair + 1] = 0


@function
def count_attend(op: Attend, num_threads: int) -> int:
    batch: AttentionBatch = read_batch(op.batch)
    return batch.num_tiles * op.num_kv_heads


@function
def attend(op: Attend, task: int, num_tasks: int, num_threads: int) -> None:
    batch = read_batch(op.batch)
    index, head = divmod(task, op.num_kv_heads)
    tile = batch.tiles + index * 4
    attend_tile(op, batch, tile, batch.tables + batch.spans[batch.entries[tile[0]]] * batch.table_stride, head)


@function
def attend_tile(op: Attend, batch: AttentionBatch, tile: Pointer, table: Pointer, head: int) -> None:
    """`table` has the pages of the tile's keys."""
    first_row, num_rows = tile[0] * op.group_size, (tile[1] - tile[0]) * op.group_size
    num_passes = ceil_div(num_rows, _PASS_ROWS)
    for number in range(num_passes):
        first, stop = share(num_rows, number, num_passes)
        _attend_rows(op, batch, table, head, first_row + first, stop - first, tile[2], tile[3])


@inline
def _attend_rows(
    op: Attend,
    batch: AttentionBatch,
    table: Pointer,
    head: int,
    first: int,
    num_rows: int,
    first_key: int,
    stop_key: int,
) -> None:
    stride = op.value_size + LANES
    partials = batch.partials + (head * batch.num_entries * op.group_size + first) * stride
    queries, scores = as_operands(_queries()), _scores()
    weights = as_operands(scores)  # each row overwrites its own scores
    weight_stride = _SCORE_STRIDE * per_word(weights)
    positions = as_ints(_head())

    last_position = 0
    for row in range(num_rows):
        entry, member = divmod(first + row, op.group_size)
        token = batch.entries[entry]
        positions[row] = batch.positions[token]
        last_position = max(last_position, positions[row])
        query = op.query + (token * op.stride + (head * op.group_size + member) * op.head_size)
        copy(query, queries + row * op.head_size, op.head_size)
        for at in range(0, stride, LANES):
            store(partials + (row * stride + at), spread(0.0))
        partials[row * stride + op.value_size] = _UNSEEN
    stop_key = min(stop_key, last_position + 1)

    pass_keys = _PASS_KEYS // op.block_size * op.block_size
    for start in range(first_key, stop_key, pass_keys):
        stop = min(start + pass_keys, stop_key)
        for key in range(start, stop, op.block_size):
            keys = _keys(op, table, head, key)
            if key + op.block_size < stop:
                following = _keys(op, table, head, key + op.block_size)
            else:
                following = _keys(op, table, head, start) + (0 if op.keys_only else _to_values(op))
            shape = (num_rows, ceil_div(min(op.block_size, stop - key), LANES), op.head_size)
            result = (scores + (key - start), _SCORE_STRIDE)
            multiply((queries, op.head_size), (keys, op.head_size * LANES), result, shape, False, following)

        for row in range(num_rows):
            num_earlier = positions[row] % batch.window if batch.is_chunked else batch.window - 1
            seen = (positions[row] - num_earlier - start, min(positions[row] + 1, stop) - start)
            _find_top(op, scores + row * _SCORE_STRIDE, stop - start, seen, partials + row * stride)
        # This is a separate loop, so that the processor need not wait for each row's top score.
        for row in range(num_rows):
            _weigh(op, scores + row * _SCORE_STRIDE, stop - start, partials + row * stride)

        for key in range(start, stop, op.block_size):
            values = _keys(op, table, head, key) + _to_values(op)
            following = _keys(op, table, head, min(key + op.block_size, stop_key - 1))
            if key + op.block_size < stop:
                following = following + _to_values(op)
            depth = ceil_div(min(op.block_size, stop - key), per_word(values)) * per_word(values)
            left, shape = (weights + (key - start), weight_stride), (num_rows, op.value_size // LANES, depth)
            if op.keys_only:
                _add_values_of_keys(op, left, _keys(op, table, head, key), partials, num_rows, depth)
            else:
                multiply(left, (values, op.block_size * LANES), (partials, stride), shape, True, following)


@inline
def _add_values_of_keys(
    op: Attend, weights: Strided, keys: Pointer, partials: Pointer, num_rows: int, depth: int
) -> None:
    """Where a value is the end of its key, turn a block's keys into strips of values, a few strips at a time."""
    values, strip_stride = as_pages(_values()), op.block_size * LANES
    for first in range(0, op.value_size, _VALUE_COLUMNS):
        num_strips = min(_VALUE_COLUMNS, op.value_size - first) // LANES
        ends = keys + (op.head_size - op.value_size + first) * LANES
        for token in range(0, depth, LANES):
            for strip in range(num_strips):
                transpose(
                    ends + (token * op.head_size + strip * LANES * LANES),
                    values + (strip * strip_stride + token * LANES),
                )
        result = (partials + first, op.value_size + LANES)
        multiply(weights, (values, strip_stride), result, (num_rows, num_strips, depth), True, values)


@inline
def _find_top(op: Attend, scores: Pointer, num_keys: int, seen: tuple[int, int], partial: Pointer) -> None:
    """Cap one row's scores, hide those outside the range `seen`, and rescale its partial to the top score so far."""
    num_vectors = ceil_div(num_keys, LANES)
    if op.softcap:
        cap = op.softcap / op.scale
        for index in range(num_vectors):
            store(scores + index * LANES, tanh(load(scores + index * LANES) * (1 / cap)) * cap)
    for index in range(min(ceil_div(seen[0], LANES), num_vectors)):
        place = scores + index * LANES
        store(place, if_less(lane_numbers(), seen[0] - index * LANES, -math.inf, load(place)))
    for index in range(max(seen[1], 0) // LANES, num_vectors):
        place = scores + index * LANES
        store(place, if_less(lane_numbers(), seen[1] - index * LANES, load(place), -math.inf))

    old_top = partial[op.value_size]
    tops = spread(old_top)
    for index in range(num_vectors):
        tops = maximum(tops, load(scores + index * LANES))
    top = largest(tops)
    _rescale(partial, op.value_size + LANES, exp2(spread(old_top - top) * (op.scale * LOG2_E)))
    partial[op.value_size] = top


@inline
def _weigh(op: Attend, scores: Pointer, num_keys: int, partial: Pointer) -> None:
    """Turn one row's scores into weights."""
    top, rate, sums = partial[op.value_size], spread(op.scale * LOG2_E), spread(0.0)
    for index in range(ceil_div(num_keys, LANES)):
        weights = exp2((load(scores + index * LANES) - top) * rate, _NARROW_WEIGHTS)
        store(as_operands(scores) + index * LANES, weights)
        sums += weights
    partial[op.value_size + 1] += total(sums)


@function
def count_merge(op: Merge, num_threads: int) -> int:
    return min(ceil_div(read_batch(op.batch).num_queries, 4), num_threads)


@function
def merge(op: Merge, task: int, num_tasks: int, num_threads: int) -> None:
    batch = read_batch(op.batch)
    stride = op.value_size + LANES
    entry_stride = op.group_size * stride
    rate = spread(op.scale * LOG2_E)
    sums = _head()
    first, stop = share(batch.num_queries, task, num_tasks)
    for query in range(first, stop):
        entries = batch.query_entries + batch.query_offsets[query]
        num_entries = batch.query_offsets[query + 1] - batch.query_offsets[query]
        for head in range(op.num_kv_heads * op.group_size):
            kv_head, member = divmod(head, op.group_size)
            partials = batch.partials + (kv_head * batch.num_entries * entry_stride + member * stride)
            sink = op.sinks[head] / op.scale if is_given(op.sinks) else -math.inf
            top = sink
            for index in range(num_entries):
                top = max(top, partials[entries[index] * entry_stride + op.value_size])

            weight = exp2(spread(sink - top) * rate)
            for at in range(0, op.value_size, LANES):
                store(sums + at, spread(0.0))
            for index in range(num_entries):
                partial = partials + entries[index] * entry_stride
                factor = exp2(spread(partial[op.value_size] - top) * rate)
                weight += factor * partial[op.value_size + 1]
                for at in range(0, op.value_size, LANES):
                    store(sums + at, load(partial + at) * factor + load(sums + at))
            _rescale(sums, op.value_size, 1.0 / weight)
            copy(sums, op.target + (batch.entries[entries[0]] * op.target_stride + head * op.value_size), op.value_size)


@inline
def copy(source: Pointer, target: Pointer, width: int) -> None:
    for at in range(0, width, LANES):
        store(target + at, load(source + at))


@inline
def _rescale(values: Pointer, width: int, factor: Vector) -> None:
    for at in range(0, width, LANES):
        store(values + at, load(values + at) * factor)
