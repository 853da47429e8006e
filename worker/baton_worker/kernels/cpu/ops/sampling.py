"""The op that draws tokens."""

from typing import NamedTuple

from baton_worker.kernels.cpu.ops.fields import Floats, Ints


class Pick(NamedTuple):
    """Draw a token for each row, as the reference `pick` does."""

    num_rows: int
    logits: Floats  # overwritten
    weights: Floats  # scratch of the same shape
    vocab_size: int  # a multiple of 16
    temperature: Floats
    top_k: Ints  # 0 cuts nothing
    top_p: Floats
    min_p: Floats
    keys: Ints  # [num_rows, 2]: the low half, then the high
    token_ids: Ints
