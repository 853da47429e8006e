"""Sorts a model's layers into kinds, and gives each layer its place in a block's pages."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Self

import torch
from msgspec import Struct

from baton_shared.arithmetic import ceil_div
from baton_worker.cache.kinds import Attention, LayerKind, Recurrent

# We accept this share of a block as unused space, in return for fewer and larger pages.
_TOLERATED_WASTE = 1 / 16


class AttentionLayer(Struct, frozen=True):
    """One call of the attention function in a forward pass."""

    num_kv_heads: int
    head_size: int
    window: int | None
    # If this layer stores no KV of its own, this is the index of the earlier layer whose KV it reads.
    source: int | None = None
    has_values: bool = True  # Latent attention stores only keys.
    is_chunked: bool = False  # As in the layer kind.


class StateSpec(Struct, frozen=True):
    """Describes one tensor that a recurrent layer keeps for each sequence."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    # For a mixer of transformers' own: the field of its cache that has this state, and the state's index there.
    field: str = ""
    index: int = 0

    @property
    def num_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class RecurrentLayer(Struct, frozen=True):
    states: tuple[StateSpec, ...]
    # For a mixer of transformers' own: the name of its module, and its layer in transformers' cache.
    module: str | None = None
    cache_index: int = 0


class KVPlace(Struct, frozen=True):
    """Where an attention layer's keys and values lie in a block. They always lie within one of the block's pages."""

    kind: int
    column: int  # which of the block's pages
    offset: int  # in bytes
    shape: tuple[int, int, int, int]  # 2 or, for keys only, 1; then num_kv_heads, block_size, head_size
    writes: bool = True  # False if this layer only reads the KV that another layer writes


class KVLayout(Struct, frozen=True):
    """How a model's KV and recurrent states are laid out in the pages of the pool.

    The page size is chosen to suit the attention layers. A recurrent block holds all its states end to end, and a state
    may continue from one page into the next.
    """

    dtype: torch.dtype
    page_bytes: int
    kinds: tuple[LayerKind, ...]  # full attention, then windows from the widest, then the recurrent kind
    attention: list[KVPlace]  # in the order of a forward pass
    recurrent: list[tuple[RecurrentLayer, int]]  # each with the offset of its first state
    state_bytes: int

    @classmethod
    def plan(
        cls,
        attention: Sequence[AttentionLayer],
        recurrent: Sequence[RecurrentLayer],
        block_size: int,
        dtype: torch.dtype,
    ) -> Self:
        shapes = [(1 + layer.has_values, layer.num_kv_heads, block_size, layer.head_size) for layer in attention]
        layer_windows = [(layer.window, layer.is_chunked) for layer in attention]
        windows = sorted(set(layer_windows), key=lambda window: (-(window[0] or math.inf), window[1]))
        owners = [
            [index for index, layer in enumerate(attention) if layer_windows[index] == window and layer.source is None]
            for window in windows
        ]
        sizes = [[math.prod(shapes[index]) * dtype.itemsize for index in indices] for indices in owners]
        *offsets, state_bytes = accumulate(
            (sum(state.num_bytes for state in layer.states) for layer in recurrent), initial=0
        )
        page_bytes = _page_bytes(sizes) if sizes else state_bytes

        kinds: list[LayerKind] = []
        places: dict[int, KVPlace] = {}
        for kind, (window, is_chunked) in enumerate(windows):
            packed = _pack(sizes[kind], page_bytes)
            kinds.append(
                Attention(block_size=block_size, num_pages=packed[-1][0] + 1, window=window, is_chunked=is_chunked)
            )
            for index, (column, offset) in zip(owners[kind], packed, strict=True):
                places[index] = KVPlace(kind, column, offset, shapes[index])
        for index, layer in enumerate(attention):
            if layer.source is not None:
                place = places[layer.source]
                places[index] = KVPlace(place.kind, place.column, place.offset, place.shape, writes=False)
        if recurrent:
            kinds.append(Recurrent(block_size=block_size, num_pages=ceil_div(state_bytes, page_bytes)))
        ordered = [places[index] for index in range(len(attention))]
        return cls(dtype, page_bytes, tuple(kinds), ordered, list(zip(recurrent, offsets, strict=True)), state_bytes)

    def state_offsets(self, index: int) -> list[int]:
        """Where each state of the recurrent layer with this index begins in a block, in bytes."""
        layer, offset = self.recurrent[index]
        return list(accumulate((state.num_bytes for state in layer.states[:-1]), initial=offset))


def _page_bytes(sizes: list[list[int]]) -> int:
    """The largest page size that wastes little space in the blocks of any kind.

    `sizes` has a list for each kind, with the bytes that each of its layers needs in a block.
    """

    def waste(page_bytes: int) -> float:
        return max(1 - sum(layers) / ((_pack(layers, page_bytes)[-1][0] + 1) * page_bytes) for layers in sizes)

    largest_layer = max(map(max, sizes))
    candidates = {total for layers in sizes for total in accumulate(layers) if total >= largest_layer}
    return min(candidates, key=lambda page_bytes: (max(waste(page_bytes), _TOLERATED_WASTE), -page_bytes))


def _pack(sizes: list[int], page_bytes: int) -> list[tuple[int, int]]:
    """Each layer's column and offset. No layer straddles two pages."""
    places, column, offset = [], 0, 0
    for size in sizes:
        if offset + size > page_bytes:
            column, offset = column + 1, 0
        places.append((column, offset))
        offset += size
    return places
