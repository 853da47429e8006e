"""Temperature, cuts and the Gumbel-max draw, for one row of logits a task."""

import math

import numpy as np

from baton_worker.kernels.cpu.ops import LANES, Pick
from baton_worker.kernels.cpu.source.language.scalars import Pointer, as_ints, function, inline, scratch
from baton_worker.kernels.cpu.source.language.vectors import (
    LOG2_E,
    exp2,
    if_less,
    largest,
    load,
    maximum,
    spread,
    store,
    total,
)

_RUN = 256  # tokens that are ruled out together
_INFINITY_BITS = 0x7F800000
_word = scratch(1)


@function
def count_pick(op: Pick, num_threads: int) -> int:
    return op.num_rows


@function
def pick(op: Pick, row: int, num_tasks: int, num_threads: int) -> None:
    size = op.vocab_size
    scores, weights = op.logits + row * size, op.weights + row * size
    likeliest = _first_largest(scores, size)
    op.token_ids[row] = likeliest
    if op.temperature[row] == 0:
        return

    top, temperature = scores[likeliest], op.temperature[row]
    for at in range(0, size, LANES):
        score = (load(scores + at) - top) / temperature
        store(scores + at, score)
        store(weights + at, exp2(score * LOG2_E))
    floor = np.float32(-np.inf)
    if op.top_k[row]:
        floor = _highest_floor(scores, weights, size, False, op.top_k[row])
    if op.top_p[row] < 1:
        floor = _highest_floor(scores, weights, size, True, op.top_p[row] * _kept(scores, weights, size, True, floor))
    floor = max(floor, np.float32(math.log(op.min_p[row])))
    op.token_ids[row] = _draw(scores, weights, size, floor, op.keys + 2 * row, likeliest)


@inline
def _first_largest(values: Pointer, size: int) -> int:
    top, best = np.float32(-np.inf), 0
    for start in range(0, size, _RUN):
        tops = spread(top)
        for at in range(start, min(start + _RUN, size), LANES):
            tops = maximum(tops, load(values + at))
        if largest(tops) > top:
            top, best = largest(tops), start
    while top > -np.inf and values[best] != top:
        best += 1
    return best


@function
def _kept(scores: Pointer, weights: Pointer, size: int, weighted: bool, floor: np.float32) -> float:
    """The number of tokens whose score is at least `floor`, or their weight."""
    result = 0.0
    for start in range(0, size, _RUN):
        sums = spread(0.0)
        for at in range(start, min(start + _RUN, size), LANES):
            sums += if_less(load(scores + at), floor, 0.0, load(weights + at) if weighted else spread(1.0))
        result += total(sums)
    return result


@function
def _highest_floor(scores: Pointer, weights: Pointer, size: int, weighted: bool, needed: float) -> np.float32:
    """The highest lower limit on scores that still keeps what is needed.

    No score is above 0, so the limit is found by bisecting on the bits of its magnitude.
    """
    low, high = 0, _INFINITY_BITS
    while low < high:
        middle = (low + high) // 2
        if _kept(scores, weights, size, weighted, -_from_bits(middle)) >= needed:
            high = middle
        else:
            low = middle + 1
    return -_from_bits(low)


@inline
def _from_bits(bits: int) -> np.float32:
    word = _word()
    as_ints(word)[0] = bits
    return np.float32(word[0])


@inline
def _draw(scores: Pointer, weights: Pointer, size: int, floor: np.float32, key: Pointer, likeliest: int) -> int:
    """Find the token with the highest score plus noise.

    A token's noise is below `-log(uniform)`. That bound shows cheaply that most tokens cannot beat the best one so far,
    so logarithms are computed only for the few that can.
    """
    winner, best = likeliest, _noise(_uniform(likeliest, key))
    for start in range(0, size, _RUN):
        stop = min(start + _RUN, size)
        bar = np.float32(0.999) * math.exp(best)
        has_rival = False
        for token in range(start, stop):
            has_rival |= (weights[token] > _uniform(token, key) * bar) & (scores[token] >= floor)
        if has_rival:
            for token in range(start, stop):
                if weights[token] > _uniform(token, key) * bar and scores[token] >= floor:
                    noisy = scores[token] + _noise(_uniform(token, key))
                    if noisy > best or (noisy == best and token < winner):
                        winner, best = token, noisy
    return winner


@inline
def _uniform(token: int, key: Pointer) -> np.float32:
    bits = _mix(np.uint32(_mix(np.uint32(token + key[0])) ^ np.uint32(key[1])))
    return min((np.float32(np.int32(bits >> 1)) + np.float32(0.5)) * np.float32(2.0**-31), np.float32(1 - 2.0**-24))


@inline
def _noise(uniform: np.float32) -> float:
    return -math.log(-math.log1p(-uniform))


@inline
def _mix(bits: np.uint32) -> np.uint32:
    bits = np.uint32((bits ^ (bits >> 16)) * 0x85EBCA6B)
    bits = np.uint32((bits ^ (bits >> 13)) * 0xC2B2AE35)
    return np.uint32(bits ^ (bits >> 16))
