"""The Gumbel-max draw, with the noise of the reference, in one pass over the scores."""

import triton
import triton.language as tl


@triton.jit
def draw(
    scores: tl.tensor,
    floors: tl.tensor,  # each row's lowest score that may win
    keys: tl.tensor,  # each row's noise key, as its low and its high half
    best_scores: tl.tensor,
    best_ids: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Each program finds the winning token within one range of columns of one row."""
    row, stretch = tl.program_id(0).to(tl.int64), tl.program_id(1)
    ids = stretch * COLUMNS + tl.arange(0, COLUMNS)
    own = tl.load(scores + row * VOCAB_SIZE + ids, ids < VOCAB_SIZE, float("-inf"))
    low, high = tl.load(keys + 2 * row).to(tl.uint32), tl.load(keys + 2 * row + 1).to(tl.uint32)
    bits = _mix(_mix(ids.to(tl.uint32) + low) ^ high)
    uniform = tl.minimum(((bits >> 1).to(tl.float32) + 0.5) * 2.0**-31, 1 - 2.0**-24)
    # This is -log1p(-uniform). The quotient undoes the rounding of the difference.
    rest = 1 - uniform
    exponential = tl.where(rest < 1, -tl.log(rest) * uniform / tl.maximum(1 - rest, 2.0**-24), uniform)
    noisy = tl.where(own < tl.load(floors + row), float("-inf"), own - tl.log(exponential))
    best = tl.max(noisy, 0)
    tl.store(best_scores + row * tl.num_programs(1) + stretch, best)
    tl.store(best_ids + row * tl.num_programs(1) + stretch, tl.min(tl.where(noisy == best, ids, VOCAB_SIZE - 1), 0))


@triton.jit
def _mix(bits: tl.tensor) -> tl.tensor:
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return bits ^ (bits >> 16)
