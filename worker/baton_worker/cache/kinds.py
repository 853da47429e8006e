"""One small policy per layer kind: which blocks a sequence needs, and which a span of tokens writes.

A block is what the layers of one kind keep for `block_size` tokens. Block `i` covers positions from `i * block_size`.
Memory comes in pages of one size, and a block takes `num_pages` of them, so that all kinds share one pool.
"""

from typing import ClassVar

from msgspec import Struct

from baton_shared.arithmetic import ceil_div


def first_seen(position: int, window: int | None, is_chunked: bool) -> int:
    """The position of the oldest token that the token at `position` attends to."""
    if window is None:
        return 0
    return position - position % window if is_chunked else max(0, position - window + 1)


class Attention(Struct, frozen=True, tag=True, kw_only=True):
    """Layers that keep keys and values for each token. A token sees itself and the `window - 1` before it.

    If the layers are chunked, the window does not slide. It starts afresh at each multiple of `window`.
    """

    block_size: int
    num_pages: int = 1
    window: int | None = None
    is_chunked: bool = False

    # Whether a block's first tokens can be reused without its later ones.
    divisible: ClassVar[bool] = True

    def needed(self, num_computed: int) -> range:
        """The blocks that a sequence needs to continue from `num_computed` tokens."""
        return range(self.first_needed(num_computed), ceil_div(num_computed, self.block_size))

    def first_needed(self, num_computed: int) -> int:
        return first_seen(num_computed, self.window, self.is_chunked) // self.block_size

    def written(self, start: int, end: int) -> range:
        """The blocks that a step writes when it computes the tokens from `start` to `end`."""
        return range(start // self.block_size, ceil_div(end, self.block_size))

    def peak_blocks(self, num_tokens: int, span_tokens: int) -> int:
        """The most blocks that a sequence holds at once while it grows to `num_tokens`. One is for a copy's source."""
        if self.window:  # A window that starts inside a block reaches into one more block.
            num_tokens = min(num_tokens, self.window + span_tokens + self.block_size)
        return len(self.written(0, num_tokens)) + 1


class Recurrent(Struct, frozen=True, tag=True, kw_only=True):
    """Layers that keep one state. It lives in the block of the last token that entered it."""

    block_size: int
    num_pages: int = 1

    divisible: ClassVar[bool] = False

    def needed(self, num_computed: int) -> range:
        return self.written(0, num_computed)

    def first_needed(self, num_computed: int) -> int:
        return self.needed(num_computed).start

    def written(self, start: int, end: int) -> range:
        stop = ceil_div(end, self.block_size)
        return range(max(0, stop - 1), stop)

    def peak_blocks(self, num_tokens: int, span_tokens: int) -> int:
        return 2  # One is the live state, and the other is the snapshot that it is copied from.


LayerKind = Attention | Recurrent
