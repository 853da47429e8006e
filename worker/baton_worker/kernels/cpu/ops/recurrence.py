"""The ops of recurrent layers."""

from typing import NamedTuple

from baton_worker.kernels.cpu.ops.fields import Cell, Floats, Ints

MAX_STATE_SIZE = 128 * 256  # the numbers in one head's recurrent state


class StateBatch(NamedTuple):
    """A step's spans, and where their recurrent states lie. A state is a range of floats in a block's pages."""

    num_spans: int
    offsets: Ints  # [num_spans + 1]: each span's first row
    starts: Ints  # [num_spans]: the position of each span's first token. At 0, the state reads as zeros
    blocks: Ints  # [num_spans, num_pages]
    num_pages: int
    pool: Floats
    page_size: int  # in floats, and a multiple of 16


class Convolve(NamedTuple):
    """A causal convolution of each channel by itself. Its state is the last `num_taps - 1` rows of its input."""

    batch: Cell
    state_offset: int
    source: Floats
    source_stride: int
    width: int
    num_taps: int
    weight: Floats  # [num_taps, width], for the oldest token first
    bias: Floats
    has_silu: int
    target: Floats
    target_stride: int


class Scan(NamedTuple):
    """Run a `Recurrence` over each span. Its state is `[num_heads, key_size, value_size]`."""

    batch: Cell
    state_offset: int
    query: Floats
    key: Floats
    value: Floats
    stride: int
    step: Floats
    strength: Floats  # given for the gated delta rule, and not for Mamba-2
    gate_stride: int
    num_heads: int
    num_key_heads: int
    key_size: int
    value_size: int
    decay_rate: Floats
    step_bias: Floats
    skip: Floats
    target: Floats
    target_stride: int
