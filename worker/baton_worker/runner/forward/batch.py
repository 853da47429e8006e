"""A step's spans packed into one row of tokens, and the interface of a forward path."""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import TYPE_CHECKING, Protocol, Self

import numpy as np
import torch
from msgspec import Struct, field
from numpy.typing import NDArray
from torch import Tensor

from baton_worker.cache.kinds import Attention
from baton_worker.engine.step import Span
from baton_worker.kernels.paged import PagedAttention, Spans, StateSpans
from baton_worker.runner.kv.layout import KVPlace
from baton_worker.runner.kv.store import BlockStore

if TYPE_CHECKING:
    from baton_worker.kernels.cuda.recurrence import TritonRecurrence


class ForwardBatch(Struct):
    store: BlockStore
    token_ids: Tensor  # [num_tokens]
    positions: Tensor  # [num_tokens]: used only for position embeddings, not to find a token's place in the cache
    cache_positions: Tensor  # The same tensor, except in the start-up check, which shifts only `positions`.
    wanted: Tensor  # the rows whose logits are needed
    spans: dict[tuple[int, int], Spans]  # by a `KVPlace`'s kind and column
    states: StateSpans | None  # None if the model has no recurrent layers
    # The attention plan for each entry of `spans`. It is made when a layer first needs it.
    plans: dict[tuple[int, int], PagedAttention] = field(default_factory=dict)
    # The GPU kernels' plan for `states`, which is made in the same way.
    recurrent_plan: "TritonRecurrence | None" = None

    @classmethod
    def pack(cls, spans: Sequence[Span], wanted: Sequence[int], store: BlockStore) -> Self:
        def on_device(values: NDArray[np.integer]) -> Tensor:
            return torch.from_numpy(values).to(store.pool.device, torch.int64)

        lengths = np.array([len(span.token_ids) for span in spans], np.int32)
        starts = np.array([span.start for span in spans], np.int32)
        offsets = np.concatenate([[0], lengths.cumsum()], dtype=np.int32)
        token_ids = np.fromiter(chain.from_iterable(span.token_ids for span in spans), np.int64, offsets[-1])
        positions = np.arange(offsets[-1]) + np.repeat(starts - offsets[:-1], lengths)

        columns, states = {}, None
        for index, kind in enumerate(store.layout.kinds):
            tables = [span.tables[index] for span in spans]
            if isinstance(kind, Attention):
                padded = np.zeros((kind.num_pages, len(spans), max(map(len, tables))), np.int32)
                for row, table in enumerate(tables):
                    padded[:, row, : len(table)] = table.T
                for column, column_tables in enumerate(padded):
                    columns[index, column] = Spans(offsets, starts, column_tables, kind.window, kind.is_chunked)
            else:
                states = StateSpans(offsets, starts, np.stack([table[-1] for table in tables]))
        rows, placed = np.array(wanted, np.int64), on_device(positions)
        return cls(store, on_device(token_ids), placed, placed, on_device(rows), columns, states)

    def paged_layer(self, index: int) -> tuple[KVPlace, Tensor, PagedAttention]:
        """The attention layer with this index: its place in a block, its pages, and its attention plan."""
        place, pages = self.store.layout.attention[index], self.store.layer_pages[index]
        column = place.kind, place.column
        if column not in self.plans:
            self.plans[column] = self.store.kernel.plan(self.spans[column], pages)
        return place, pages, self.plans[column]

    def recurrent_states(self, index: int, which: slice = slice(None)) -> Iterator[tuple[Tensor, list[Tensor]]]:
        """The spans in groups of equal length, for code that takes only ordinary batches.

        Each group comes as its rows, `[num_spans, length]`, and copies of the states of the recurrent layer with this
        index. The caller updates those copies, and they are written back when it asks for the next group.
        """
        store, spans = self.store, self.states
        assert spans
        placed = list(zip(store.layout.recurrent[index][0].states, store.layout.state_offsets(index), strict=True))[
            which
        ]
        lengths = np.diff(spans.offsets)
        for length in np.unique(lengths):
            members = np.flatnonzero(lengths == length)
            rows, blocks, fresh = (
                torch.from_numpy(values).to(store.pool.device, torch.int64)
                for values in (
                    spans.offsets[members, None] + np.arange(length),
                    spans.blocks[members],
                    np.flatnonzero(spans.starts[members] == 0),
                )
            )
            copies = [store.read_states(blocks, at, state.num_bytes).index_fill_(0, fresh, 0) for state, at in placed]
            yield (
                rows,
                [
                    copy.view(state.dtype).unflatten(1, state.shape)
                    for copy, (state, _) in zip(copies, placed, strict=True)
                ],
            )
            for copy, (_, at) in zip(copies, placed, strict=True):
                store.write_states(blocks, at, copy)


class Forward(Protocol):
    def __call__(self, batch: ForwardBatch) -> Tensor:
        """Write the batch's KV into its store. Returns the wanted rows' logits, `[len(wanted), vocab_size]`."""
