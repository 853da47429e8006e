"""Cuts a step's attention into tiles: a few query tokens against a range of keys.

A token may be in several tiles, whose results are merged afterwards. That lets sequences with a common prefix read it
once for all of them, and lets threads share the keys of one long sequence.
"""

from array import array
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from baton_shared.arithmetic import ceil_div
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


def tile_batch(
    spans: Spans,
    block_size: int,
    min_tiles: int,
    wanted: list[int] | None = None,
    num_selected: Callable[[int], int] | None = None,
) -> ops.AttentionBatch:
    """Cut the batch into tiles. The caller must still allocate the result's `partials`.

    Only the `wanted` tokens, which must ascend, are used as queries. By default all tokens are.
    With `num_selected`, the token at a position has that many keys of its own, and shares no tile.

    This is plain Python rather than numpy. Most batches are small, and each step evicts numpy's code from the CPU's
    caches, which makes every numpy call slow.
    """
    offsets, starts = spans.offsets.tolist(), spans.starts.tolist()
    tokens = list(range(offsets[-1])) if wanted is None else wanted
    owners: list[int] = []
    positions: list[int] = []
    queries = []
    for span, (first, stop) in enumerate(pairwise(offsets)):
        owners += [span] * (stop - first)
        positions += range(starts[span], starts[span] + stop - first)
        queries.append(tokens[bisect_left(tokens, first) : bisect_left(tokens, stop)])
    window = min(spans.window or _NO_WINDOW, _NO_WINDOW)

    if num_selected:
        tiles = [_Tile([token], 0, num_selected(positions[token])) for token in tokens]
    else:
        tiles = list(_Tiler(spans, block_size, window, positions, queries).tiles())
    largest_cost = ceil_div(sum(tile.cost for tile in tiles), min_tiles)
    tiles = [piece for tile in tiles for piece in _split(tile, largest_cost, block_size)]
    tiles.sort(key=lambda tile: -tile.cost)  # so that threads finish together

    entries: list[int] = []
    bounds: list[int] = []
    for tile in tiles:
        bounds += len(entries), len(entries) + len(tile.tokens), tile.first_key, tile.stop_key
        entries += tile.tokens
    by_token = sorted(entries)
    tables = np.ascontiguousarray(spans.tables, np.int32)
    return ops.AttentionBatch(
        num_tokens=len(owners),
        positions=array("i", positions),
        spans=array("i", owners),
        tables=tables,
        table_stride=tables.shape[1],
        window=window,
        is_chunked=spans.is_chunked,
        num_tiles=len(tiles),
        tiles=array("i", bounds),
        num_entries=len(entries),
        entries=array("i", entries),
        num_queries=len(tokens),
        query_offsets=array("i", [bisect_left(by_token, token) for token in [*tokens, len(owners)]]),
        query_entries=array("i", sorted(range(len(entries)), key=entries.__getitem__)),
        partials=None,
    )


class _Tiler(NamedTuple):
    spans: Spans
    block_size: int
    window: int
    positions: list[int]
    queries: list[list[int]]  # the wanted tokens of each span

    def tiles(self) -> Iterator[_Tile]:
        sharers = []
        for span, tokens in enumerate(self.queries):
            # Two sorts of span do not share their prefix. One with many tokens is limited by arithmetic, not by
            # reading. One that has outgrown its window has stale entries in its block table.
            if 0 < len(tokens) < _TILE_TOKENS and self.positions[tokens[-1]] < self.window:
                sharers.append(span)
            else:
                yield from self._unshared_tiles(span, 0)

        # Each group is a list of spans, and a block index before which their block tables are all equal.
        groups = [(sharers, 0)]
        while groups:
            group, block = groups.pop()
            branches = defaultdict(list)
            for span in group:
                is_history = (block + 1) * self.block_size <= self.spans.starts[span]
                branches[self.spans.tables[span, block] if is_history else -1 - span].append(span)
            for branch in branches.values():
                if len(branch) == 1:
                    yield from self._unshared_tiles(branch[0], block)
                    continue
                tables = self.spans.tables[branch, block : self.spans.starts[branch].min() // self.block_size]
                stop = block + int(np.append((tables == tables[0]).all(axis=0), False).argmin())
                for tokens in _runs([token for span in branch for token in self.queries[span]]):
                    yield _Tile(tokens, block * self.block_size, stop * self.block_size)
                groups.append((branch, stop))

    def _unshared_tiles(self, span: int, first_block: int) -> Iterator[_Tile]:
        for tokens in _runs(self.queries[span]):
            block = max(first_block, self.spans.first_seen(self.positions[tokens[0]]) // self.block_size)
            yield _Tile(tokens, block * self.block_size, self.positions[tokens[-1]] + 1)


def _runs(tokens: list[int]) -> Iterator[list[int]]:
    return (tokens[first : first + _TILE_TOKENS] for first in range(0, len(tokens), _TILE_TOKENS))


def _split(tile: _Tile, largest_cost: int, block_size: int) -> list[_Tile]:
    """Split a costly tile along its keys. Every piece begins at a block boundary."""
    num_pieces = ceil_div(tile.cost, largest_cost)
    if num_pieces == 1:
        return [tile]
    num_keys = max(_MIN_SPLIT_KEYS, ceil_div(tile.stop_key - tile.first_key, num_pieces))
    step = ceil_div(num_keys, block_size) * block_size
    return [
        _Tile(tile.tokens, first, min(first + step, tile.stop_key))
        for first in range(tile.first_key, tile.stop_key, step)
    ]
