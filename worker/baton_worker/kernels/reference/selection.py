"""Indexed attention in plain torch, on pages in the plain order. A selection lists positions, and is padded with -1."""

from itertools import pairwise

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from baton_worker.kernels.paged import Spans

_TILE_NUMBERS = 1 << 26  # Queries are taken a few at a time, so that their scores or gathered keys are about this many.


def select(spans: Spans, pages: Tensor, query: Tensor, weights: Tensor | None, budget: int, group_size: int) -> Tensor:
    """The positions that an `Index` selects for each token. `query` is `[num_tokens, num_heads, head_size]`."""
    device, block_size = pages.device, pages.shape[3]
    tables, ends = torch.from_numpy(spans.tables).to(device), (spans.starts + np.diff(spans.offsets)).tolist()
    # Each row has the last position of each selected group, and then that of the unfinished group.
    lasts = torch.full((len(query), min(budget, max(ends)) // group_size + 1), -1, device=device)
    positions = torch.empty(len(query), 1, dtype=torch.int64, device=device)
    for table, (first, stop), end in zip(tables, pairwise(spans.offsets.tolist()), ends, strict=True):
        positions[first:stop, 0] = torch.arange(end - (stop - first), end, device=device)
        candidates = torch.arange(1, end // group_size + 1, device=device) * group_size - 1
        keys = pages[table[candidates // block_size], 0, 0, candidates % block_size].to(query.dtype)
        step = max(1, _TILE_NUMBERS // (end * query.shape[1]))
        for rows in (slice(row, min(row + step, stop)) for row in range(first, stop, step)):
            products = (query[rows] @ keys.T).relu()
            scores = (products if weights is None else products * weights[rows, :, None]).sum(dim=1)
            scores.masked_fill_(candidates > positions[rows], -torch.inf)
            best = candidates[scores.argsort(dim=1, descending=True, stable=True)[:, : budget // group_size]]
            lasts[rows, : best.shape[1]] = best.where(best <= positions[rows], -1)
    lasts[:, -1:] = ((positions + 1) // group_size + 1) * group_size - 1
    selection = (lasts[..., None] - torch.arange(group_size, device=device)).flatten(1)
    return selection.where((selection >= 0) & (selection <= positions), -1)


def attend_selected(spans: Spans, pages: Tensor, query: Tensor, selection: Tensor, scale: float) -> Tensor:
    """The query and the result are `[num_tokens, num_heads, head_size]`. Pages without values give their keys."""
    _, num_parts, num_kv_heads, block_size, head_size = pages.shape
    tables, owners = (
        torch.from_numpy(values).to(pages.device)
        for values in (spans.tables, np.repeat(np.arange(len(spans.starts)), np.diff(spans.offsets)))
    )
    positions = selection.clamp(
        min=0
    )  # The padding must name a slot that was written, since a mask leaves NaN as it is.
    page_ids, slots = tables[owners[:, None], positions // block_size], positions % block_size
    result = query.new_empty(query.shape)
    step = max(1, _TILE_NUMBERS // (selection.shape[1] * num_parts * num_kv_heads * head_size))
    for rows in (slice(row, row + step) for row in range(0, len(query), step)):
        stored = pages[page_ids[rows], :, :, slots[rows]].permute(2, 0, 3, 1, 4)
        grouped, visible = query[rows].unflatten(1, (num_kv_heads, -1)), selection[rows, None, None] >= 0
        result[rows] = scaled_dot_product_attention(grouped, stored[0], stored[-1], visible, scale=scale).flatten(1, 2)
    return result
