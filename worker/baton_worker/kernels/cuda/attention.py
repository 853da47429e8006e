"""Cuts a batch into tiles, and launches paged attention on them."""

import math
from functools import cache
from typing import Self

import numpy as np
import torch
from msgspec import Struct
from numpy.typing import NDArray
from torch import Tensor
from triton import next_power_of_2

from baton_shared.arithmetic import ceil_div
from baton_worker.kernels.cuda.rowwise import dense_rows, rotate_and_write
from baton_worker.kernels.cuda.source import attention as source
from baton_worker.kernels.paged import Spans

_MAX_SPLITS = 32
_SMALLEST_SIDE = 16  # of a matrix product
# A tile's queries, and the keys and values being loaded for it, must fit in a multiprocessor's shared memory.
_QUERY_BYTES = 32 << 10
_KV_BYTES = 32 << 10


class _Tiles(Struct, frozen=True):
    fields: Tensor  # [num_tiles, 4]
    num_rows: int  # the height of the kernel's tile; each token takes one row for each query head of a group
    num_used_rows: int  # in the fullest tile


class TritonAttention:
    """A `PagedAttention`. Spans of one token get narrow tiles, and longer spans get wide ones.

    When there are too few tiles to fill the GPU, as in generation with a small batch, the keys of each tile are split
    among several programs.
    """

    def __init__(self, spans: Spans, pages: Tensor, num_programs: int) -> None:
        self.window = spans.window
        self.is_chunked = spans.is_chunked
        self._spans = spans
        self._block_size = pages.shape[3]
        self._num_programs = num_programs
        self.slots = torch.tensor(_slots(spans, self._block_size, len(spans.starts)), device=pages.device)
        self._tables = torch.tensor(spans.tables.ravel(), device=pages.device)
        # The tiles are cut at the first call of `attend`, because only then is the number of query heads known.
        self._tiles: list[_Tiles] = []

    @classmethod
    def plan(cls, spans: Spans, pages: Tensor) -> Self:
        return cls(spans, pages, _programs_to_fill(pages.device))

    def refill(self, spans: Spans, num_real: int) -> None:
        """Overwrite this plan's tensors in place for another batch, so that a CUDA graph can replay with them.

        The plan must have been used already. Both batches must have the same number of spans, each of one token, and
        the new block tables must not be longer than the old ones. The spans after the first `num_real` store no KV.
        """
        for tiles in self._tiles:
            tiles.fields.copy_(torch.from_numpy(_cut(spans, np.arange(len(spans.starts)), 1)))
        self.slots.copy_(torch.from_numpy(_slots(spans, self._block_size, num_real)))
        self._tables[: spans.tables.size].copy_(torch.from_numpy(spans.tables.ravel()))

    def write(self, pages: Tensor, key: Tensor, value: Tensor | None) -> None:
        keys = dense_rows(key)
        rotate_and_write(keys[:, :0], keys, None if value is None else dense_rows(value), self.slots, pages)

    def attend(
        self,
        pages: Tensor,
        query: Tensor,
        scale: float,
        softcap: float | None,
        sinks: Tensor | None,
        value_size: int | None = None,
    ) -> Tensor:
        query = query.contiguous()
        _, num_sides, num_kv_heads, block_size, head_size = pages.shape
        num_heads, value_size = query.shape[1], value_size or head_size
        output = query.new_empty(len(query), num_heads, value_size)
        width, front_width = (
            max(_SMALLEST_SIDE, next_power_of_2(size)) for size in (value_size, head_size - value_size)
        )
        row_bytes = width * query.itemsize
        is_half = query.itemsize == 2  # exact float32 products have no tensor cores, and take many more registers
        max_rows = max(_SMALLEST_SIDE, min(128 if is_half else 64, _QUERY_BYTES // row_bytes))
        # The query heads of one key head are cut into several groups if one tile cannot hold them all.
        group = next(size for size in range(max_rows, 0, -1) if num_heads // num_kv_heads % size == 0)
        self._tiles = self._tiles or self._cut_tiles(group, max_rows)
        for tiles in self._tiles:
            grid = len(tiles.fields), num_heads // group
            num_splits = min(_MAX_SPLITS, ceil_div(self._num_programs, math.prod(grid)))
            num_parts = math.prod(grid) * tiles.num_rows * num_splits if num_splits > 1 else 1
            parts = [query.new_empty(num_parts, size, dtype=torch.float32) for size in (width, 1)]
            shape = grid[1], group, value_size, width, tiles.num_rows
            source.attend[(*grid, num_splits)](
                *(query, pages, tiles.fields, self._tables, sinks, output, *parts, pages.stride(0), scale, *shape),
                NUM_KV_HEADS=num_kv_heads,
                HEAD_SIZE=head_size,
                HAS_VALUES=num_sides == 2,
                FRONT_WIDTH=front_width,
                BLOCK_SIZE=block_size,
                KEYS=math.gcd(block_size, 64, max(_SMALLEST_SIDE, _KV_BYTES // num_sides // row_bytes)),
                WINDOW=self.window,
                IS_CHUNKED=self.is_chunked,
                SOFTCAP=softcap,
                num_warps=4 if is_half and tiles.num_rows * width < 128 * 128 else 8,
                num_stages=3 if is_half else 2,
            )
            if num_splits > 1:
                source.merge[(*grid, tiles.num_used_rows)](
                    tiles.fields, output, *parts, num_splits, *shape, _MAX_SPLITS
                )
        return output

    @staticmethod
    def to_plain(page: Tensor) -> Tensor:
        return page

    @staticmethod
    def from_plain(page: Tensor) -> Tensor:
        return page

    def _cut_tiles(self, group: int, wide: int) -> list[_Tiles]:
        narrow = max(_SMALLEST_SIDE, next_power_of_2(group))
        is_single = np.diff(self._spans.offsets) == 1
        cut = []
        for members, num_rows in ((is_single, narrow), (~is_single, wide)):
            if members.any():
                fields = _cut(self._spans, np.flatnonzero(members), num_rows // group)
                on_device = torch.from_numpy(fields).to(self.slots.device)
                cut.append(_Tiles(on_device, num_rows, int(fields[:, 1].max()) * group))
        return cut


@cache
def _programs_to_fill(device: torch.device) -> int:
    return 2 * torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 4


def _slots(spans: Spans, block_size: int, num_real: int) -> NDArray[np.int32]:
    """`[num_tokens, 3]`: each token's page, its place in the block, and whether it is stored."""
    owners = np.repeat(np.arange(len(spans.starts)), np.diff(spans.offsets))
    blocks, places = np.divmod(np.arange(len(owners)) + (spans.starts - spans.offsets[:-1])[owners], block_size)
    return np.stack([spans.tables[owners, blocks], places, owners < num_real], axis=1, dtype=np.int32)


def _cut(spans: Spans, members: NDArray[np.intp], num_tokens: int) -> NDArray[np.int32]:
    """The tiles of some spans. Those with the most keys come first, so that no long one starts last."""
    lengths = np.diff(spans.offsets)
    counts = ceil_div(lengths[members], num_tokens)
    owners = np.repeat(members, counts)
    skipped = (np.arange(len(owners)) - np.repeat(counts.cumsum() - counts, counts)) * num_tokens
    rows, starts = spans.offsets[owners] + skipped, spans.starts[owners] + skipped
    fields = rows, np.minimum(num_tokens, lengths[owners] - skipped), starts, owners * spans.tables.shape[1]
    return np.stack(fields, axis=1, dtype=np.int32)[np.argsort(-starts, kind="stable")]
