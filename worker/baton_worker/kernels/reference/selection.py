"""Indexed attention in plain torch, on pages in the plain order. A selection lists positions, and is padded with -1."""

from itertools import pairwise

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from baton_shared.arithmetic import ceil_div
from baton_worker.kernels.paged import Spans

_TILE_NUMBERS = 1 << 26  # Queries are taken a few at a time, so that their scores or gathered keys are about this many.


def select(
    spans: Spans,
    pages: Tensor,
    query: Tensor,
    weights: Tensor | None,
    *,
    budget: int,
    group_size: int,
    num_recent: int,
    is_per_head: bool,
) -> Tensor:
    """The positions that an `Index` selects: `[num_tokens, num_heads or 1, count]`.

    `query` is `[num_tokens, num_heads, head_size]`, and `weights` is `[num_tokens, num_heads]`.
    """
    device, block_size, lengths = pages.device, pages.shape[3], np.diff(spans.offsets)
    tables, positions = (
        torch.from_numpy(values).to(device, torch.int64)
        for values in (spans.tables, np.arange(len(query)) + np.repeat(spans.starts - spans.offsets[:-1], lengths))
    )
    num_groups = (positions[:, None, None] + 1 - num_recent).clamp(min=0) // group_size  # those before the tail
    span_groups = ((spans.starts + lengths - num_recent).clip(min=0) // group_size).tolist()
    shape = len(query), query.shape[1] if is_per_head else 1, min(budget // group_size, max(span_groups))
    chosen = torch.full(shape, -1, device=device)
    for table, (first, stop), count in zip(tables, pairwise(spans.offsets.tolist()), span_groups, strict=True):
        groups = torch.arange(count, device=device)
        members = groups[:, None] * group_size + torch.arange(group_size, device=device)[0 if is_per_head else -1 :]
        keys = pages[table[members // block_size], 0, 0, members % block_size].to(query.dtype)
        step = ceil_div(_TILE_NUMBERS, 1 + members.numel() * query.shape[1])
        for rows in (slice(row, min(row + step, stop)) for row in range(first, stop, step)):
            scores = torch.einsum("thd,gmd->thgm", query[rows], keys).amax(dim=3)
            if not is_per_head:
                scores = (scores.relu() * (1 if weights is None else weights[rows, :, None])).sum(dim=1, keepdim=True)
            scores.masked_fill_(groups >= num_groups[rows], -torch.inf)
            best = scores.argsort(dim=2, descending=True, stable=True)[..., : chosen.shape[2]]
            chosen[rows, :, : best.shape[2]] = best.where(best < num_groups[rows], -1)
    selected = (chosen[..., None] * group_size + torch.arange(group_size, device=device)).flatten(2).clamp(min=-1)
    tail = num_groups * group_size + torch.arange(num_recent + group_size - 1, device=device)
    return torch.cat([selected, tail.where(tail <= positions[:, None, None], -1).expand(*shape[:2], -1)], dim=2)


def attend_selected(spans: Spans, pages: Tensor, query: Tensor, selection: Tensor, scale: float) -> Tensor:
    """The query and the result are `[num_tokens, num_heads, head_size]`. Pages without values give their keys."""
    _, num_parts, num_kv_heads, block_size, head_size = pages.shape
    tables, owners = (
        torch.from_numpy(values).to(pages.device)
        for values in (spans.tables, np.repeat(np.arange(len(spans.starts)), np.diff(spans.offsets)))
    )
    # The padding repeats a selected token. Another slot may hold NaN, which a mask would not remove.
    positions = selection.where(selection >= 0, selection.amax(dim=2, keepdim=True))
    page_ids, slots = tables[owners[:, None, None], positions // block_size], positions % block_size
    kv_heads, result = torch.arange(num_kv_heads, device=pages.device)[:, None], query.new_empty(query.shape)
    step = ceil_div(_TILE_NUMBERS, selection.shape[2] * num_parts * num_kv_heads * head_size)
    for rows in (slice(row, row + step) for row in range(0, len(query), step)):
        stored = pages[page_ids[rows], :, kv_heads, slots[rows]].movedim(3, 0)
        grouped, visible = query[rows].unflatten(1, (num_kv_heads, -1)), selection[rows, :, None] >= 0
        result[rows] = scaled_dot_product_attention(grouped, stored[0], stored[-1], visible, scale=scale).flatten(1, 2)
    return result
