"""The ops that treat each row by itself."""

from typing import NamedTuple

from baton_worker.kernels.cpu.ops.fields import Cell, Floats, Ints

# What `Multiply` makes of its factor first.
AS_IS, SIGMOID, SILU = range(3)


class Normalize(NamedTuple):
    """An RMS norm of each run of `group_size` columns. The target may be the source."""

    rows: Cell
    source: Floats
    source_stride: int
    width: int
    group_size: int
    weight: Floats  # [width]
    epsilon: float
    ending: int
    target: Floats
    narrow_target: int  # 1 if the target is bfloat16
    target_stride: int


class LayerNorm(NamedTuple):
    """A layer norm of each row, in place."""

    rows: Cell
    source: Floats
    stride: int
    width: int
    weight: Floats
    bias: Floats
    epsilon: float


class Multiply(NamedTuple):
    """`target = source * function(factor)`. Without a factor, this only converts between float32 and bfloat16."""

    rows: Cell
    source: Floats
    narrow_source: int
    source_stride: int
    width: int
    target: Floats
    narrow_target: int
    target_stride: int
    factor: Floats = None
    factor_stride: int = 0
    factor_width: int = 0  # `width`, or 1 for one factor in each row
    function: int = AS_IS


class Gather(NamedTuple):
    """Row `i` of the target becomes row `indexes[i]` of the source. Widths and strides count four-byte words."""

    rows: Cell
    indexes: Ints
    source: Floats
    source_stride: int
    width: int
    target: Floats
    target_stride: int


class Rotate(NamedTuple):
    """Apply rotary embedding to the query and key heads in place, after an RMS norm if a weight is given."""

    rows: Cell
    query: Floats
    query_stride: int
    key: Floats
    key_stride: int
    num_heads: int
    num_kv_heads: int
    head_size: int
    query_weight: Floats
    key_weight: Floats
    epsilon: float
    angles: Floats  # each row has `rotary_size / 2` cosines, and then as many sines
    angle_stride: int
    rotary_size: int
