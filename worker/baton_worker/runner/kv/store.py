"""The block store: the pool of pages on the device, and the conversion of its blocks to and from bytes."""

import math
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby
from typing import Self

import torch
from torch import Tensor

from baton_shared.arithmetic import ceil_div
from baton_worker.engine.step import Pages
from baton_worker.kernels.paged import PagedAttention
from baton_worker.runner.device.streams import beside_steps
from baton_worker.runner.kv.layout import KVLayout, KVPlace


class BlockStore:
    """Holds the pool, and reads and writes blocks in the format in which they travel between workers.

    In that format, an attention block is one `[2, num_kv_heads, block_size, head_size]` array for each layer, end to
    end. A recurrent block is its states, end to end. The format does not depend on the device, the kernel or the page
    size.
    """

    def __init__(self, layout: KVLayout, pool: Tensor, kernel: type[PagedAttention]) -> None:
        self.layout = layout
        self.kernel = kernel
        self.pool = pool  # bytes, [num_pages, page_bytes]
        self.layer_pages = [self._view(place, 1)[:, 0] for place in layout.attention]
        # Neighbouring layers of the same shape form a run, which is converted in one operation. That keeps the number
        # of operations for a block small.
        self._runs: list[list[tuple[int, Tensor]]] = [[] for _ in layout.kinds]
        places = sorted((place for place in layout.attention if place.writes), key=lambda place: place.kind)
        for (kind, column, _), run in groupby(places, lambda place: (place.kind, place.column, place.shape)):
            first, *others = run
            self._runs[kind].append((column, self._view(first, 1 + len(others))))

    @classmethod
    def allocate(cls, layout: KVLayout, num_pages: int, device: torch.device, kernel: type[PagedAttention]) -> Self:
        """The pool is never cleared, so a host gives it memory only as pages are first written."""
        return cls(layout, torch.empty((num_pages, layout.page_bytes), dtype=torch.uint8, device=device), kernel)

    def copy_pages(self, copies: Iterable[tuple[int, int]]) -> None:
        for source, target in copies:
            self.pool[target] = self.pool[source]

    def block_bytes(self, kind: int) -> int:
        if not self.layout.kinds[kind].divisible:
            return self.layout.state_bytes
        return sum(run[0].nbytes for _, run in self._runs[kind])

    def read_block(self, kind: int, pages: Pages, num_tokens: int) -> bytes:
        with beside_steps(self.pool.device):
            if self.layout.kinds[kind].divisible:
                block = self.pool.new_empty(self.block_bytes(kind))
                for stored, plain in self._pair_up(kind, pages, block):
                    _convert(self.kernel.to_plain, stored, plain)
                    plain[..., num_tokens:, :] = 0
            else:
                block = self.read_states(self._one_row(pages), 0, self.layout.state_bytes)
            block = block.to("cpu", non_blocking=self.pool.is_cuda)  # which makes torch use pinned memory
        return block.numpy().tobytes()

    def write_block(self, kind: int, pages: Pages, data: bytes | memoryview) -> None:
        if len(data) != self.block_bytes(kind):
            raise ValueError(f"A block of this kind has {self.block_bytes(kind)} bytes, not {len(data)}.")
        with beside_steps(self.pool.device):
            block = torch.empty(len(data), dtype=torch.uint8, pin_memory=self.pool.is_cuda)
            block.numpy().data[:] = data
            block = block.to(self.pool.device)
            if self.layout.kinds[kind].divisible:
                for stored, plain in self._pair_up(kind, pages, block):
                    _convert(self.kernel.from_plain, plain, stored)
            else:
                self.write_states(self._one_row(pages), 0, block[None])

    def read_states(self, blocks: Tensor, offset: int, num_bytes: int) -> Tensor:
        """A copy of some bytes of recurrent blocks: `[num_blocks, num_pages]` in, `[num_blocks, num_bytes]` out."""
        pieces = [piece.index_select(0, blocks[:, column]) for column, piece in self._pieces(offset, num_bytes)]
        return torch.cat(pieces, dim=1) if len(pieces) > 1 else pieces[0]

    def write_states(self, blocks: Tensor, offset: int, data: Tensor) -> None:
        for column, piece in self._pieces(offset, data.shape[1]):
            part, data = data[:, : piece.shape[1]], data[:, piece.shape[1] :]
            word = _widest_word(piece, part)  # torch copies an element at a time
            piece.view(word).index_copy_(0, blocks[:, column], part.view(word))

    def _pieces(self, offset: int, num_bytes: int) -> Iterator[tuple[int, Tensor]]:
        """Split a range of a block's bytes by page. Yields each column, with those bytes of all the pool's pages."""
        page_bytes, end = self.layout.page_bytes, offset + num_bytes
        for column in range(offset // page_bytes, ceil_div(end, page_bytes)):
            yield column, self.pool[:, max(0, offset - column * page_bytes) : end - column * page_bytes]

    def _view(self, first: KVPlace, num_layers: int) -> Tensor:
        """`[num_pages, num_layers, *first.shape]`."""
        end = first.offset + num_layers * math.prod(first.shape) * self.layout.dtype.itemsize
        return self.pool[:, first.offset : end].view(self.layout.dtype).view(len(self.pool), num_layers, *first.shape)

    def _pair_up(self, kind: int, pages: Pages, block: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """For each run of layers: its tensor in the pool, and the matching part of `block`."""
        stored = [run[pages[column]] for column, run in self._runs[kind]]
        parts = block.view(self.layout.dtype).split([layers.numel() for layers in stored])
        return ((layers, part.view_as(layers)) for layers, part in zip(stored, parts, strict=True))

    def _one_row(self, pages: Pages) -> Tensor:
        return torch.tensor([pages], device=self.pool.device)


def _widest_word(*rows: Tensor) -> torch.dtype:
    """The widest integer type as which all these matrices of bytes can be viewed."""
    size = math.gcd(8, *(number for each in rows for number in (each.data_ptr(), each.stride(0), each.shape[1])))
    return {8: torch.int64, 4: torch.int32, 2: torch.int16, 1: torch.uint8}[size]


def _convert(reorder: Callable[[Tensor], Tensor], source: Tensor, target: Tensor) -> None:
    """Copy `source` to `target`, converting between the kernel's order of elements and the plain order.

    A kernel orders each head separately, so several layers can be converted as one layer that has all their heads.
    """
    as_heads = target.transpose(0, 1)
    as_heads.copy_(reorder(source.transpose(0, 1).flatten(1, 2)).view(as_heads.shape))
