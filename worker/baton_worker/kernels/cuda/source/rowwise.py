"""The kernels between a decoder's matrix products. Each program handles one token, and computes in float32."""

import triton
import triton.language as tl


@triton.jit
def add_and_normalize(
    hidden: tl.tensor,
    update: tl.tensor,
    update_weight: tl.tensor,
    weight: tl.tensor,
    output: tl.tensor,
    epsilon: tl.tensor,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    columns = tl.arange(0, WIDTH)
    places, is_column = tl.program_id(0).to(tl.int64) * SIZE + columns, columns < SIZE
    state = tl.load(hidden + places, is_column, 0.0)
    if update is not None:
        change = tl.load(update + places, is_column, 0.0).to(tl.float32)
        if update_weight is not None:
            change *= _inverse_rms(change, epsilon, SIZE) * tl.load(update_weight + columns, is_column, 0.0)
        state += change
        tl.store(hidden + places, state, is_column)
    normed = state * _inverse_rms(state, epsilon, SIZE) * tl.load(weight + columns, is_column, 0.0)
    tl.store(output + places, normed, is_column)


@triton.jit
def rotate_and_write(
    heads: tl.tensor,  # each token's queries, keys and values, side by side
    positions: tl.tensor,
    angles: tl.tensor,  # each position's ROTARY_SIZE cosines, then as many sines
    query_weight: tl.tensor,
    key_weight: tl.tensor,
    slots: tl.tensor,  # each token's page, and its place in the block
    query: tl.tensor,
    pages: tl.tensor,
    page_stride: tl.tensor,
    epsilon: tl.tensor,
    NUM_HEADS: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    ROTARY_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    HEADS_WIDTH: tl.constexpr,
    KV_HEADS_WIDTH: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)[None, :]
    heads += token * (NUM_HEADS + 2 * NUM_KV_HEADS) * HEAD_SIZE
    angles += tl.load(positions + token) * 2 * ROTARY_SIZE

    rows = tl.arange(0, HEADS_WIDTH)[:, None]
    mask = (rows < NUM_HEADS) & (columns < HEAD_SIZE)
    queries = _rotated(heads + rows * HEAD_SIZE, columns, mask, angles, query_weight, epsilon, HEAD_SIZE, ROTARY_SIZE)
    tl.store(query + (token * NUM_HEADS + rows) * HEAD_SIZE + columns, queries, mask)

    kv_rows = tl.arange(0, KV_HEADS_WIDTH)[:, None]
    kv_mask = (kv_rows < NUM_KV_HEADS) & (columns < HEAD_SIZE)
    sources = heads + (NUM_HEADS + kv_rows) * HEAD_SIZE
    page = pages + tl.load(slots + 2 * token).to(tl.int64) * page_stride
    targets = page + (kv_rows * BLOCK_SIZE + tl.load(slots + 2 * token + 1)) * HEAD_SIZE + columns
    tl.store(targets, _rotated(sources, columns, kv_mask, angles, key_weight, epsilon, HEAD_SIZE, ROTARY_SIZE), kv_mask)
    values = tl.load(sources + NUM_KV_HEADS * HEAD_SIZE + columns, kv_mask)
    tl.store(targets + NUM_KV_HEADS * BLOCK_SIZE * HEAD_SIZE, values, kv_mask)


@triton.jit
def gate(
    source: tl.tensor,  # each token's gates, then as many values
    output: tl.tensor,
    linear: tl.tensor,
    cubic: tl.tensor,
    SIZE: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    is_column = columns < SIZE
    gates = tl.load(source + 2 * token * SIZE + columns, is_column, 0.0).to(tl.float32)
    values = tl.load(source + (2 * token + 1) * SIZE + columns, is_column, 0.0).to(tl.float32)
    gated = gates * values / (1 + tl.exp(-gates * (linear + cubic * gates * gates)))
    tl.store(output + token * SIZE + columns, gated, is_column)


@triton.jit
def _rotated(
    heads: tl.tensor,
    columns: tl.tensor,
    mask: tl.tensor,
    angles: tl.tensor,
    weight: tl.tensor,
    epsilon: tl.tensor,
    HEAD_SIZE: tl.constexpr,
    ROTARY_SIZE: tl.constexpr,
) -> tl.tensor:
    """Normalize each head if there is a weight, and then apply rotary embedding to its leading dimensions."""
    turns = columns < ROTARY_SIZE
    partners = (columns + ROTARY_SIZE // 2) % ROTARY_SIZE
    own = tl.load(heads + columns, mask, 0.0).to(tl.float32)
    other = tl.load(heads + partners, mask, 0.0).to(tl.float32)
    if weight is not None:
        factor = _inverse_rms(own, epsilon, HEAD_SIZE)
        own *= factor * tl.load(weight + columns, columns < HEAD_SIZE, 0.0)
        other *= factor * tl.load(weight + partners)
    cosines, sines = tl.load(angles + columns, turns, 1.0), tl.load(angles + ROTARY_SIZE + columns, turns, 0.0)
    return own * cosines + tl.where(columns < ROTARY_SIZE // 2, -other, other) * sines


@triton.jit
def _inverse_rms(rows: tl.tensor, epsilon: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    return tl.rsqrt(tl.sum(rows * rows, -1, keep_dims=True) / SIZE + epsilon)
