"""Runs the scheduler's steps on a model."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
from msgspec import structs

from baton_worker.engine.step import Result, SharedPool, Span, Step
from baton_worker.runner.device.hardware import Kernels
from baton_worker.runner.device.streams import finish
from baton_worker.runner.forward.batch import Forward, ForwardBatch
from baton_worker.runner.kv.store import BlockStore
from baton_worker.runner.sampler import Sampler, score

# The most prompt tokens that one forward pass computes logprobs for. With this limit, scoring a prompt holds no more
# logits in memory than a full batch of generating sequences.
SCORED_ROWS = 128


class ModelRunner:
    """The `Runner` for real weights."""

    def __init__(
        self,
        forward: Forward,
        store: BlockStore,
        kernels: Kernels,
        *,
        weights: str,
        vocab_size: int,
        max_model_len: int,
        shared: SharedPool | None = None,
    ) -> None:
        self.kinds = store.layout.kinds
        self.num_pages = len(store.pool)
        self.dtype = str(store.layout.dtype).removeprefix("torch.")
        self.weights = weights
        self.vocab_size = vocab_size
        self.max_model_len = max_model_len
        self.shared = shared
        self.store = store
        self.sampler = Sampler(vocab_size, store.pool.device)
        self.block_bytes = store.block_bytes
        self.read_block = store.read_block
        self.write_block = store.write_block
        self.claim_cores: Callable[[], AbstractContextManager[None]] = nullcontext  # is entered for each step
        self._forward = forward
        self._kernels = kernels

    @torch.inference_mode()
    def run(self, step: Step) -> list[Result]:
        results = [Result() for _ in step.spans]
        self.sampler.start_step(step.draws)
        try:
            with self.claim_cores(), self._kernels.around_step():
                self.store.copy_pages(step.copies)
                for pieces in _passes(step.spans):
                    self._run_pass([span for _, span in pieces], [results[index] for index, _ in pieces])
        # Other streams and processes may read or reuse the step's pages as soon as this returns.
        finally:
            finish(self.store.pool.device)
        return results

    def _run_pass(self, spans: Sequence[Span], results: Sequence[Result]) -> None:
        drawn_rows: list[int] = []
        scored_rows: list[int] = []
        end = 0
        for span in spans:
            scored_rows += range(end, end + len(span.targets))
            end += len(span.token_ids)
            if span.draw:
                drawn_rows.append(end - 1)
        logits = self._forward(ForwardBatch.pack(spans, drawn_rows + scored_rows, self.store))

        if drawn_rows:
            draws = [span.draw for span in spans if span.draw]
            drawn = iter(self.sampler.sample(logits[: len(drawn_rows)], draws, self._kernels.pick))
            for span, result in zip(spans, results, strict=True):
                if span.draw:
                    result.token_id, result.logprobs = next(drawn)
        if scored_rows:
            targets = [target for span in spans for target in span.targets]
            counts = [span.num_logprobs for span in spans for _ in span.targets]
            scores = iter(score(logits[len(drawn_rows) :], targets, counts))
            for span, result in zip(spans, results, strict=True):
                result.scores = [*result.scores, *(next(scores) for _ in span.targets)]


def _passes(spans: Sequence[Span]) -> Iterator[list[tuple[int, Span]]]:
    """Cut a step into forward passes that each score at most `SCORED_ROWS` tokens, keeping the order of its spans.

    Each pass is a list of pieces of spans, with the index of the span that each piece is from. A piece keeps the block
    tables of its whole span, so all pieces update a recurrent state in the block where the span ends.
    """
    pieces: list[tuple[int, Span]] = []
    room = SCORED_ROWS
    for index, span in enumerate(spans):
        while len(span.targets) > room:
            if room:
                head = structs.replace(span, token_ids=span.token_ids[:room], targets=span.targets[:room], draw=None)
                pieces.append((index, head))
            yield pieces
            span = structs.replace(
                span, token_ids=span.token_ids[room:], targets=span.targets[room:], start=span.start + room
            )
            pieces, room = [], SCORED_ROWS
        pieces.append((index, span))
        room -= len(span.targets)
    if pieces:
        yield pieces
