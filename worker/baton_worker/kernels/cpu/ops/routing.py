"""The ops that choose each token's experts."""

from typing import NamedTuple

from baton_worker.kernels.cpu.ops.fields import Cell, Floats, Ints

MAX_EXPERTS = 1024


class Route(NamedTuple):
    """Choose each row's experts from its router logits. The middle fields are those of a `Routing`."""

    rows: Cell
    logits: Floats
    stride: int
    num_experts: int
    top_k: int
    is_sigmoid: int
    bias: Floats
    num_groups: int
    top_groups: int
    normalizes: int
    epsilon: float
    scale: float
    choices: Ints  # [num_rows, top_k]
    weights: Floats  # [num_rows, top_k]


class SortByExpert(NamedTuple):
    """Give each choice a slot, such that each expert's slots are consecutive. A band is a run of one expert's slots."""

    rows: Cell
    num_experts: int
    top_k: int
    choices: Ints
    choice_stride: int
    weights: Floats
    weight_stride: int
    slots: Cell  # gets the number of slots, as `Rows`
    slot_rows: Ints
    slot_weights: Floats
    bands: Ints  # the number of bands, and then for each its expert, its first slot and its stop slot
