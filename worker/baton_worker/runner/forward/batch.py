"""A step's spans packed into one row of tokens, and the interface of a forward path."""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Protocol, Self

import numpy as np
import torch
from msgspec import Struct, field
from numpy.typing import NDArray
from torch import Tensor

from baton_worker.cache.kinds import Attention
from baton_worker.engine.step import Span
from baton_worker.kernels.paged import PagedAttention, Spans
from baton_worker.runner.kv.layout import KVPlace
from baton_worker.runner.kv.store import BlockStore


class StateGroup(Struct, frozen=True):
    """Spans of equal length, which a recurrent layer can take as an ordinary batch.

    All sequences that are generating have spans of one token, so they form one group.
    """

    rows: Tensor  # [num_spans, length]
    blocks: Tensor  # [num_spans, num_pages]: where their states are
    fresh: Tensor  # the indices of the spans that begin a sequence, and so have no state yet


class ForwardBatch(Struct, frozen=True):
    store: BlockStore
    token_ids: Tensor  # [num_tokens]
    positions: Tensor  # [num_tokens]: used only for position embeddings, not to find a token's place in the cache
    wanted: Tensor  # the rows whose logits are needed
    spans: dict[tuple[int, int], Spans]  # by a `KVPlace`'s kind and column
    state_groups: list[StateGroup]
    # The attention plan for each entry of `spans`. It is made when a layer first needs it.
    plans: dict[tuple[int, int], PagedAttention] = field(default_factory=dict)

    @classmethod
    def pack(cls, spans: Sequence[Span], wanted: Sequence[int], store: BlockStore) -> Self:
        def on_device(values: NDArray[np.integer]) -> Tensor:
            return torch.from_numpy(values).to(store.pool.device, torch.int64)

        lengths = np.array([len(span.token_ids) for span in spans], np.int32)
        starts = np.array([span.start for span in spans], np.int32)
        offsets = np.concatenate([[0], lengths.cumsum()], dtype=np.int32)
        token_ids = np.fromiter(chain.from_iterable(span.token_ids for span in spans), np.int64, offsets[-1])
        positions = np.arange(offsets[-1]) + np.repeat(starts - offsets[:-1], lengths)

        columns, groups = {}, []
        for index, kind in enumerate(store.layout.kinds):
            tables = [span.tables[index] for span in spans]
            if isinstance(kind, Attention):
                padded = np.zeros((kind.num_pages, len(spans), max(map(len, tables))), np.int32)
                for row, table in enumerate(tables):
                    padded[:, row, : len(table)] = table.T
                for column, column_tables in enumerate(padded):
                    columns[index, column] = Spans(offsets, starts, column_tables, kind.window)
            else:
                blocks = np.stack([table[-1] for table in tables])
                for length in np.unique(lengths):
                    members = np.flatnonzero(lengths == length)
                    rows, fresh = offsets[members, None] + np.arange(length), np.flatnonzero(starts[members] == 0)
                    groups.append(StateGroup(on_device(rows), on_device(blocks[members]), on_device(fresh)))
        rows = np.array(wanted, np.int64)
        return cls(store, on_device(token_ids), on_device(positions), on_device(rows), columns, groups)

    def paged_layers(self) -> Iterator[tuple[KVPlace, Tensor, PagedAttention]]:
        """For each attention layer in order: its place in a block, its pages, and its attention plan."""
        for place, pages in zip(self.store.layout.attention, self.store.layer_pages, strict=True):
            column = place.kind, place.column
            if column not in self.plans:
                self.plans[column] = self.store.kernel.plan(self.spans[column], pages)
            yield place, pages, self.plans[column]


class Forward(Protocol):
    def __call__(self, batch: ForwardBatch) -> Tensor:
        """Write the batch's KV into its store. Returns the wanted rows' logits, `[len(wanted), vocab_size]`."""
