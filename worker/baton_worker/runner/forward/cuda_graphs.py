"""Runs generation steps as CUDA graphs, on either forward path. There is one graph for each size in `_SIZES`."""

import logging
from bisect import bisect_left
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, cast

import numpy as np
import torch
from msgspec import Struct, structs
from torch import Tensor

from baton_shared.arithmetic import ceil_div
from baton_worker.engine.step import Span
from baton_worker.kernels.paged import StateSpans
from baton_worker.runner.forward.batch import Forward, ForwardBatch
from baton_worker.runner.kv.store import BlockStore
from baton_worker.runner.loading.config import describe
from baton_worker.runner.loading.startup_check import TOLERANCES, row_errors

if TYPE_CHECKING:
    from baton_worker.kernels.cuda.attention import TritonAttention

log = logging.getLogger(__name__)

_SIZES = (1, 2, 4, 8, 16, 24, *range(32, 256, 16), *range(256, 513, 64))
# A spoiled state shows only from the third token on, and must show in the median.
_RECURRENT_PROBE_TOKENS = 5


class _Graph(Struct):
    batch: ForwardBatch  # the graph reads its inputs from this batch's tensors and plans
    replay: Callable[[], None]


def with_graphs(forward: Forward, store: BlockStore, max_rows: int, max_tokens: int) -> Forward:
    """Wrap `forward` in CUDA graphs, or return it unchanged if the model cannot be captured correctly.

    This writes to the store, so call it before the store is in use.
    """
    if any(layer.module for layer, _ in store.layout.recurrent):
        log.warning("Baton has no kernels for this model's recurrent layers, so its steps do not run as CUDA graphs")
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
    """Replays the smallest graph that fits a batch.

    The batch is padded to the graph's size with copies of its last span. The copies store no KV and no recurrent
    state, and their results are dropped.
    """

    def __init__(self, forward: Forward, batches: list[ForwardBatch]) -> None:
        self._forward = forward
        self._sizes = [len(batch.token_ids) for batch in batches]
        self._logits = forward(batches[-1])
        record = _recorder(self._logits.device)
        # The largest graph is captured first, so that the smaller ones can reuse its memory.
        self._graphs = [_Graph(batch, record(partial(self._compute, batch))) for batch in batches[::-1]][::-1]

    def __call__(self, batch: ForwardBatch) -> Tensor:
        num_rows = len(batch.token_ids)
        has_prompts = any(spans and len(spans.starts) < num_rows for spans in (*batch.spans.values(), batch.states))
        if has_prompts or num_rows > self._sizes[-1]:
            return self._forward(batch)
        return self.replay(batch, num_rows)

    def replay(self, batch: ForwardBatch, min_size: int) -> Tensor:
        """Run a batch of single tokens on the smallest graph that has at least `min_size` rows."""
        graph, num_rows = self._graphs[bisect_left(self._sizes, min_size)], len(batch.token_ids)
        size = len(graph.batch.token_ids)
        offsets, rows = np.arange(size + 1, dtype=np.int32), np.arange(size).clip(max=num_rows - 1)
        for column, plan in graph.batch.plans.items():
            spans = batch.spans[column]
            filled = structs.replace(spans, offsets=offsets, starts=spans.starts[rows], tables=spans.tables[rows])
            cast("TritonAttention", plan).refill(filled, num_rows)
        if graph.batch.recurrent_plan:
            assert batch.states
            states = StateSpans(offsets, batch.states.starts[rows], batch.states.blocks[rows])
            graph.batch.recurrent_plan.refill(states, num_rows)
        on_device = torch.from_numpy(rows).to(batch.token_ids.device)
        torch.index_select(batch.token_ids, 0, on_device, out=graph.batch.token_ids)
        torch.index_select(batch.positions, 0, on_device, out=graph.batch.positions)
        graph.replay()
        return self._logits[batch.wanted]

    def _compute(self, batch: ForwardBatch) -> None:
        self._logits[: len(batch.token_ids)] = self._forward(batch)


def _recorder(device: torch.device) -> Callable[[Callable[[], None]], Callable[[], None]]:
    """Returns a function that captures an action as a graph and returns the graph's replay.

    Without a GPU nothing is captured, and the replay calls the action again on the same tensors.
    """
    memory = torch.cuda.graph_pool_handle() if device.type == "cuda" else None

    def record(action: Callable[[], None]) -> Callable[[], None]:
        # This first call compiles the kernels and uploads the plans. Neither is allowed during a capture.
        action()
        if memory is None:
            return action
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=memory, capture_error_mode="thread_local"):
            action()
        return graph.replay

    return record


def _why_not_capturable(forward: Forward, batches: list[ForwardBatch]) -> str | None:
    """The reason why this model cannot be captured, or None if it can be.

    A failed capture can leave CUDA unusable. So we first run the model in a mode in which torch raises an error
    wherever it would wait for the GPU. We try each size, because transformers chooses its own kernels for experts by
    the number of tokens.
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
    """Checks the graphs against a short prompt that was computed without them.

    The graphs are captured on other tokens, positions and pages than the prompt's. A replay must still give the
    prompt's logits for each of its tokens.
    """

    def __init__(self, forward: Forward, store: BlockStore, max_tokens: int) -> None:
        kinds = store.layout.kinds
        widths = [kind.num_pages for kind in kinds]
        # We use the pool's last pages, because their addresses are the likeliest to overflow 32 bits.
        pages = ~np.arange(2 * sum(widths), dtype=np.int32) % len(store.pool)
        blocks = np.split(pages.reshape(2, -1), np.cumsum(widths)[:-1], axis=1)
        self._store = store
        self._tables = [block[:1] for block in blocks]
        self._idle_tables = [block[1:].repeat(ceil_div(max_tokens, kinds[0].block_size), axis=0) for block in blocks]
        self._token_ids = list(range(1, 1 + min(16, max_tokens)))
        prompt = Span(self._token_ids, 0, self._tables)
        self._expected = forward(ForwardBatch.pack([prompt], range(len(self._token_ids)), store)).float()

    def idle_batch(self, size: int) -> ForwardBatch:
        """A dummy batch to capture a graph on. Its block tables are as long as those of the longest sequence."""
        return ForwardBatch.pack([Span([0], 0, self._idle_tables)] * size, range(size), self._store)

    def is_reproduced(self, graphed: GraphedForward, size: int) -> bool:
        if self._store.layout.recurrent:
            # A state serves one token at a time. So the prompt runs token by token, and padding fills the other rows.
            steps = [[position] for position in range(min(_RECURRENT_PROBE_TOKENS, len(self._token_ids)))]
        else:
            steps = [[~row % len(self._token_ids) for row in range(size)]]
        errors = []
        for positions in steps:
            spans = [Span([self._token_ids[position]], position, self._tables) for position in positions]
            logits = graphed.replay(ForwardBatch.pack(spans, range(len(spans)), self._store), size)
            errors.append(row_errors(logits, self._expected[positions]))
        return bool(torch.cat(errors).median() <= TOLERANCES[self._store.layout.dtype])
