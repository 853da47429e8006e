"""Chooses each token's experts, and sorts the choices so that each expert's weights are read once."""

import math

from baton_worker.kernels.cpu.ops import BAND_ROWS, MAX_EXPERTS, Route, SortByExpert
from baton_worker.kernels.cpu.source.language.scalars import (
    Pointer,
    as_ints,
    ceil_div,
    function,
    inline,
    is_given,
    scratch,
    share,
)
from baton_worker.kernels.cpu.source.projection import read_rows

# Ranks below every real one. They differ, so that a row of NaN still gets distinct experts, and none is out of range.
_NOT_A_NUMBER, _OUTSIDE_GROUPS, _TAKEN = -1e30, -1e35, -math.inf

_per_expert = scratch(MAX_EXPERTS)


@function
def route(op: Route, task: int, num_tasks: int, num_threads: int) -> None:
    scores, ranks = _per_expert(), _per_expert()
    first, stop = share(read_rows(op.rows).num_rows, task, num_tasks)
    for row in range(first, stop):
        _score(op, op.logits + row * op.stride, scores)
        for expert in range(op.num_experts):
            rank = scores[expert] + (op.bias[expert] if is_given(op.bias) else 0.0)
            ranks[expert] = rank if rank > _NOT_A_NUMBER else _NOT_A_NUMBER
        if op.top_groups < op.num_groups:
            _drop_other_groups(op, ranks)

        choices, weights, total = op.choices + row * op.top_k, op.weights + row * op.top_k, op.epsilon
        for index in range(op.top_k):
            choices[index] = _take_best(ranks, op.num_experts)
            total += scores[choices[index]]
        for index in range(op.top_k):
            weights[index] = scores[choices[index]] * (op.scale / total if op.normalizes else op.scale)


@inline
def _score(op: Route, logits: Pointer, scores: Pointer) -> None:
    if op.is_sigmoid:
        for expert in range(op.num_experts):
            scores[expert] = 1 / (1 + math.exp(-logits[expert]))
        return
    top, total = logits[0], 0.0
    for expert in range(op.num_experts):
        top = max(top, logits[expert])
    for expert in range(op.num_experts):
        scores[expert] = math.exp(logits[expert] - top)
        total += scores[expert]
    for expert in range(op.num_experts):
        scores[expert] *= 1 / total


@inline
def _drop_other_groups(op: Route, ranks: Pointer) -> None:
    """Keep the groups whose two best experts rank highest together."""
    size, group_ranks, members = op.num_experts // op.num_groups, _per_expert(), _per_expert()
    for group in range(op.num_groups):
        for index in range(size):
            members[index] = ranks[group * size + index]
        best = _take_best(members, size)
        group_ranks[group] = ranks[group * size + best] + ranks[group * size + _take_best(members, size)]
    for _ in range(op.top_groups):
        _take_best(group_ranks, op.num_groups)
    for expert in range(op.num_experts):
        if group_ranks[expert // size] != _TAKEN:
            ranks[expert] = _OUTSIDE_GROUPS


@inline
def _take_best(ranks: Pointer, count: int) -> int:
    best, top = 0, ranks[0]
    for index in range(1, count):
        if ranks[index] > top:
            best, top = index, ranks[index]
    ranks[best] = _TAKEN
    return best


@function
def count_sort(op: SortByExpert, num_threads: int) -> int:
    return 1


@function
def sort_by_expert(op: SortByExpert, task: int, num_tasks: int, num_threads: int) -> None:
    """A counting sort."""
    num_rows = read_rows(op.rows).num_rows
    op.slots[0] = num_rows * op.top_k
    counts, next_slots = as_ints(_per_expert()), as_ints(_per_expert())
    for expert in range(op.num_experts):
        counts[expert] = 0
    for row in range(num_rows):
        for rank in range(op.top_k):
            counts[op.choices[row * op.choice_stride + rank]] += 1

    num_bands, first_slot = 0, 0
    for expert in range(op.num_experts):
        next_slots[expert] = first_slot
        num_parts = ceil_div(counts[expert], BAND_ROWS)
        for part in range(num_parts):
            first, stop = share(counts[expert], part, num_parts)
            band = op.bands + (1 + 3 * num_bands)
            band[0], band[1], band[2] = expert, first_slot + first, first_slot + stop
            num_bands += 1
        first_slot += counts[expert]
    op.bands[0] = num_bands

    for row in range(num_rows):
        for rank in range(op.top_k):
            expert = op.choices[row * op.choice_stride + rank]
            slot = next_slots[expert]
            next_slots[expert] += 1
            op.slot_rows[slot], op.slot_weights[slot] = row, op.weights[row * op.weight_stride + rank]
