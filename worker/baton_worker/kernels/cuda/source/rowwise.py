"""The kernels between a decoder's matrix products. Each program works on one token, and computes in float32."""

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
def normalize(
    source: tl.tensor,
    weight: tl.tensor,
    stride: tl.tensor,
    epsilon: tl.tensor,
    SIZE: tl.constexpr,  # of a group of columns, which is normalized by itself
    WIDTH: tl.constexpr,
) -> None:
    columns, is_column = tl.program_id(1) * SIZE + tl.arange(0, WIDTH), tl.arange(0, WIDTH) < SIZE
    places = source + tl.program_id(0).to(tl.int64) * stride + columns
    group = tl.load(places, is_column, 0.0).to(tl.float32)
    tl.store(places, group * _inverse_rms(group, epsilon, SIZE) * tl.load(weight + columns, is_column, 0.0), is_column)


@triton.jit
def rotate_and_write(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    positions: tl.tensor,
    angles: tl.tensor,  # each position's NUM_ANGLES cosines, then as many sines
    query_weight: tl.tensor,
    key_weight: tl.tensor,
    slots: tl.tensor,  # each token's page, its place in the block, and whether it is stored
    output: tl.tensor,
    pages: tl.tensor,
    query_stride: tl.tensor,
    key_stride: tl.tensor,
    value_stride: tl.tensor,
    page_stride: tl.tensor,
    query_epsilon: tl.tensor,
    key_epsilon: tl.tensor,
    NUM_HEADS: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    NUM_ANGLES: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    HEADS: tl.constexpr,  # A program takes this many of the query's heads, and this many of the key's and the value's.
    KV_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    token, part, columns = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, WIDTH)[None, :]
    if angles is not None:
        angles += tl.load(positions + token) * 2 * NUM_ANGLES

    if NUM_HEADS > 0:
        rows = part * HEADS + tl.arange(0, HEADS)[:, None]
        mask = (rows < NUM_HEADS) & (columns < HEAD_SIZE)
        heads = query + token * query_stride + rows * HEAD_SIZE
        queries = _rotated(heads, columns, mask, angles, query_weight, query_epsilon, HEAD_SIZE, NUM_ANGLES)
        tl.store(output + (token * NUM_HEADS + rows) * HEAD_SIZE + columns, queries, mask)

    if (part * KV_HEADS < NUM_KV_HEADS) & (tl.load(slots + 3 * token + 2) != 0):
        kv_rows = part * KV_HEADS + tl.arange(0, KV_HEADS)[:, None]
        kv_mask = (kv_rows < NUM_KV_HEADS) & (columns < HEAD_SIZE)
        page = pages + tl.load(slots + 3 * token).to(tl.int64) * page_stride
        targets = page + (kv_rows * BLOCK_SIZE + tl.load(slots + 3 * token + 1)) * HEAD_SIZE + columns
        key_heads = key + token * key_stride + kv_rows * HEAD_SIZE
        keys = _rotated(key_heads, columns, kv_mask, angles, key_weight, key_epsilon, HEAD_SIZE, NUM_ANGLES)
        tl.store(targets, keys, kv_mask)
        if value is not None:
            values = tl.load(value + token * value_stride + kv_rows * HEAD_SIZE + columns, kv_mask)
            tl.store(targets + NUM_KV_HEADS * BLOCK_SIZE * HEAD_SIZE, values, kv_mask)


@triton.jit
def gate(
    source: tl.tensor,  # each token's gates, then as many ups
    output: tl.tensor,
    linear: tl.tensor,
    cubic: tl.tensor,
    limit: tl.tensor,
    up_offset: tl.tensor,
    SIZE: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    is_column = columns < SIZE
    gates = tl.load(source + 2 * token * SIZE + columns, is_column, 0.0).to(tl.float32)
    ups = tl.load(source + (2 * token + 1) * SIZE + columns, is_column, 0.0).to(tl.float32)
    tl.store(output + token * SIZE + columns, gated(gates, ups, linear, cubic, limit, up_offset), is_column)


@triton.jit
def multiply(
    source: tl.tensor,
    factor: tl.tensor,
    output: tl.tensor,
    source_stride: tl.tensor,
    factor_stride: tl.tensor,
    SIZE: tl.constexpr,
    FACTOR_SIZE: tl.constexpr,  # SIZE or 1
    FUNCTION: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    is_column = columns < SIZE
    factors = tl.load(factor + token * factor_stride + columns % FACTOR_SIZE, is_column, 0.0).to(tl.float32)
    if FUNCTION == "sigmoid":
        factors = sigmoid(factors)
    elif FUNCTION == "silu":
        factors *= sigmoid(factors)
    values = tl.load(source + token * source_stride + columns, is_column, 0.0).to(tl.float32)
    tl.store(output + token * SIZE + columns, values * factors, is_column)


@triton.jit
def gated(
    gates: tl.tensor, ups: tl.tensor, linear: tl.tensor, cubic: tl.tensor, limit: tl.tensor, up_offset: tl.tensor
) -> tl.tensor:
    """The clamps are comparisons, because `tl.minimum` would turn NaN into the limit."""
    gates = tl.where(gates > limit, limit, gates)
    ups = tl.where(ups > limit, limit, tl.where(ups < -limit, -limit, ups))
    return (ups + up_offset) * gates * sigmoid(gates * (linear + cubic * gates * gates))


@triton.jit
def sigmoid(values: tl.tensor) -> tl.tensor:
    """This form never overflows."""
    small = tl.exp(-tl.abs(values))
    return tl.where(values < 0, small, 1.0) / (1 + small)


@triton.jit
def _rotated(
    heads: tl.tensor,
    columns: tl.tensor,
    mask: tl.tensor,
    angles: tl.tensor,
    weight: tl.tensor,
    epsilon: tl.tensor,
    HEAD_SIZE: tl.constexpr,
    NUM_ANGLES: tl.constexpr,
) -> tl.tensor:
    """Normalize each head if there is a weight. With angles, turn the halves of its front against each other."""
    own = tl.load(heads + columns, mask, 0.0).to(tl.float32)
    if weight is not None:
        factor = _inverse_rms(own, epsilon, HEAD_SIZE)
        own *= factor * tl.load(weight + columns, columns < HEAD_SIZE, 0.0)
    if angles is not None:
        turns, partners = columns < 2 * NUM_ANGLES, (columns + NUM_ANGLES) % (2 * NUM_ANGLES)
        other = tl.load(heads + partners, mask & turns, 0.0).to(tl.float32)
        if weight is not None:
            other *= factor * tl.load(weight + partners)
        places = angles + columns % NUM_ANGLES
        cosines, sines = tl.load(places, turns, 1.0), tl.load(places + NUM_ANGLES, turns, 0.0)
        own = own * cosines + tl.where(columns < NUM_ANGLES, -other, other) * sines
    return own


@triton.jit
def _inverse_rms(rows: tl.tensor, epsilon: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    return tl.rsqrt(tl.sum(rows * rows, -1, keep_dims=True) / SIZE + epsilon)
