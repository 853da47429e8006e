"""Paged attention that reads pages in place."""

from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor

from baton_shared.arithmetic import ceil_div
from baton_worker.kernels.cpu import ops
from baton_worker.kernels.cpu.ops import LANES, MAX_HEAD_SIZE
from baton_worker.kernels.cpu.program import DTYPES, Cell, Program, bundle_for, operand_dtype
from baton_worker.kernels.cpu.tiling import tile_batch
from baton_worker.kernels.paged import Spans

_TASKS_PER_THREAD = 3


def supports(dtype: torch.dtype, head_size: int) -> bool:
    return dtype in DTYPES and head_size % LANES == 0 and head_size <= MAX_HEAD_SIZE


def plan_batch(
    spans: Spans, pages: Tensor, wanted: list[int] | None = None, num_selected: Callable[[int], int] | None = None
) -> ops.AttentionBatch:
    _, _, num_kv_heads, block_size, head_size = pages.shape
    if not supports(pages.dtype, head_size) or block_size % LANES:
        raise ValueError(f"The CPU attention kernel cannot read {pages.dtype} pages of {block_size} by {head_size}.")
    min_tiles = ceil_div(torch.get_num_threads() * _TASKS_PER_THREAD, num_kv_heads)
    return tile_batch(spans, block_size, min_tiles, wanted, num_selected)


def with_partials(batch: ops.AttentionBatch, num_heads: int, value_size: int) -> ops.AttentionBatch:
    return batch._replace(partials=torch.empty(batch.num_entries, num_heads, value_size + LANES, dtype=torch.float32))


def write_op(batch: Cell, pages: Tensor, key: Tensor, value: Tensor | None) -> ops.Write:
    """`key` and `value` are float32 rows with the same stride. Each row holds a token's heads side by side."""
    _, _, num_kv_heads, block_size, head_size = pages.shape
    return ops.Write(batch, pages, pages.stride(0), num_kv_heads, block_size, head_size, key, value, key.stride(0))


def attend_ops(
    batch: Cell, pages: Tensor, query: Tensor, scale: float, softcap: float | None, sinks: Tensor | None, result: Tensor
) -> tuple[ops.Attend, ops.Merge]:
    """`query` is float32 `[num_tokens, num_heads * head_size]`. `result` is `[num_tokens, num_heads * value_size]`."""
    _, num_parts, num_kv_heads, block_size, head_size = pages.shape
    num_heads = query.shape[1] // head_size
    group_size, value_size = num_heads // num_kv_heads, result.shape[1] // num_heads
    layout = (pages, pages.stride(0), num_kv_heads, block_size, head_size)
    return (
        ops.Attend(
            batch, *layout, group_size, query, query.stride(0), scale, softcap or 0.0, value_size, num_parts == 1
        ),
        ops.Merge(batch, num_kv_heads, value_size, group_size, scale, sinks, result, result.stride(0)),
    )


class CpuAttention:
    """A `PagedAttention`."""

    def __init__(self, batch: ops.AttentionBatch) -> None:
        self._batch = batch
        self._cell = Cell()
        self._cell.set(batch)

    @classmethod
    def plan(cls, spans: Spans, pages: Tensor) -> Self:
        return cls(plan_batch(spans, pages))

    def write(self, pages: Tensor, key: Tensor, value: Tensor | None) -> None:
        Program(
            bundle_for(pages.dtype), [write_op(self._cell, pages, _rows(key), None if value is None else _rows(value))]
        ).run()

    def attend(
        self,
        pages: Tensor,
        query: Tensor,
        scale: float,
        softcap: float | None,
        sinks: Tensor | None,
        value_size: int | None = None,
    ) -> Tensor:
        bundle = bundle_for(pages.dtype)
        num_tokens, num_heads, head_size = query.shape
        value_size = value_size or head_size
        if self._batch.partials is None or self._batch.partials.shape[1:] != (num_heads, value_size + LANES):
            self._batch = with_partials(self._batch, num_heads, value_size)
            self._cell.set(self._batch)
        result = torch.empty(num_tokens, num_heads * value_size, dtype=operand_dtype(bundle))
        sinks = None if sinks is None else sinks.float().contiguous()
        Program(bundle, attend_ops(self._cell, pages, _rows(query), scale, softcap, sinks, result)).run()
        return result.to(query.dtype).view(num_tokens, num_heads, value_size)

    @staticmethod
    def to_plain(page: Tensor) -> Tensor:
        block_size, head_size = page.shape[2:]
        keys = _from_strips(page[0], head_size, block_size).transpose(1, 2)
        return torch.stack([keys, *(_from_strips(values, block_size, head_size) for values in page[1:])])

    @staticmethod
    def from_plain(page: Tensor) -> Tensor:
        return torch.stack([_to_strips(page[0].transpose(1, 2)), *map(_to_strips, page[1:])]).view(page.shape)


def _rows(heads: Tensor) -> Tensor:
    return heads.float().contiguous().view(len(heads), -1)


def _to_strips(matrices: Tensor) -> Tensor:
    """From `[count, depth, columns]`."""
    count, _, columns = matrices.shape
    per_word = 4 // matrices.element_size()
    return matrices.reshape(count, -1, per_word, columns // LANES, LANES).permute(0, 3, 1, 4, 2).flatten(1)


def _from_strips(strips: Tensor, depth: int, columns: int) -> Tensor:
    per_word = 4 // strips.element_size()
    shaped = strips.reshape(-1, columns // LANES, depth // per_word, LANES, per_word)
    return shaped.permute(0, 2, 4, 1, 3).reshape(-1, depth, columns)
