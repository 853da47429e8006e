"""Cuts a step's attention into tiles: a few query tokens against a range of keys.

A token may be in several tiles, whose results are merged afterwards. That lets sequences with a common prefix read it
once for all of them, and lets threads share the keys of one long sequence.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from baton_worker.kernels.cpu import ops
from baton_worker.kernels.paged import Spans

_TILE_TOKENS = 24
_READ_COST = 4  # reading a key from memory takes about as long as its arithmetic for this many tokens
_MIN_SPLIT_KEYS = 64
_NO_WINDOW = 2**31 - 1


class _Tile(NamedTuple):
    tokens: Sequence[int]
    first_key: int
    stop_key: int

    @property
    def cost(self) -> int:
        return (len(self.tokens) + _READ_COST) * (self.stop_key - self.first_key)


def tile_batch(spans: Spans, block_size: int, min_tiles: int, wanted: NDArray[np.intp] | None = None) -> ops.Batch:
    """The batch, still without room for partials. Its queries are the `wanted` tokens, ascending; by default all."""
    lengths = spans.offsets[1:] - spans.offsets[:-1]
    owners = np.arange(len(lengths), dtype=np.int32).repeat(lengths)
    positions = np.arange(len(owners), dtype=np.int32) + (spans.starts - spans.offsets[:-1])[owners]
    window = min(spans.window or _NO_WINDOW, _NO_WINDOW)
    if wanted is None:
        tokens, bounds = list(range(len(owners))), spans.offsets.tolist()
    else:
        tokens, bounds = wanted.tolist(), wanted.searchsorted(spans.offsets).tolist()
    queries = {span: tokens[bounds[span] : bounds[span + 1]] for span in range(len(lengths))}

    tiles = list(_Cutter(spans, block_size, window, positions.tolist(), queries).tiles())
    largest_cost = -(-sum(tile.cost for tile in tiles) // min_tiles)
    tiles = [piece for tile in tiles for piece in _split(tile, largest_cost, block_size)]
    tiles.sort(key=lambda tile: -tile.cost)  # so that threads finish together

    members: list[int] = []
    rows = []
    for tile in tiles:
        rows.append((len(members), len(members) + len(tile.tokens), tile.first_key, tile.stop_key))
        members += tile.tokens
    entries = np.array(members, np.int32)
    order = entries.argsort(kind="stable")
    tables = np.ascontiguousarray(spans.tables, np.int32)
    return ops.Batch(
        num_tokens=len(owners),
        positions=positions.astype(np.int32, copy=False),
        spans=owners,
        tables=tables,
        table_stride=tables.shape[1],
        window=window,
        num_tiles=len(tiles),
        tiles=np.array(rows, np.int32),
        num_entries=len(entries),
        entries=entries,
        num_queries=len(tokens),
        query_offsets=entries[order].searchsorted([*tokens, len(owners)]).astype(np.int32),
        query_entries=order.astype(np.int32),
        partials=None,
    )


class _Cutter(NamedTuple):
    spans: Spans
    block_size: int
    window: int
    positions: list[int]
    queries: dict[int, list[int]]  # the wanted tokens of each span

    def tiles(self) -> Iterator[_Tile]:
        sharers = []
        for span, tokens in self.queries.items():
            # A span of many tokens is bound by arithmetic, and the table of one that outgrew its window is stale.
            if 0 < len(tokens) < _TILE_TOKENS and self.positions[tokens[-1]] < self.window:
                sharers.append(span)
            else:
                yield from self._own(span, 0)

        groups = [(sharers, 0)]  # spans whose tables agree before a block
        while groups:
            group, block = groups.pop()
            branches = defaultdict(list)
            for span in group:
                is_history = (block + 1) * self.block_size <= self.spans.starts[span]
                branches[self.spans.tables[span, block] if is_history else -1 - span].append(span)
            for branch in branches.values():
                if len(branch) == 1:
                    yield from self._own(branch[0], block)
                    continue
                tables = self.spans.tables[branch, block : self.spans.starts[branch].min() // self.block_size]
                stop = block + int(np.append((tables == tables[0]).all(axis=0), False).argmin())
                for tokens in _runs([token for span in branch for token in self.queries[span]]):
                    yield _Tile(tokens, block * self.block_size, stop * self.block_size)
                groups.append((branch, stop))

    def _own(self, span: int, first_block: int) -> Iterator[_Tile]:
        for tokens in _runs(self.queries[span]):
            block = max(first_block, (self.positions[tokens[0]] - self.window + 1) // self.block_size)
            yield _Tile(tokens, block * self.block_size, self.positions[tokens[-1]] + 1)


def _runs(tokens: list[int]) -> Iterator[list[int]]:
    return (tokens[first : first + _TILE_TOKENS] for first in range(0, len(tokens), _TILE_TOKENS))


def _split(tile: _Tile, largest_cost: int, block_size: int) -> list[_Tile]:
    """Pieces that begin where blocks do."""
    num_pieces = -(-tile.cost // largest_cost)
    if num_pieces == 1:
        return [tile]
    num_keys = max(_MIN_SPLIT_KEYS, (tile.stop_key - tile.first_key) / num_pieces)
    step = int(-(-num_keys // block_size)) * block_size
    return [
        _Tile(tile.tokens, first, min(first + step, tile.stop_key))
        for first in range(tile.first_key, tile.stop_key, step)
    ]
