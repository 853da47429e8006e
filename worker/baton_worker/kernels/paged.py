"""What every paged attention kernel takes and gives."""

from typing import Protocol, Self

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray
from torch import Tensor


class Spans(Struct, frozen=True):
    """Where the spans of a packed batch lie, for the layers that share one column of one layer kind's tables."""

    offsets: NDArray[np.int32]  # [num_spans + 1]: span `i` is the batch's rows `offsets[i]:offsets[i + 1]`
    starts: NDArray[np.int32]  # [num_spans]: the position of each span's first token
    tables: NDArray[np.int32]  # [num_spans, max_blocks]: the page of each block; stale behind the window
    window: int | None  # a token sees itself and the `window - 1` before it


class PagedAttention(Protocol):
    """Causal attention over pages, for one batch. Made once a step and used by every layer that shares its `Spans`.

    A layer's `pages` are `[num_pages, 2, num_kv_heads, block_size, head_size]`, keys then values: a view of the pool
    that is contiguous in all but its first dimension. How a kernel orders the elements within the last two dimensions
    is its own affair. Past a sequence's end, a page may hold any bits, NaN too.
    """

    @classmethod
    def plan(cls, spans: Spans, pages: Tensor) -> Self:
        """Prepare for a batch. `pages` are those of any layer that will use the plan."""

    def write(self, pages: Tensor, key: Tensor, value: Tensor) -> None:
        """Store the batch's keys and values, each `[num_tokens, num_kv_heads, head_size]` with any strides."""

    def attend(self, pages: Tensor, query: Tensor, scale: float, softcap: float | None, sinks: Tensor | None) -> Tensor:
        """`[num_tokens, num_heads, head_size]` in and out. `sinks` are `[num_heads]` logits that take no value."""

    @staticmethod
    def to_plain(page: Tensor) -> Tensor:
        """One page of one layer, from this kernel's order to the one that its shape names."""

    @staticmethod
    def from_plain(page: Tensor) -> Tensor: ...
