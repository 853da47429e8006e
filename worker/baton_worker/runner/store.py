"""The block store: one pool of pages on the device, and blocks into and out of it as bytes."""

import math
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from baton_worker.kernels.paged import PagedAttention
from baton_worker.runner.layout import KVPlace, Layout
from baton_worker.step import Pages


class BlockStore:
    """Outside the pool, an attention block is its layers' `[2, num_kv_heads, block_size, head_size]` end to end, and a
    recurrent block is its states. Neither depends on the device, the kernel or the page size.
    """

    def __init__(self, layout: Layout, num_pages: int, device: torch.device, kernel: type[PagedAttention]) -> None:
        self.layout = layout
        self.kernel = kernel
        # Never cleared, so a host gives it memory only as pages are first written.
        self.pool = torch.empty((num_pages, layout.page_bytes), dtype=torch.uint8, device=device)
        self.layer_pages = [self._view(place) for place in layout.attention]

    def copy_pages(self, copies: Iterable[tuple[int, int]]) -> None:
        for source, target in copies:
            self.pool[target] = self.pool[source]

    def block_bytes(self, kind: int) -> int:
        if not self.layout.kinds[kind].divisible:
            return self.layout.state_bytes
        return sum(layer[0].nbytes for _, layer in self._layers(kind))

    def read_block(self, kind: int, pages: Pages, num_tokens: int) -> bytes:
        if not self.layout.kinds[kind].divisible:
            return _to_bytes(self.read_states(self._one_row(pages), 0, self.layout.state_bytes))
        block = self.pool.new_zeros(self.block_bytes(kind))
        for page, plain in self._pair_up(kind, pages, block):
            plain[:, :, :num_tokens] = self.kernel.to_plain(page)[:, :, :num_tokens]
        return _to_bytes(block)

    def write_block(self, kind: int, pages: Pages, data: bytes | memoryview) -> None:
        block = torch.frombuffer(bytearray(data), dtype=torch.uint8).to(self.pool.device)
        if len(block) != self.block_bytes(kind):
            raise ValueError(f"A block of this kind has {self.block_bytes(kind)} bytes, not {len(block)}.")
        if not self.layout.kinds[kind].divisible:
            self.write_states(self._one_row(pages), 0, block[None])
            return
        for page, plain in self._pair_up(kind, pages, block):
            page.copy_(self.kernel.from_plain(plain))

    def read_states(self, blocks: Tensor, offset: int, num_bytes: int) -> Tensor:
        """A copy of some bytes of recurrent blocks: `[num_blocks, num_pages]` in, `[num_blocks, num_bytes]` out."""
        pieces = [piece.index_select(0, blocks[:, column]) for column, piece in self._pieces(offset, num_bytes)]
        return torch.cat(pieces, dim=1) if len(pieces) > 1 else pieces[0]

    def write_states(self, blocks: Tensor, offset: int, data: Tensor) -> None:
        for column, piece in self._pieces(offset, data.shape[1]):
            piece.index_copy_(0, blocks[:, column], data[:, : piece.shape[1]])
            data = data[:, piece.shape[1] :]

    def _pieces(self, offset: int, num_bytes: int) -> Iterator[tuple[int, Tensor]]:
        """A range of a block's bytes as columns, each with that part of every page of the pool."""
        page_bytes, end = self.layout.page_bytes, offset + num_bytes
        for column in range(offset // page_bytes, -(-end // page_bytes)):
            yield column, self.pool[:, max(0, offset - column * page_bytes) : end - column * page_bytes]

    def _view(self, place: KVPlace) -> Tensor:
        end = place.offset + math.prod(place.shape) * self.layout.dtype.itemsize
        return self.pool[:, place.offset : end].view(self.layout.dtype).unflatten(1, place.shape)

    def _layers(self, kind: int) -> Iterator[tuple[KVPlace, Tensor]]:
        for place, layer in zip(self.layout.attention, self.layer_pages, strict=True):
            if place.kind == kind and place.writes:
                yield place, layer

    def _pair_up(self, kind: int, pages: Pages, block: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Each layer's page in the pool, and its part of `block`."""
        rest = block.view(self.layout.dtype)
        for place, layer in self._layers(kind):
            size = math.prod(place.shape)
            yield layer[pages[place.column]], rest[:size].view(place.shape)
            rest = rest[size:]

    def _one_row(self, pages: Pages) -> Tensor:
        return torch.tensor([pages], device=self.pool.device)


def _to_bytes(block: Tensor) -> bytes:
    return block.cpu().numpy().tobytes()
