"""Paged attention with an online softmax, in base 2.

A tile is a run of one span's tokens: its first row, its length, its first position and where its page table begins.
A program takes one tile, one group of query heads that share a key head, and one split of the keys that they see.

In latent attention the pages hold only keys, and a key is a front followed by the value. The value is loaded once, and
serves in both products.
"""

import triton
import triton.language as tl

_LOG2_E = tl.constexpr(1.4426950408889634)
_LOWEST = tl.constexpr(-1e30)  # finite, so that a row which has seen no key yet subtracts no infinity from itself


@triton.jit
def attend(
    query: tl.tensor,
    pages: tl.tensor,
    tiles: tl.tensor,
    tables: tl.tensor,
    sinks: tl.tensor,
    output: tl.tensor,
    partials: tl.tensor,  # [tiles, NUM_GROUPS, ROWS, splits, WIDTH]: each split's own result
    log_totals: tl.tensor,  # the same without the last: the logarithm of each split's weight
    page_stride: tl.tensor,
    scale: tl.tensor,
    NUM_GROUPS: tl.constexpr,
    GROUP: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    HAS_VALUES: tl.constexpr,
    FRONT_WIDTH: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    KEYS: tl.constexpr,  # divides BLOCK_SIZE, so that a round of the loop reads one page
    WINDOW: tl.constexpr,
    IS_CHUNKED: tl.constexpr,
    SOFTCAP: tl.constexpr,
) -> None:
    FRONT: tl.constexpr = HEAD_SIZE - VALUE_SIZE
    tile, group, split, num_splits = tl.program_id(0), tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    first_row, length = tl.load(tiles + 4 * tile), tl.load(tiles + 4 * tile + 1)
    start, table = tl.load(tiles + 4 * tile + 2), tables + tl.load(tiles + 4 * tile + 3)

    rows, columns, offsets = tl.arange(0, ROWS), tl.arange(0, WIDTH), tl.arange(0, KEYS)
    tokens, heads = rows // GROUP, group * GROUP + rows % GROUP
    is_row, is_column = tokens < length, columns[None, :] < VALUE_SIZE
    places = ((first_row + tokens).to(tl.int64) * (NUM_GROUPS * GROUP) + heads)[:, None]
    queries = tl.load(query + places * HEAD_SIZE + FRONT + columns, is_row[:, None] & is_column, 0.0)
    if FRONT > 0:
        fronts = tl.arange(0, FRONT_WIDTH)[None, :]
        query_fronts = tl.load(query + places * HEAD_SIZE + fronts, is_row[:, None] & (fronts < FRONT), 0.0)
    positions = (start + tokens)[:, None]

    oldest, end = 0, start + length
    if WINDOW is not None:
        oldest = _first_seen(start, WINDOW, IS_CHUNKED)
    first_round, num_rounds = oldest // KEYS, (end + KEYS - 1) // KEYS
    share = (num_rounds - first_round + num_splits - 1) // num_splits
    first_round += split * share

    largest, total = tl.full([ROWS], _LOWEST, tl.float32), tl.full([ROWS], 0, tl.float32)
    if sinks is not None:
        largest = tl.load(sinks + heads).to(tl.float32) * _LOG2_E
        total += (split == 0).to(tl.float32)
    result = tl.full([ROWS, WIDTH], 0, tl.float32)
    within = (group // (NUM_GROUPS // NUM_KV_HEADS) * BLOCK_SIZE + offsets[:, None]) * HEAD_SIZE
    for number in range(first_round, tl.minimum(first_round + share, num_rounds)):
        first = number * KEYS
        page = pages + tl.load(table + first // BLOCK_SIZE).to(tl.int64) * page_stride + first % BLOCK_SIZE * HEAD_SIZE
        at = first + offsets
        # Other slots may hold NaN, which even a weight of 0 would not remove.
        is_stored = ((at >= oldest) & (at < end))[:, None]
        keys = tl.load(page + within + FRONT + columns, is_stored & is_column, 0.0)
        values = keys
        if HAS_VALUES:
            values = tl.load(
                page + NUM_KV_HEADS * BLOCK_SIZE * HEAD_SIZE + within + columns, is_stored & is_column, 0.0
            )

        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee")
        if FRONT > 0:
            key_fronts = tl.load(page + within + fronts, is_stored & (fronts < FRONT), 0.0)
            scores = tl.dot(query_fronts, tl.trans(key_fronts), scores, input_precision="ieee")
        if SOFTCAP is None:
            scores *= scale * _LOG2_E
        else:
            scores = (1 - 2 / (tl.exp(scores * (2 * scale / SOFTCAP)) + 1)) * (SOFTCAP * _LOG2_E)
        is_visible = at[None, :] <= positions
        if WINDOW is not None:
            is_visible &= at[None, :] >= _first_seen(positions, WINDOW, IS_CHUNKED)
        scores = tl.where(is_visible, scores, float("-inf"))

        raised = tl.maximum(largest, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - raised[:, None]), tl.exp2(largest - raised)
        largest, total = raised, total * decay + tl.sum(weights, 1)
        result = tl.dot(weights.to(values.dtype), values, result * decay[:, None], input_precision="ieee")

    has_weight = total > 0
    total = tl.where(has_weight, total, 1.0)
    result /= total[:, None]
    if num_splits == 1:
        tl.store(output + places * VALUE_SIZE + columns, result, is_row[:, None] & is_column)
    else:
        parts = ((tile * NUM_GROUPS + group) * ROWS + rows) * num_splits + split
        tl.store(partials + parts[:, None] * WIDTH + columns, result, is_row[:, None])
        tl.store(log_totals + parts, tl.where(has_weight, largest + tl.log2(total), _LOWEST), is_row)


@triton.jit(do_not_specialize=["num_splits"])
def merge(
    tiles: tl.tensor,
    output: tl.tensor,
    partials: tl.tensor,
    log_totals: tl.tensor,
    num_splits: tl.tensor,
    NUM_GROUPS: tl.constexpr,
    GROUP: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
) -> None:
    """Merge the results of the splits. Each program handles one row of one tile."""
    tile, group, row = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    if row // GROUP < tl.load(tiles + 4 * tile + 1):
        splits, columns = tl.arange(0, MAX_SPLITS), tl.arange(0, WIDTH)
        parts, is_split = ((tile * NUM_GROUPS + group) * ROWS + row) * num_splits + splits, splits < num_splits
        logs = tl.load(log_totals + parts, is_split, _LOWEST)
        weights = tl.exp2(logs - tl.max(logs, 0))
        results = tl.load(partials + parts[:, None] * WIDTH + columns, is_split[:, None], 0.0)
        token = tl.load(tiles + 4 * tile).to(tl.int64) + row // GROUP
        place = output + ((token * NUM_GROUPS + group) * GROUP + row % GROUP) * VALUE_SIZE
        tl.store(place + columns, tl.sum(results * weights[:, None], 0) / tl.sum(weights, 0), columns < VALUE_SIZE)


@triton.jit
def _first_seen(positions: tl.tensor, WINDOW: tl.constexpr, IS_CHUNKED: tl.constexpr) -> tl.tensor:
    return positions - positions % WINDOW if IS_CHUNKED else tl.maximum(positions - WINDOW + 1, 0)
