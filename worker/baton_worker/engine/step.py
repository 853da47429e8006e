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
    """Asks for the token that follows a span. Its noise depends only on seed, choice, position and token id."""

    sampling: Sampling
    choice: int
    position: int  # The position of the new token.
    # The prompt and the output. A sequence has one such object for its whole life, by which a runner recognizes it.
    # Another thread appends to it, and in a step that was scheduled ahead it may still lack the last token.
    token_ids: Sequence[int]
    num_prompt_tokens: int
    allowed: NDArray[np.int32] | None = None  # the grammar's mask: bit `id % 32` of word `id // 32`
    last_token_id: int | None = None  # set in a step that was scheduled ahead

    def tokens_from(self, start: int) -> Sequence[int]:
        """A copy of the sequence's tokens from position `start` up to the new one."""
        known = self.token_ids[start : self.position]
        if start + len(known) == self.position:
            return known
        assert self.last_token_id is not None
        return [*known, self.last_token_id]

    def allows(self, token_id: int) -> bool:
        return self.allowed is None or bool(self.allowed[token_id // 32] >> token_id % 32 & 1)


class Span(Struct, gc=False):
    """One sequence's part of a step: consecutive tokens, from position `start`.

    `tables[kind][block]` are the pages of a block. Each table ends with the block of the span's last token.
    Rows for blocks that the kind neither needs nor writes are stale, and must not be read.
    Whatever a page holds past the sequence's end is undefined.
    A recurrent kind's state is read from the last row and written back there. If `start` is 0, it reads as zeros.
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

    @property
    def draws(self) -> list[Draw]:
        return [span.draw for span in self.spans if span.draw]

    def continue_from(self, results: list["Result"]) -> None:
        """Complete a step that was scheduled ahead, with the tokens that the step before it drew."""
        for span, result in zip(self.spans, results, strict=True):
            assert result.token_id is not None
            span.token_ids = [result.token_id]
            if span.draw:
                span.draw.last_token_id = result.token_id


class Result(Struct, gc=False):
    """What one span gave."""

    token_id: int | None = None  # set if the span had a draw
    logprobs: Logprobs | None = None  # set if the draw's sampling asks for them
    scores: Sequence[Logprobs] = ()  # one for each target


class PeerPool(Protocol):
    """Another worker's pool, mapped into this process."""

    epochs: memoryview

    def copy(self, pages: Sequence[tuple[int, int]]) -> None:
        """Copy pairs of pages, each from the peer's pool to this worker's. Returns when the copies are done."""


class SharedPool(Protocol):
    """A runner's pool, as the other workers on its host can reach it."""

    epochs: memoryview  # A counter for each page, which the other workers can read. See `Pool`.
    introduction: bytes  # What another worker needs to `open` this pool.

    def open(self, introduction: bytes) -> PeerPool | None:
        """Map another worker's pool. None if it is on another host, or if its pages have another layout."""

    def touch_ahead(self, num_used: int) -> bool:
        """Make the host supply one more page before it is first needed. Returns False once enough are ready."""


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
