"""Recurrent layers on packed spans. They read and write their float32 states where those lie in the pool.

A span has four fields: its first row, its length, whether it has a state to start from, and whether it stores its own.
Its row of `blocks` lists the pages of its block. A state's `offset` counts floats from the start of that block.
"""

import triton
import triton.language as tl

from baton_worker.kernels.cuda.source.rowwise import sigmoid

_UNIT_EPSILON = tl.constexpr(1e-6)


@triton.jit
def convolve(
    source: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    output: tl.tensor,
    tiles: tl.tensor,  # each tile's span, and its first token in that span
    spans: tl.tensor,
    blocks: tl.tensor,
    pool: tl.tensor,
    offset: tl.tensor,
    source_stride: tl.tensor,
    NUM_PAGES: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    NUM_TAPS: tl.constexpr,
    SIZE: tl.constexpr,
    HAS_SILU: tl.constexpr,
    TAPS_WIDTH: tl.constexpr,
    TOKENS: tl.constexpr,  # at least NUM_TAPS - 1, so that only a span's first tile reads the state
    COLUMNS: tl.constexpr,
) -> None:
    """Each program takes some columns of a tile of tokens."""
    span, begin = tl.load(tiles + 2 * tl.program_id(0)), tl.load(tiles + 2 * tl.program_id(0) + 1)
    first_row, length, has_state, stores_state = _fields(spans, span)
    taps, columns = tl.arange(0, TAPS_WIDTH)[:, None], tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    is_column = columns < SIZE
    is_tap = (taps < NUM_TAPS) & is_column[None, :]
    factors = tl.load(weight + taps * SIZE + columns[None, :], is_tap, 0.0)
    block, inputs = blocks + span * NUM_PAGES, source + first_row * source_stride + columns[None, :]
    state = offset + columns[None, :]

    for token in range(begin, tl.minimum(begin + TOKENS, length)):
        seen = _history(
            token + taps, is_tap, inputs, source_stride, has_state, pool, block, state, PAGE_SIZE, NUM_TAPS, SIZE
        )
        result = tl.sum(seen * factors, 0)
        if bias is not None:
            result += tl.load(bias + columns, is_column, 0.0)
        if HAS_SILU:
            result *= sigmoid(result)
        tl.store(output + (first_row + token) * SIZE + columns, result, is_column)

    if (begin == 0) & stores_state:
        is_kept = is_tap & (taps < NUM_TAPS - 1)
        kept = _history(
            length + taps, is_kept, inputs, source_stride, has_state, pool, block, state, PAGE_SIZE, NUM_TAPS, SIZE
        )
        tl.debug_barrier()  # Other threads must have read the old state first.
        tl.store(_locate(pool, block, state + taps * SIZE, is_kept, PAGE_SIZE), kept, is_kept)


@triton.jit
def scan(
    inputs: tl.tensor,  # each token's queries, keys and values, side by side
    steps: tl.tensor,
    strengths: tl.tensor,  # With these it is the gated delta rule, and without them Mamba-2.
    decay_rates: tl.tensor,
    step_biases: tl.tensor,
    skips: tl.tensor,
    output: tl.tensor,
    members: tl.tensor,  # the spans that this launch takes
    spans: tl.tensor,
    blocks: tl.tensor,
    pool: tl.tensor,
    offset: tl.tensor,
    input_stride: tl.tensor,
    step_stride: tl.tensor,
    strength_stride: tl.tensor,
    NUM_PAGES: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    NUM_KEY_HEADS: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    LEVELS: tl.constexpr,  # A round takes a chunk of 2 ** LEVELS tokens.
) -> None:
    """Each program holds some columns of one head's state in registers, and takes it through a span."""
    span, head = tl.load(members + tl.program_id(2)), tl.program_id(1)
    first_row, length, has_state, stores_state = _fields(spans, span)
    lanes, columns = tl.arange(0, KEY_WIDTH), tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    is_lane, is_column = lanes[None, :] < KEY_SIZE, columns < VALUE_SIZE
    block, cells = blocks + span * NUM_PAGES, offset + (head * KEY_SIZE + lanes[:, None]) * VALUE_SIZE + columns
    is_cell = (lanes[:, None] < KEY_SIZE) & is_column
    state = tl.load(_locate(pool, block, cells, is_cell, PAGE_SIZE), is_cell & has_state, 0.0)

    key_places = head // (NUM_HEADS // NUM_KEY_HEADS) * KEY_SIZE + lanes[None, :]
    value_places = head * VALUE_SIZE + columns
    for begin in range(0, length, 1 << LEVELS):
        tokens = begin + tl.arange(0, 1 << LEVELS)[:, None]
        rows, is_token = first_row + tokens, tokens < length
        own = inputs + rows * input_stride
        query = tl.load(own + key_places, is_token & is_lane, 0.0).to(tl.float32)
        key = tl.load(own + NUM_KEY_HEADS * KEY_SIZE + key_places, is_token & is_lane, 0.0).to(tl.float32)
        value = tl.load(own + 2 * NUM_KEY_HEADS * KEY_SIZE + value_places, is_token & is_column, 0.0).to(tl.float32)
        step = tl.load(steps + rows * step_stride + head, is_token, 0.0).to(tl.float32)
        step = tl.where(is_token, _softplus(step + tl.load(step_biases + head)), 0.0)
        log_decay, strength = -tl.load(decay_rates + head) * step, step
        if strengths is not None:
            query, key = _unit(query) * KEY_SIZE**-0.5, _unit(key)
            strength = sigmoid(tl.load(strengths + rows * strength_stride + head, is_token, 0.0).to(tl.float32))

        if LEVELS == 0:
            state, result = _take_token(state, query, key, value, log_decay, strength, strengths is not None)
        else:
            query, key = query.to(inputs.dtype.element_ty), key.to(inputs.dtype.element_ty)
            state, result = _take_chunk(state, query, key, value, log_decay, strength, strengths is not None, LEVELS)
        if skips is not None:
            result += tl.load(skips + head) * value
        tl.store(output + rows * NUM_HEADS * VALUE_SIZE + value_places, result, is_token & is_column)
    tl.store(_locate(pool, block, cells, is_cell, PAGE_SIZE), state, is_cell & stores_state)


@triton.jit
def _take_token(
    state: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    log_decay: tl.tensor,
    strength: tl.tensor,
    IS_DELTA: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The new state and the token's result. All but the state have one row."""
    state *= tl.exp(log_decay)
    if IS_DELTA:
        value -= tl.sum(state * tl.trans(key), 0, keep_dims=True)
    state += tl.trans(key) * (strength * value)
    return state, tl.sum(state * tl.trans(query), 0, keep_dims=True)


@triton.jit
def _take_chunk(
    state: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    log_decay: tl.tensor,
    strength: tl.tensor,
    IS_DELTA: tl.constexpr,
    LEVELS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """`_take_token` for a row of each of many tokens, as matrix products.

    A token reads the old state and what the chunk's tokens up to itself wrote, each decayed by the tokens in between.
    The key and the query have the model's dtype. Whatever they multiply is rounded to it, but the state itself is not.
    """
    readers, writers = tl.arange(0, 1 << LEVELS)[:, None], tl.arange(0, 1 << LEVELS)[None, :]
    elapsed = tl.cumsum(tl.reshape(log_decay, [1 << LEVELS]), 0)
    since_start, whole = tl.exp(elapsed)[:, None], tl.sum(log_decay)
    between = tl.exp(tl.where(writers <= readers, elapsed[:, None] - elapsed[None, :], float("-inf")))
    rounded = state.to(key.dtype)
    if IS_DELTA:
        # What a token writes depends on what its key reads from earlier tokens. That is a triangular system.
        overlaps = strength * between * _product(key, tl.trans(key))
        written = _product(_invert(overlaps, LEVELS), strength * (value - since_start * _product(key, rounded)))
    else:
        written = strength * value
    result = since_start * _product(query, rounded) + _product(between * _product(query, tl.trans(key)), written)
    remaining = (written * tl.exp(whole - elapsed)[:, None]).to(key.dtype)
    return state * tl.exp(whole) + _product(tl.trans(key), remaining), result


@triton.jit
def _product(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    return tl.dot(left, right, input_precision="ieee")


@triton.jit
def _invert(lower: tl.tensor, LEVELS: tl.constexpr) -> tl.tensor:
    """The inverse of the matrix that has ones on its diagonal and the entries of `lower` below it.

    Each level joins the inverses of two neighbouring squares on the diagonal into that of a square twice as wide.
    """
    rows, columns = tl.arange(0, 1 << LEVELS)[:, None], tl.arange(0, 1 << LEVELS)[None, :]
    lower = tl.where(columns < rows, lower, 0.0)
    inverse = tl.where(rows == columns, 1.0, tl.where(rows ^ columns == 1, -lower, 0.0))
    for level in tl.static_range(1, LEVELS):
        corners = tl.where((rows ^ columns) >> level == 1, lower, 0.0)
        inverse -= _product(_product(inverse, corners), inverse)
    return inverse


@triton.jit
def _fields(spans: tl.tensor, span: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    own = spans + 4 * span
    return tl.load(own).to(tl.int64), tl.load(own + 1), tl.load(own + 2) != 0, tl.load(own + 3) != 0


@triton.jit
def _locate(pool: tl.tensor, block: tl.tensor, cells: tl.tensor, mask: tl.tensor, PAGE_SIZE: tl.constexpr) -> tl.tensor:
    """The addresses of some floats of a block. A state may continue from one of the block's pages into the next."""
    return pool + tl.load(block + cells // PAGE_SIZE, mask, 0).to(tl.int64) * PAGE_SIZE + cells % PAGE_SIZE


@triton.jit
def _history(
    rows: tl.tensor,
    mask: tl.tensor,
    inputs: tl.tensor,
    stride: tl.tensor,
    has_state: tl.tensor,
    pool: tl.tensor,
    block: tl.tensor,
    state: tl.tensor,
    PAGE_SIZE: tl.constexpr,
    NUM_TAPS: tl.constexpr,
    SIZE: tl.constexpr,
) -> tl.tensor:
    """Some rows of all that a convolution sees, which is the rows of its state followed by the span's inputs."""
    tokens = rows - (NUM_TAPS - 1)
    is_old = mask & (tokens < 0) & has_state
    old = tl.load(_locate(pool, block, state + rows * SIZE, is_old, PAGE_SIZE), is_old, 0.0)
    return old + tl.load(inputs + tokens.to(tl.int64) * stride, mask & (tokens >= 0), 0.0).to(tl.float32)


@triton.jit
def _unit(rows: tl.tensor) -> tl.tensor:
    return rows * tl.rsqrt(tl.sum(rows * rows, 1, keep_dims=True) + _UNIT_EPSILON)


@triton.jit
def _softplus(values: tl.tensor) -> tl.tensor:
    """`1 + small` would round most of a very small number away, so there we take the logarithm's series."""
    small = tl.exp(-tl.abs(values))
    series = small * (1 - small * (1 / 2 - small / 3))
    return tl.maximum(values, 0.0) + tl.where(small < 0.02, series, tl.log(1 + small))
