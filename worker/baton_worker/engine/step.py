"""The contract between the scheduler, which has no tensors, and a runner, which has no policy."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from baton_shared.sampling import Logprobs, Sampling
from baton_worker.cache.kinds import LayerKind

Pages = tuple[int, ...]  # the pages of one block


class Draw(Struct, gc=False):
    """A wish for the token that follows a span. The noise depends on seed, choice, position and token id alone."""

    sampling: Sampling
    choice: int
    position: int  # of the new token
    token_ids: Sequence[int]  # prompt and output so far. Only for penalties: without those, the last may be missing
    num_prompt_tokens: int
    allowed: NDArray[np.int32] | None = None  # the grammar's mask: bit `id % 32` of word `id // 32`


class Span(Struct, gc=False):
    """One sequence's part of a step: consecutive tokens, from position `start`.

    `tables[kind][block]` are a block's pages, up to the block of the span's last token. Rows that the kind neither
    needs nor writes are stale and must not be read, nor may a page's content past the sequence's end be trusted.
    A recurrent kind's state is in the last row: it is read there (as zeros if `start` is 0) and written back there.
    """

    token_ids: Sequence[int]
    start: int
    tables: list[NDArray[np.int32]]  # [num_blocks, num_pages] for each layer kind
    draw: Draw | None = None
    targets: Sequence[int] = ()  # tokens to score: `targets[i]` is the one that follows `token_ids[i]`
    num_logprobs: int = 0  # alternatives to report beside each target


class Step(Struct):
    copies: list[tuple[int, int]]  # (from, to) pages, copied in this order before any span runs
    spans: list[Span]

    def continue_from(self, results: list["Result"]) -> None:
        """Complete a step that was scheduled ahead, with the tokens that the step before it drew."""
        for span, result in zip(self.spans, results, strict=True):
            assert result.token_id is not None
            span.token_ids = [result.token_id]


class Result(Struct, gc=False):
    """What one span gave."""

    token_id: int | None = None  # set if the span had a draw
    logprobs: Logprobs | None = None  # set if the draw's sampling asks for them
    scores: Sequence[Logprobs] = ()  # one for each target


class PeerPool(Protocol):
    """Another worker's pool, mapped into this process."""

    epochs: memoryview

    def copy(self, pages: Sequence[tuple[int, int]]) -> None:
        """From its pages to this worker's, as `write_block` would. The copies have ended when this returns."""


class SharedPool(Protocol):
    """A runner's pool, as the other workers on its host can reach it."""

    epochs: memoryview  # an integer for each page, which they see too
    introduction: bytes  # what they need to `open` it

    def open(self, introduction: bytes) -> PeerPool | None:
        """None if that pool is on another host, or its pages are not like these."""

    def touch_ahead(self, num_used: int) -> bool:
        """Have the host supply one more page past those that were ever used. False once there are enough of them."""


class Runner(Protocol):
    """A loaded and checked model with its KV memory.

    `run` is called from one thread, a step at a time. `read_block` and `write_block` are called from another,
    also during a step, but only for blocks that the step does not write.
    """

    kinds: tuple[LayerKind, ...]  # full attention first, if the model has it
    num_pages: int
    max_model_len: int
    dtype: str
    weights: str  # a fingerprint of their values
    vocab_size: int  # of the logits
    shared: SharedPool | None

    def run(self, step: Step) -> list[Result]:
        """One result for each span, in order."""

    def block_bytes(self, kind: int) -> int:
        """The size of what `read_block` returns."""

    def read_block(self, kind: int, pages: Pages, num_tokens: int) -> bytes:
        """A block in the device-independent layout. What lies past its first `num_tokens` tokens reads as zeros."""

    def write_block(self, kind: int, pages: Pages, data: bytes | memoryview) -> None: ...
