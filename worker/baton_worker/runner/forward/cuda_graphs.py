"""Replays generation steps as CUDA graphs, one for each of some batch sizes, around either forward path."""

import logging
from bisect import bisect_left
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, cast

import numpy as np
import torch
from msgspec import Struct
from torch import Tensor

from baton_worker.engine.step import Span
from baton_worker.kernels.paged import Spans
from baton_worker.runner.forward.batch import Forward, ForwardBatch
from baton_worker.runner.kv.store import BlockStore
from baton_worker.runner.loading.config import describe
from baton_worker.runner.loading.startup_check import TOLERANCES, row_errors

if TYPE_CHECKING:
    from baton_worker.kernels.cuda.attention import TritonAttention

log = logging.getLogger(__name__)

_SIZES = (1, 2, 4, 8, 16, 24, *range(32, 256, 16), *range(256, 513, 64))


class _Graph(Struct):
    batch: ForwardBatch  # whose tensors and plans the graph reads
    replay: Callable[[], None]


def with_graphs(forward: Forward, store: BlockStore, max_rows: int, max_tokens: int) -> Forward:
    """`forward`, with graphs if it can have them. This writes to the store, which must not be in use yet."""
    if store.layout.recurrent:
        log.warning("Steps of a model with recurrent layers do not run as CUDA graphs")
        return forward
    probe = _Probe(forward, store, max_tokens)
    sizes = sorted({min(size, max_rows) for size in _SIZES})
    batches = [probe.idle_batch(size) for size in sizes]
    if store.pool.is_cuda and (cause := _why_not_capturable(forward, batches)):
        log.warning("This model waits for the GPU within a step, so it does not run as CUDA graphs (%s)", cause)
        return forward
    graphed = GraphedForward(forward, batches)
    if wrong := [size for size in sizes if not probe.is_reproduced(graphed, size)]:
        log.warning("CUDA graphs for batches of %s do not reproduce this model, so it runs without graphs", wrong)
        return forward
    log.info("Generation steps of up to %d sequences replay graphs", sizes[-1])
    return graphed


class GraphedForward:
    """A batch is filled up to a graph's size with copies of its last span, which write what that span writes."""

    def __init__(self, forward: Forward, batches: list[ForwardBatch]) -> None:
        self._forward = forward
        self._sizes = [len(batch.token_ids) for batch in batches]
        self._logits = forward(batches[-1])
        record = _recorder(self._logits.device)
        # The largest goes first, so that the others find room in the memory that it leaves.
        self._graphs = [_Graph(batch, record(partial(self._compute, batch))) for batch in batches[::-1]][::-1]

    def __call__(self, batch: ForwardBatch) -> Tensor:
        num_rows = len(batch.token_ids)
        if num_rows > self._sizes[-1] or any(len(spans.starts) < num_rows for spans in batch.spans.values()):
            return self._forward(batch)
        graph = self._graphs[bisect_left(self._sizes, num_rows)]
        rows = np.arange(len(graph.batch.token_ids)).clip(max=num_rows - 1)
        for column, plan in graph.batch.plans.items():
            spans = batch.spans[column]
            filled = Spans(graph.batch.spans[column].offsets, spans.starts[rows], spans.tables[rows], spans.window)
            cast("TritonAttention", plan).refill(filled)
        on_device = torch.from_numpy(rows).to(batch.token_ids.device)
        torch.index_select(batch.token_ids, 0, on_device, out=graph.batch.token_ids)
        torch.index_select(batch.positions, 0, on_device, out=graph.batch.positions)
        graph.replay()
        return self._logits[batch.wanted]

    def _compute(self, batch: ForwardBatch) -> None:
        self._logits[: len(batch.token_ids)] = self._forward(batch)


def _recorder(device: torch.device) -> Callable[[Callable[[], None]], Callable[[], None]]:
    """What turns an action into its replay. Without a GPU, that is the action again, on the same tensors."""
    memory = torch.cuda.graph_pool_handle() if device.type == "cuda" else None

    def record(action: Callable[[], None]) -> Callable[[], None]:
        action()  # compiles the kernels and uploads the plans, which a capture may not
        if memory is None:
            return action
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=memory, capture_error_mode="thread_local"):
            action()
        return graph.replay

    return record


def _why_not_capturable(forward: Forward, batches: list[ForwardBatch]) -> str | None:
    """A capture that fails can leave CUDA unusable, so torch is first asked to refuse what would fail it. Each size
    is tried, because transformers chooses its kernels for experts by the number of tokens.
    """
    for batch in batches:
        forward(batch)  # uploads its plans
        torch.cuda.set_sync_debug_mode("error")
        try:
            forward(batch)
        except RuntimeError as error:
            return describe(error)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return None


class _Probe:
    """One block of tokens, computed as a prompt. A replay, captured on other tokens, positions and pages, must give
    the same logits for any of them.
    """

    def __init__(self, forward: Forward, store: BlockStore, max_tokens: int) -> None:
        kinds = store.layout.kinds
        widths = [kind.num_pages for kind in kinds]
        pages = len(store.pool) - 1 - np.arange(2 * sum(widths), dtype=np.int32)  # whose addresses pass 32 bits
        blocks = np.split(pages.reshape(2, -1), np.cumsum(widths)[:-1], axis=1)
        self._store = store
        self._tables = [block[:1] for block in blocks]
        self._idle_tables = [block[1:].repeat(-(-max_tokens // kinds[0].block_size), axis=0) for block in blocks]
        self._token_ids = list(range(1, 1 + min(16, max_tokens)))
        prompt = Span(self._token_ids, 0, self._tables)
        self._expected = forward(ForwardBatch.pack([prompt], range(len(self._token_ids)), store)).float()

    def idle_batch(self, size: int) -> ForwardBatch:
        """Its tables are as long as any will be."""
        return ForwardBatch.pack([Span([0], 0, self._idle_tables)] * size, range(size), self._store)

    def is_reproduced(self, forward: Forward, size: int) -> bool:
        positions = [~row % len(self._token_ids) for row in range(size)]
        spans = [Span([self._token_ids[position]], position, self._tables) for position in positions]
        errors = row_errors(forward(ForwardBatch.pack(spans, range(size), self._store)), self._expected[positions])
        return bool(errors.median() <= TOLERANCES[self._store.layout.dtype])
