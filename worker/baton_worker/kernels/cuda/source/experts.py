"""A mixture of experts: routing, sorting by expert, and products with a stack of matrices.

A pair is a token with one of its chosen experts. Its number is `token * top_k + rank`.
"""

import triton
import triton.language as tl

from baton_worker.kernels.cuda.source.rowwise import gated, sigmoid


@triton.jit
def route(
    logits: tl.tensor,
    bias: tl.tensor,
    choices: tl.tensor,
    weights: tl.tensor,
    epsilon: tl.tensor,
    scale: tl.tensor,
    TOP_K: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    NUM_GROUPS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    IS_SIGMOID: tl.constexpr,
    NORMALIZES: tl.constexpr,
    TOP_WIDTH: tl.constexpr,
    GROUPS_WIDTH: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Each program routes one token. Of equal experts it takes the first, and even a row of NaN gets valid choices."""
    token = tl.program_id(0).to(tl.int64)
    groups, members = tl.arange(0, GROUPS_WIDTH), tl.arange(0, WIDTH)[None, :]
    experts = groups[:, None] * GROUP_SIZE + members
    is_free = (groups[:, None] < NUM_GROUPS) & (members < GROUP_SIZE)
    scores = tl.load(logits + token * NUM_GROUPS * GROUP_SIZE + experts, is_free, float("-inf")).to(tl.float32)
    if IS_SIGMOID:
        scores = sigmoid(scores)
    else:
        scores = tl.exp(scores - tl.max(scores))
        scores /= tl.sum(scores)
    merits = scores
    if bias is not None:
        merits += tl.load(bias + experts, is_free, 0.0)
    merits = tl.where(is_free & (merits == merits), merits, float("-inf"))

    if TOP_GROUPS < NUM_GROUPS:
        first = tl.max(merits, 1)
        leaders = tl.min(tl.where(merits == first[:, None], members, WIDTH), 1)
        totals = first + tl.max(tl.where(members == leaders[:, None], float("-inf"), merits), 1)
        own, other = totals[:, None], totals[None, :]
        is_beaten = (other > own) | ((other == own) & (groups[None, :] < groups[:, None]))
        merits = tl.where(tl.sum(is_beaten.to(tl.int32), 1)[:, None] < TOP_GROUPS, merits, float("-inf"))

    ranks = tl.arange(0, TOP_WIDTH)
    chosen, shares = tl.full([TOP_WIDTH], 0, tl.int32), tl.full([TOP_WIDTH], 0, tl.float32)
    for rank in range(TOP_K):
        best = tl.max(tl.where(is_free, merits, float("-inf")))
        expert = tl.min(tl.where(is_free & (merits == best), experts, NUM_GROUPS * GROUP_SIZE))
        is_taken = is_free & (experts == expert)
        chosen = tl.where(ranks == rank, expert, chosen)
        shares = tl.where(ranks == rank, tl.sum(tl.where(is_taken, scores, 0.0)), shares)
        is_free &= experts != expert
    if NORMALIZES:
        shares /= tl.sum(shares) + epsilon
    tl.store(choices + token * TOP_K + ranks, chosen, ranks < TOP_K)
    tl.store(weights + token * TOP_K + ranks, shares * scale, ranks < TOP_K)


@triton.jit(do_not_specialize=["num_pairs"])
def sort_pairs(
    choices: tl.tensor,
    order: tl.tensor,  # receives the pairs' numbers, sorted by expert
    counts: tl.tensor,  # receives each expert's number of pairs
    num_pairs: tl.tensor,
    PAIRS: tl.constexpr,
) -> None:
    """Each program counts the pairs of all experts before its own, and then lists its own pairs behind those."""
    expert, offsets = tl.program_id(0), tl.arange(0, PAIRS)
    earlier = tl.full([PAIRS], 0, tl.int32)
    for first in range(0, num_pairs, PAIRS):
        earlier += (tl.load(choices + first + offsets, first + offsets < num_pairs, expert) < expert).to(tl.int32)
    begin = tl.sum(earlier)
    end = begin
    for first in range(0, num_pairs, PAIRS):
        is_own = tl.load(choices + first + offsets, first + offsets < num_pairs, expert + 1) == expert
        tl.store(order + end + tl.cumsum(is_own.to(tl.int32), 0) - 1, first + offsets, is_own)
        end += tl.sum(is_own.to(tl.int32))
    tl.store(counts + expert, end - begin)


@triton.jit
def grouped_product(
    source: tl.tensor,
    stack: tl.tensor,
    bias: tl.tensor,
    order: tl.tensor,
    counts: tl.tensor,
    weights: tl.tensor,  # each pair's weight. Without them, the product is an MLP's first, and goes through its gate.
    output: tl.tensor,  # a row for each pair
    source_stride: tl.tensor,
    expert_stride: tl.tensor,
    output_stride: tl.tensor,
    input_stride: tl.tensor,
    linear: tl.tensor,
    cubic: tl.tensor,
    limit: tl.tensor,
    up_offset: tl.tensor,
    NUM_EXPERTS: tl.constexpr,
    NUM_OUTPUTS: tl.constexpr,
    NUM_INPUTS: tl.constexpr,
    PAIRS_PER_ROW: tl.constexpr,  # of the source
    HAS_HALVES: tl.constexpr,  # whether the stack has all gates and then all ups, instead of each gate before its up
    EXPERTS_WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Each program multiplies a tile of one expert's pairs by some of that expert's outputs.

    The host does not know how many tiles there are. It launches enough for any routing, and the surplus does nothing.
    """
    tile, experts = tl.program_id(1), tl.arange(0, EXPERTS_WIDTH)
    num_pairs = tl.load(counts + experts, experts < NUM_EXPERTS, 0)
    num_tiles = (num_pairs + ROWS - 1) // ROWS
    is_earlier = tl.cumsum(num_tiles, 0) <= tile
    expert = tl.sum(is_earlier.to(tl.int32))
    if expert < NUM_EXPERTS:
        rows = (tile - tl.sum(tl.where(is_earlier, num_tiles, 0))) * ROWS + tl.arange(0, ROWS)
        is_row = rows < tl.load(counts + expert)
        pairs = tl.load(order + tl.sum(tl.where(is_earlier, num_pairs, 0)) + rows, is_row, 0).to(tl.int64)
        columns, depths = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS), tl.arange(0, DEPTH)
        is_column, outputs = columns < NUM_OUTPUTS, columns
        if HAS_HALVES:
            own = tl.arange(0, COLUMNS)  # The tile has halves too.
            within = tl.program_id(0) * (COLUMNS // 2) + own % (COLUMNS // 2)
            is_column, outputs = within < NUM_OUTPUTS // 2, own // (COLUMNS // 2) * (NUM_OUTPUTS // 2) + within

        lefts = source + (pairs // PAIRS_PER_ROW)[:, None] * source_stride + depths[None, :]
        rights = stack + expert.to(tl.int64) * expert_stride
        rights += depths[:, None] * input_stride + outputs[None, :] * output_stride
        result = tl.full([ROWS, COLUMNS], 0, tl.float32)
        for first in range(0, NUM_INPUTS, DEPTH):
            is_input = first + depths < NUM_INPUTS
            left = tl.load(lefts + first, is_row[:, None] & is_input[None, :], 0.0)
            right = tl.load(rights + first * input_stride, is_input[:, None] & is_column[None, :], 0.0)
            result = tl.dot(left, right, result, input_precision="ieee")
        if bias is not None:
            result += tl.load(bias + expert * NUM_OUTPUTS + outputs, is_column, 0.0).to(tl.float32)[None, :]

        if weights is None:
            if HAS_HALVES:
                gates, ups = tl.split(tl.permute(tl.reshape(result, [ROWS, 2, COLUMNS // 2]), 0, 2, 1))
            else:
                gates, ups = tl.split(tl.reshape(result, [ROWS, COLUMNS // 2, 2]))
            halved = tl.program_id(0) * (COLUMNS // 2) + tl.arange(0, COLUMNS // 2)[None, :]
            targets = output + pairs[:, None] * (NUM_OUTPUTS // 2) + halved
            is_target = is_row[:, None] & (halved < NUM_OUTPUTS // 2)
            tl.store(targets, gated(gates, ups, linear, cubic, limit, up_offset), is_target)
        else:
            result *= tl.load(weights + pairs).to(tl.float32)[:, None]
            tl.store(output + pairs[:, None] * NUM_OUTPUTS + columns, result, is_row[:, None] & is_column[None, :])
