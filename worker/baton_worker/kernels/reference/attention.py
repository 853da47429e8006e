"""Paged attention in plain torch: gather each span's keys and values, then attend to them."""

from collections.abc import Iterator
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from baton_worker.kernels.paged import Spans

_TILE_TOKENS = 256  # queries of one span that attend at once, which bounds the scores' memory
_GROUP_KEYS = 1 << 16  # keys gathered at once


class ReferenceAttention:
    """A `PagedAttention`. Queries are cut into tiles, and tiles of equal length attend together as one padded batch.

    A generation step therefore takes only a few torch operations.
    """

    def __init__(self, spans: Spans, block_size: int, device: torch.device) -> None:
        self._block_size = block_size
        lengths = np.diff(spans.offsets)
        owners = np.repeat(np.arange(len(lengths)), lengths)
        positions = np.arange(spans.offsets[-1]) + (spans.starts - spans.offsets[:-1])[owners]
        oldest = np.array([spans.first_seen(position) for position in positions.tolist()])
        self._tables, self._owners, self._positions, self._oldest = (
            torch.from_numpy(values).to(device, torch.int64) for values in (spans.tables, owners, positions, oldest)
        )
        self._groups = [(torch.from_numpy(rows).to(device), num_keys) for rows, num_keys in _group_tiles(spans)]

    @classmethod
    def plan(cls, spans: Spans, pages: Tensor) -> Self:
        return cls(spans, pages.shape[3], pages.device)

    def write(self, pages: Tensor, key: Tensor, value: Tensor | None) -> None:
        page_ids, slots = self._locate(self._owners, self._positions)
        pages[page_ids, :, :, slots] = torch.stack([key] if value is None else [key, value], dim=1)

    def attend(
        self,
        pages: Tensor,
        query: Tensor,
        scale: float,
        softcap: float | None,
        sinks: Tensor | None,
        value_size: int | None = None,
    ) -> Tensor:
        output = query.new_empty(query.shape)
        for rows, num_keys in self._groups:
            at, oldest = self._positions[rows], self._oldest[rows]  # [tiles, queries]
            keys_at = oldest[:, :1] + torch.arange(num_keys, device=at.device)  # [tiles, keys]
            visible = (keys_at[:, None] >= oldest[..., None]) & (keys_at[:, None] <= at[..., None])
            # The padding repeats the tile's last key. The slots after that key may hold NaN, which a mask would not
            # remove.
            page_ids, slots = self._locate(self._owners[rows[:, :1]], keys_at.minimum(at[:, -1:]))
            stored = pages[page_ids, :, :, slots].permute(2, 0, 3, 1, 4)
            key, value = stored[0], stored[-1]
            attended = _attend(query[rows].transpose(1, 2), key, value, visible[:, None], scale, softcap, sinks)
            output[rows] = attended.transpose(1, 2)
        return output[..., -value_size:] if value_size else output

    @staticmethod
    def to_plain(page: Tensor) -> Tensor:
        return page

    @staticmethod
    def from_plain(page: Tensor) -> Tensor:
        return page

    def _locate(self, owners: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        return self._tables[owners, positions // self._block_size], positions % self._block_size


def _group_tiles(spans: Spans) -> Iterator[tuple[np.ndarray, int]]:
    """Each group's rows, `[tiles, queries]`, and the most keys that one of its tiles sees."""
    tiles: dict[int, list[tuple[int, int]]] = {}
    for begin, end, start in zip(spans.offsets[:-1], spans.offsets[1:], spans.starts, strict=True):
        for row in range(begin, end, _TILE_TOKENS):
            length, earlier = min(_TILE_TOKENS, end - row), start + row - begin
            seen = earlier - spans.first_seen(earlier)
            tiles.setdefault(length, []).append((length + seen, row))
    for length, pending in tiles.items():
        pending.sort(reverse=True)
        while pending:
            num_keys = int(pending[0][0])
            count = max(1, _GROUP_KEYS // (num_keys * length))
            yield np.array([row for _, row in pending[:count]])[:, None] + np.arange(length), num_keys
            del pending[:count]


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    visible: Tensor,
    scale: float,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """All are `[tiles, heads, tokens, head_size]`, with fewer heads in the keys and values."""
    if softcap is None and sinks is None:
        return scaled_dot_product_attention(query, key, value, visible, scale=scale, enable_gqa=True)
    exact = torch.promote_types(query.dtype, torch.float32)
    grouped = query.to(exact).unflatten(1, (key.shape[1], -1))
    scores = torch.einsum("tgrqd,tgkd->tgrqk", grouped, key.to(exact)).flatten(1, 2) * scale
    if softcap is not None:
        scores = (scores / softcap).tanh() * softcap
    scores = scores.masked_fill(~visible, -torch.inf)
    total = scores.logsumexp(dim=-1, keepdim=True)
    if sinks is not None:
        total = total.logaddexp(sinks.to(exact)[:, None, None])
    weights = (scores - total).exp().unflatten(1, (key.shape[1], -1))
    return torch.einsum("tgrqk,tgkd->tgrqd", weights, value.to(exact)).flatten(1, 2).to(query.dtype)
