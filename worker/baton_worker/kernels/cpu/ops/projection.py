"""The ops that read a linear layer's weight.

The right-hand matrix of a product is stored in *strips* of 16 columns. A strip is `[depth, 16]` in float32 and `[depth
/ 2, 16, 2]` in bfloat16, where the depth is the dimension that the product sums over. In both cases, one step along a
strip is one vector of 16 four-byte words.
"""

from typing import NamedTuple

from baton_worker.kernels.cpu.ops.fields import Cell, Floats, Ints, Operands

BAND_ROWS = 132  # the most rows that a linear layer multiplies in one pass over its weight


class LookUp(NamedTuple):
    """An embedding lookup. Each row of the target is one column of the weight, multiplied by `scale`."""

    rows: Cell
    weight: Floats  # for each `chunk` of the depth in turn, all strips
    narrow: int  # 1 if the weight is bfloat16
    depth: int
    chunk: int
    num_strips: int
    columns: Ints
    scale: float
    target: Floats
    target_stride: int


class Project(NamedTuple):
    """A linear layer, or a stack of them: one for each head, or one for each expert.

    With GATE, the strips alternate between gate and up, and the target has the type `Operands`.
    """

    rows: Cell
    weight: Floats  # this and the next four as in `LookUp`, for each matrix of the stack in turn
    narrow: int
    depth: int
    chunk: int
    num_strips: int
    source: Operands
    source_stride: int
    bias: Floats
    ending: int
    target: Floats
    target_stride: int
    # The fields of an `Activation`, for GATE.
    linear: float = 0.0
    cubic: float = 0.0
    limit: float = 0.0
    up_offset: float = 0.0
    # Head `i` reads the source's columns from `i * head_stride` on. The heads' results lie side by side.
    num_heads: int = 1
    head_stride: int = 0
    # For experts, the rows are the slots of a `SortByExpert`. ADD adds a slot's result to its token's row.
    bands: Ints = None
    slot_rows: Ints = None
    slot_weights: Floats = None
