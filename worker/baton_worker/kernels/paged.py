"""The interface that every paged attention kernel implements."""

from typing import Protocol, Self

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray
from torch import Tensor

from baton_worker.cache.kinds import first_seen


class Spans(Struct, frozen=True):
    """Where a packed batch's spans lie in the batch and in the cache.

    A block can consist of several pages, called its columns. One `Spans` serves all layers that are stored in the same
    column of the same layer kind.
    """

    offsets: NDArray[np.int32]  # [num_spans + 1]: span `i` is the batch's rows `offsets[i]:offsets[i + 1]`
    starts: NDArray[np.int32]  # [num_spans]: the position of each span's first token
    # [num_spans, max_blocks]: each block's page. Entries for blocks that have left the window are stale.
    tables: NDArray[np.int32]
    window: int | None  # a token sees itself and the `window - 1` before it
    is_chunked: bool = False  # the window does not slide, but starts afresh at each multiple of `window`

    def first_seen(self, position: int) -> int:
        return first_seen(position, self.window, self.is_chunked)


class StateSpans(Struct, frozen=True):
    """Where the spans of a packed batch lie, and the blocks that hold their recurrent states."""

    offsets: NDArray[np.int32]  # This and `starts` are as in `Spans`. A span that starts at 0 has no state yet.
    starts: NDArray[np.int32]
    blocks: NDArray[np.int32]  # [num_spans, num_pages]


class PagedAttention(Protocol):
    """Causal attention over pages, for one batch. It is planned once a step, for all layers that share its `Spans`.

    A layer's `pages` are `[num_pages, 2, num_kv_heads, block_size, head_size]`, with the keys before the values. They
    are a view of the pool, contiguous in all but the first dimension. Each kernel may order the elements within the
    last two dimensions as it likes. Past the end of a sequence, a page may hold any bits, including NaN.

    Latent attention stores only keys. Its pages have 1 in place of the 2, and a token's value is the end of its key.
    """

    @classmethod
    def plan(cls, spans: Spans, pages: Tensor) -> Self:
        """Prepare for a batch. `pages` are those of any layer that will use the plan."""

    def write(self, pages: Tensor, key: Tensor, value: Tensor | None) -> None:
        """Store the batch's keys and values, each `[num_tokens, num_kv_heads, head_size]` with any strides."""

    def attend(
        self,
        pages: Tensor,
        query: Tensor,
        scale: float,
        softcap: float | None,
        sinks: Tensor | None,
        value_size: int | None = None,
    ) -> Tensor:
        """The query and the result are `[num_tokens, num_heads, head_size]`.

        `sinks` has one extra logit for each head. It takes part in the softmax, but has no value.
        `value_size` is given if the pages hold only keys, and is then the last dimension of the result.
        """

    @staticmethod
    def to_plain(page: Tensor) -> Tensor:
        """Convert one page of one layer from this kernel's order of elements to the plain order of its shape."""

    @staticmethod
    def from_plain(page: Tensor) -> Tensor: ...
