"""Indexed attention: score all of a token's keys with a small index, and attend only to the best."""

from baton_worker.kernels.cpu.ops import LANES, MAX_HEAD_SIZE, Attend, AttendSelected, AttentionBatch, Select
from baton_worker.kernels.cpu.source.attention import attend_tile, copy, read_batch
from baton_worker.kernels.cpu.source.language.scalars import (
    Pointer,
    as_ints,
    as_operands,
    as_words,
    ceil_div,
    function,
    inline,
    is_given,
    per_word,
    reader,
    scratch,
)
from baton_worker.kernels.cpu.source.language.vectors import load, maximum, spread, store
from baton_worker.kernels.cpu.source.product import Strided, multiply

_PASS_HEADS = 36
_PRODUCT_STRIDE = 256 + LANES  # for the largest block

_read_attend = reader(Attend)
_queries = scratch(_PASS_HEADS * MAX_HEAD_SIZE)
_products = scratch(_PASS_HEADS * _PRODUCT_STRIDE)


@function
def count_select(op: Select, num_threads: int) -> int:
    batch: AttentionBatch = read_batch(op.batch)
    return min(batch.num_queries, num_threads, op.max_tasks)


@function
def select(op: Select, task: int, num_tasks: int, num_threads: int) -> None:
    batch = read_batch(op.batch)
    num_selections, stride = op.num_heads if op.is_per_head else 1, batch.table_stride * op.block_size
    scores = batch.partials + task * num_selections * stride
    for query in range(task, batch.num_queries, num_tasks):
        token = batch.entries[batch.query_entries[batch.query_offsets[query]]]
        num_groups = (batch.positions[token] + 1 - op.num_recent) // op.group_size
        tail = num_groups * op.group_size
        _score(op, batch.tables + batch.spans[token] * batch.table_stride, token, tail, (scores, stride))
        for number in range(num_selections):
            selection = op.selection + (token * num_selections + number) * op.max_selected
            _list_best(op, _rank(op, scores + number * stride, num_groups), num_groups, selection)
            for position in range(tail, batch.positions[token] + 1):
                selection[op.budget + position - tail] = position


@inline
def _score(op: Select, table: Pointer, token: int, num_keys: int, scores: Strided) -> None:
    queries, products = as_operands(_queries()), _products()
    for first in range(0, op.num_heads, _PASS_HEADS):
        num_heads = min(_PASS_HEADS, op.num_heads - first)
        copy(op.query + (token * op.stride + first * op.head_size), queries, num_heads * op.head_size)
        weights = op.weights + (token * op.weight_stride + first)
        for key in range(0, num_keys, op.block_size):
            keys = op.pages + table[key // op.block_size] * op.page_stride
            following = op.pages + table[min(key + op.block_size, num_keys - 1) // op.block_size] * op.page_stride
            num_strips = ceil_div(min(op.block_size, num_keys - key), LANES)
            result = (
                (scores[0] + (first * scores[1] + key), scores[1]) if op.is_per_head else (products, _PRODUCT_STRIDE)
            )
            shape = num_heads, num_strips, op.head_size
            multiply((queries, op.head_size), (keys, op.head_size * LANES), result, shape, False, following)
            if op.is_per_head:
                continue
            for at in range(0, num_strips * LANES, LANES):
                sums = load(scores[0] + (key + at)) if first else spread(0.0)
                for head in range(num_heads):
                    weight = weights[head] if is_given(op.weights) else 1.0
                    sums += maximum(load(products + (head * _PRODUCT_STRIDE + at)), 0.0) * weight
                store(scores[0] + (key + at), sums)


@inline
def _rank(op: Select, scores: Pointer, num_groups: int) -> Pointer:
    """Overwrite the tokens' scores with an integer for each group, which sorts as the group's score does."""
    ranks = as_ints(scores)
    for group in range(num_groups):
        last = (group + 1) * op.group_size - 1
        if op.is_per_head:
            top = scores[last]
            for token in range(group * op.group_size, last):
                top = max(top, scores[token])
            scores[last] = top
        ranks[group] = ranks[last] ^ (ranks[last] >> 31 & 0x7FFFFFFF)
    return ranks


@inline
def _list_best(op: Select, ranks: Pointer, num_groups: int, selection: Pointer) -> None:
    """Find the lowest rank that is still selected, a bit at a time. Among groups of that rank, the earlier ones win."""
    num_wanted, lowest = op.budget // op.group_size, -(1 << 31)
    for bit in range(31, -1, -1):
        if _count_from(ranks, num_groups, lowest + (1 << bit)) >= num_wanted:
            lowest += 1 << bit
    num_tied, place = num_wanted - _count_from(ranks, num_groups, lowest + 1), 0
    for group in range(num_groups):
        if ranks[group] > lowest or (ranks[group] == lowest and num_tied > 0):
            num_tied -= ranks[group] == lowest
            for index in range(op.group_size):
                selection[place + index] = group * op.group_size + index
            place += op.group_size


@inline
def _count_from(ranks: Pointer, num_groups: int, lowest: int) -> int:
    count = 0
    for group in range(num_groups):
        count += ranks[group] >= lowest
    return count


@function
def count_attend_selected(op: AttendSelected, num_threads: int) -> int:
    attend: Attend = _read_attend(op.attend)
    batch: AttentionBatch = read_batch(attend.batch)
    return min(batch.num_tiles * attend.num_kv_heads, num_threads, op.max_tasks)


@function
def attend_selected(op: AttendSelected, task: int, num_tasks: int, num_threads: int) -> None:
    attend = _read_attend(op.attend)
    batch, size = read_batch(attend.batch), attend.block_size
    scratch_table, pair = op.scratch_tables + task * op.num_blocks, per_word(op.pages)
    for item in range(task, batch.num_tiles * attend.num_kv_heads, num_tasks):
        head, index = divmod(item, batch.num_tiles)
        tile = batch.tiles + index * 4
        token, within_page = batch.entries[tile[0]], head * size * attend.head_size
        table = batch.tables + batch.spans[token] * batch.table_stride
        selection = op.selection + (token * op.token_stride + head * op.head_stride)
        # A product reads both halves of a bfloat16 pair, so an odd last token is copied into both.
        for place in range(tile[2], ceil_div(tile[3], pair) * pair):
            position = selection[min(place, tile[3] - 1)]
            source = op.pages + (table[position // size] * op.page_stride + within_page)
            target = attend.pages + (scratch_table[place // size] * attend.page_stride + within_page)
            _copy_token(attend, source, position % size, target, place % size)
        attend_tile(attend, batch, tile, scratch_table, head)


@inline
def _copy_token(op: Attend, source: Pointer, source_slot: int, target: Pointer, target_slot: int) -> None:
    """Copy one head's key and value from one page to another. `Write` describes their order."""
    pair = per_word(source)
    source_key = as_words(source + (source_slot // LANES * LANES * op.head_size + source_slot % LANES * pair))
    target_key = as_words(target + (target_slot // LANES * LANES * op.head_size + target_slot % LANES * pair))
    for step in range(op.head_size // pair):
        target_key[step * LANES] = source_key[step * LANES]
    if op.keys_only:
        return
    to_values = op.num_kv_heads * op.block_size * op.head_size
    source_value = source + (to_values + source_slot // pair * pair * LANES + source_slot % pair)
    target_value = target + (to_values + target_slot // pair * pair * LANES + target_slot % pair)
    for at in range(0, op.head_size * op.block_size, LANES * op.block_size):
        for lane in range(LANES):
            target_value[at + lane * pair] = source_value[at + lane * pair]
