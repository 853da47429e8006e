"""The ops of a decoder that has several residual streams."""

from typing import NamedTuple

from baton_worker.kernels.cpu.ops.fields import Cell, Floats


class AddToStreams(NamedTuple):
    """Add to `num_streams` residual streams, which lie side by side. `width` is that of one stream."""

    rows: Cell
    num_streams: int
    width: int
    streams: Floats
    stride: int
    source: Floats
    source_stride: int
    is_shared: int  # 1 if the source is one stream wide. It then goes to every stream, and is left as zeros.
    ending: int
    injection: Floats = None  # Each stream's part is multiplied by twice the sigmoid of its number here.
    injection_stride: int = 0


class MixStreams(NamedTuple):
    """The target is the mean over the streams of `source * sigmoid(gates)`."""

    rows: Cell
    num_streams: int
    width: int
    source: Floats
    source_stride: int
    gates: Floats
    gate_stride: int
    target: Floats
    target_stride: int


class MatchStreams(NamedTuple):
    """Each stream of the target is the value, gated by how well that stream's query matches its key."""

    rows: Cell
    num_streams: int
    width: int
    query: Floats
    query_stride: int
    key: Floats
    key_stride: int
    value: Floats
    value_stride: int
    target: Floats
    target_stride: int
