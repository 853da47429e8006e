"""A sequence's block table: the blocks that it holds for each layer kind, and how they change with each step."""

import numpy as np
from numpy.typing import NDArray

from baton_shared.arithmetic import ceil_div
from baton_shared.block_keys import Chain
from baton_worker.cache.pool import Pool
from baton_worker.cache.tree import Block

Found = dict[tuple[int, int], Block | None]  # By kind and index. A block that the cache lacks is None.


class BlockTable:
    """Between steps, the table holds exactly the blocks that the sequence needs to continue from `num_computed` tokens.

    A block is private while the sequence writes it. To *commit* a block is to put it into the prefix cache. From then
    on other sequences may share it, so it is never written again.
    """

    def __init__(self, pool: Pool, chain: Chain, tenant: bytes) -> None:
        self.chain = chain
        self.tenant = tenant
        self.num_computed = 0
        self.may_commit = True  # A cache reset clears this, so that nothing from before the reset gets back in.
        self.snapshots: set[int] = set()  # The token counts at which to cache a recurrent state.
        self._pool = pool
        self._blocks: list[dict[int, Block]] = [{} for _ in pool.kinds]  # For each kind, by index and in order.
        self._tables = [np.zeros((0, kind.num_pages), np.int32) for kind in pool.kinds]
        self._pinned: list[Block] = []  # Blocks that are held only because a running step still reads them.

    def find(self, num_tokens: int) -> Found:
        """Look up the blocks that are needed to continue from `num_tokens` tokens."""
        return {
            (kind, index): tree.find(self.chain.path(index, num_tokens))
            for kind, tree in enumerate(self._pool.trees)
            for index in self._pool.kinds[kind].needed(num_tokens)
        }

    def pages_to_take(self, found: Found) -> int:
        """How many available pages `resume` would make active."""
        kinds = self._pool.kinds
        return sum(kinds[kind].num_pages for (kind, _), block in found.items() if not block or not block.refs)

    def resume(self, num_tokens: int, found: Found) -> list[tuple[int, int]]:
        """Take the blocks that were just found for `num_tokens` tokens. The caller has checked that there is room.

        Those that the cache lacks are allocated empty, and their kinds and indexes are returned for the caller to fill.
        """
        pool = self._pool
        for cached in filter(None, found.values()):  # These come first, so that allocating cannot evict them.
            pool.acquire(cached)
        for (kind, index), block in found.items():
            self._put(kind, index, block or pool.allocate(kind, self.tenant))
        self.num_computed = num_tokens
        return [place for place, block in found.items() if block is None]

    def block(self, kind: int, index: int) -> Block:
        return self._blocks[kind][index]

    def commit(self, kind: int, index: int) -> None:
        """Put a block into the prefix cache, with as many of its tokens as are computed."""
        block = self._blocks[kind][index]
        if self.may_commit and block.path is None:
            self._put(kind, index, self._pool.commit(block, self.chain.path(index, self.num_computed)))

    def commit_last(self) -> None:
        """Commit each kind's last block, even if it is only partly filled. The sequence will not write it again."""
        for kind, blocks in enumerate(self._blocks):
            if blocks:
                self.commit(kind, next(reversed(blocks)))

    def pages_to_reach(self, num_tokens: int, span_tokens: int) -> int:
        """An upper bound on the further pages that the sequence holds at once while it grows to `num_tokens`."""
        start, size = self.num_computed, self.chain.block_size
        num_pages = 0
        for kind, blocks in zip(self._pool.kinds, self._blocks, strict=True):
            num_blocks = ceil_div(num_tokens, size) - start // size
            if start % size and _is_private(blocks[start // size]):
                num_blocks -= 1
            num_pages += kind.num_pages * min(num_blocks, kind.peak_blocks(num_tokens, span_tokens))
        return num_pages

    def prepare(self, start: int, end: int, copies: list[tuple[int, int]]) -> list[NDArray[np.int32]] | None:
        """Get the private blocks that a step needs to compute the tokens from `start` to `end`.

        Returns each kind's table of pages. If there is no room, this changes nothing and returns None.
        A shared block that must be written is replaced by a copy, and the pages to copy are added to `copies`.
        """
        pool, size = self._pool, self.chain.block_size
        plans = []
        num_pages = 0
        for kind, blocks in zip(pool.kinds, self._blocks, strict=True):
            # The step continues an existing block if that is only partly filled, or if it holds a recurrent state.
            base = blocks.get((start - 1) // size) if start % size or not kind.divisible else None
            written = kind.written(start, end)
            num_pages += kind.num_pages * (len(written) - (base is not None and _is_private(base)))
            plans.append((base, written))
        if num_pages > pool.num_available:
            return None

        for number, (base, written) in enumerate(plans):
            if base:
                del self._blocks[number][(start - 1) // size]
                self._put(number, written[0], base if _is_private(base) else self._copy(base, copies))
            for index in written[base is not None :]:
                self._put(number, index, pool.allocate(number, self.tenant))
        return [table[: ceil_div(end, size)] for table in self._tables]

    def advance(self, end: int, is_followed: bool) -> None:
        """Record that a step has computed up to `end`. Commit the full blocks, and release those no longer needed.

        If the step `is_followed`, the next one is already running. It reads the blocks as they were before this call,
        so those that a commit might replace are pinned. It also changes a recurrent state, so that is not committed.
        """
        start, size = self.num_computed, self.chain.block_size
        self.num_computed = end
        if self._pinned:
            self._unpin()
        for number, (kind, blocks) in enumerate(zip(self._pool.kinds, self._blocks, strict=True)):
            if kind.divisible:
                for index in range(start // size, end // size):
                    if is_followed:
                        self._pinned.append(self._pool.acquire(blocks[index]))
                    self.commit(number, index)
            elif end in self.snapshots and not is_followed:
                self.commit(number, end // size - 1)
            for index in range(next(iter(blocks)), kind.first_needed(end)):
                self._pool.release(blocks.pop(index))

    def release(self) -> None:
        """Release every block. The last goes first, so that a prompt's end is evicted before its beginning."""
        self._unpin()
        for blocks in self._blocks:
            self._pool.release_all(reversed(blocks.values()))
            blocks.clear()
        self.num_computed = 0

    def _copy(self, source: Block, copies: list[tuple[int, int]]) -> Block:
        copy = self._pool.allocate(source.kind, self.tenant)
        copies.extend(zip(source.pages, copy.pages, strict=True))
        self._pinned.append(source)
        return copy

    def _unpin(self) -> None:
        while self._pinned:
            self._pool.release(self._pinned.pop())

    def _put(self, kind: int, index: int, block: Block) -> None:
        self._blocks[kind][index] = block
        table = self._tables[kind]
        if index >= len(table):
            table = self._tables[kind] = np.concatenate([table, np.zeros((index + 8, table.shape[1]), np.int32)])
        table[index] = block.pages


def _is_private(block: Block) -> bool:
    return block.path is None and block.refs == 1
