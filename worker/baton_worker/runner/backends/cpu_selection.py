"""Records indexed attention as ops of the CPU kernels, and plans it for each step.

A *near* token is so close to the start that an index would select all that it sees, so it takes the ordinary kernel.
Only the other, *far* tokens score their keys and attend to a selection.
"""

import os
from typing import NamedTuple

import torch
from torch import Tensor

from baton_shared.arithmetic import ceil_div
from baton_worker.kernels.cpu import ops
from baton_worker.kernels.cpu.attention import attend_ops, plan_batch, with_partials, write_op
from baton_worker.kernels.cpu.program import Cell
from baton_worker.runner.decoder.specs import Heads, Index
from baton_worker.runner.forward.batch import ForwardBatch
from baton_worker.runner.kv.store import BlockStore

# Each task has scratch memory of its own. What no task touches costs nothing.
_MAX_TASKS = os.cpu_count() or 1


class _Plan(NamedTuple):
    """Layers that agree in all this share their attention batches."""

    column: tuple[int, int]
    is_wanted_only: bool
    is_far: bool
    result_shape: tuple[int, int] | None  # The number of heads and the value size, or None for an index's scores.


class RecordedSelection:
    """The selection of a model's indexes, which all have the same budget and groups as `index`."""

    def __init__(self, store: BlockStore, index: Index, num_heads: int, capacity: int) -> None:
        self._store = store
        self._index = index
        self._positions = torch.empty(
            capacity, num_heads if index.is_per_head else 1, index.max_selected, dtype=torch.int32
        )
        self._plans: dict[_Plan, tuple[Cell, Tensor]] = {}
        self._scratch: dict[torch.Size, Tensor] = {}

    def select(
        self, query: Tensor, key: Tensor, weights: Tensor | None, index: Index, *, is_wanted_only: bool
    ) -> list[ops.Op]:
        batch, pages = self._batch(index.index, is_wanted_only, True, None)
        select = ops.Select(
            batch=batch,
            pages=pages,
            page_stride=pages.stride(0),
            block_size=pages.shape[3],
            head_size=index.head_size,
            num_heads=query.shape[1] // index.head_size,
            query=query,
            stride=query.stride(0),
            weights=weights,
            weight_stride=0 if weights is None else weights.stride(0),
            budget=self._index.budget,
            group_size=self._index.group_size,
            num_recent=self._index.num_recent,
            is_per_head=self._index.is_per_head,
            selection=self._positions,
            max_selected=self._index.max_selected,
            max_tasks=_MAX_TASKS,
        )
        return [write_op(batch, pages, key, None), select]

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor | None, heads: Heads, result: Tensor, *, is_wanted_only: bool
    ) -> list[ops.Op]:
        shape = query.shape[1] // heads.head_size, heads.latent_size or heads.head_size
        (near, pages), (far, _) = (self._batch(heads.index, is_wanted_only, is_far, shape) for is_far in (False, True))
        num_blocks = ceil_div(self._index.max_selected, pages.shape[3])
        scratch = self._scratch.setdefault(pages.shape, pages.new_empty(_MAX_TASKS * num_blocks, *pages.shape[1:]))
        attend, merge = attend_ops(far, scratch, query, heads.scale, heads.softcap, heads.sinks, result)
        on_scratch = Cell()
        on_scratch.set(attend)
        tables = torch.arange(len(scratch), dtype=torch.int32)
        by_head = self._positions.expand(-1, heads.num_kv_heads, -1)
        selection = by_head, by_head.stride(0), by_head.stride(1)
        return [
            write_op(near, pages, key, value),
            *attend_ops(near, pages, query, heads.scale, heads.softcap, heads.sinks, result),
            ops.AttendSelected(on_scratch, pages, pages.stride(0), *selection, tables, num_blocks, _MAX_TASKS),
            merge,
        ]

    def plan(self, batch: ForwardBatch, wanted: list[int] | None) -> None:
        is_far = (batch.cache_positions >= self._index.max_selected).tolist()
        for plan, (cell, pages) in self._plans.items():
            tokens = wanted if plan.is_wanted_only and wanted is not None else range(len(is_far))
            queries, spans = [token for token in tokens if is_far[token] == plan.is_far], batch.spans[plan.column]
            tiled = plan_batch(spans, pages, queries, self._index.num_selected if plan.is_far else None)
            if plan.result_shape:
                cell.set(with_partials(tiled, *plan.result_shape))
            else:
                shape = min(len(queries), _MAX_TASKS), self._positions.shape[1], tiled.table_stride * pages.shape[3]
                cell.set(tiled._replace(partials=torch.empty(shape, dtype=torch.float32)))

    def _batch(
        self, index: int, is_wanted_only: bool, is_far: bool, result_shape: tuple[int, int] | None
    ) -> tuple[Cell, Tensor]:
        """The attention batch and the pages of the attention layer with this index."""
        place, pages = self._store.layout.attention[index], self._store.layer_pages[index]
        plan = _Plan((place.kind, place.column), is_wanted_only, is_far, result_shape)
        return self._plans.setdefault(plan, (Cell(), pages))[0], pages
