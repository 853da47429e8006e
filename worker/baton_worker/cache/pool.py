"""One pool of pages for all layer kinds. A page is free, cached or active, and the three add up to the total."""

from collections.abc import Iterable, Sequence
from hashlib import sha256

from baton_shared.arithmetic import ceil_div
from baton_shared.block_keys import HINT_BYTES, path_tokens
from baton_shared.wire.messages import BlockCounts
from baton_worker.cache.kinds import LayerKind
from baton_worker.cache.shares import Shares
from baton_worker.cache.tree import Block, Tree


class Pool:
    def __init__(self, kinds: Sequence[LayerKind], num_pages: int, epochs: memoryview | None = None) -> None:
        """`epochs` has a counter for each page, which other workers on this host can read.

        When a block leaves the cache, the counter of its first page goes up before anything overwrites the block.
        That is how a worker that was copying the block learns that its copy may be damaged.
        """
        self.kinds = kinds
        self.has_state = not all(kind.divisible for kind in kinds)  # Whether some layers are recurrent.
        self.pages_per_row = sum(kind.num_pages for kind in kinds)  # A row is one block of each kind.
        self._epochs = epochs
        self.trees = [Tree(kind.divisible) for kind in kinds]
        self.num_pages = num_pages
        self.num_active = 0
        self.num_releases = 0  # It goes up whenever pages become available.
        self.shares = Shares(num_pages)
        self.num_used = 0  # Pages from this number on have never been allocated.
        # Pages are taken from the end of this list, so used memory is reused before the host has to supply more.
        self._free = list(reversed(range(num_pages)))
        self._hint_changes: dict[bytes, bool] = {}

    @property
    def num_available(self) -> int:
        return self.num_pages - self.num_active

    def counts(self) -> BlockCounts:
        free = len(self._free)
        return BlockCounts(self.num_pages, free, self.num_available - free, self.num_active)

    def pages_to_grow(self, start: int, end: int, span_tokens: int) -> int:
        """An upper bound on the pages that a sequence takes to grow from `start` shared tokens to `end`."""
        size = self.kinds[0].block_size
        num_blocks = ceil_div(end, size) - start // size
        return sum(kind.num_pages * min(num_blocks, kind.peak_blocks(end, span_tokens)) for kind in self.kinds)

    def allocate(self, kind: int, tenant: bytes = b"") -> Block:
        """A block to write, with one reference. The caller has checked `num_available`."""
        num_pages, share = self.kinds[kind].num_pages, self.shares[tenant]
        while len(self._free) < num_pages:
            self._evict(self.shares.next_to_evict())
        self.num_active += num_pages
        share.num_active += num_pages
        share.num_held += num_pages
        pages = tuple(self._free.pop() for _ in range(num_pages))
        self.num_used = max(self.num_used, pages[-1] + 1)
        return Block(kind, pages, tenant)

    def acquire(self, block: Block) -> Block:
        if block.refs == 0:
            share = self.shares[block.tenant]
            del share.cached[block]
            share.num_active += len(block.pages)
            self.num_active += len(block.pages)
        block.refs += 1
        return block

    def release(self, block: Block) -> None:
        self.release_all((block,))

    def release_all(self, blocks: Iterable[Block]) -> None:
        for block in blocks:
            block.refs -= 1
            if block.refs == 0:
                share = self.shares[block.tenant]
                share.num_active -= len(block.pages)
                share.last_used = self.shares.num_evicted
                self.num_active -= len(block.pages)
                self.num_releases += 1
                if block.path is None:
                    self._give_back(block)
                else:
                    share.cached[block] = None

    def commit(self, block: Block, path: bytes) -> Block:
        """Put a computed block into the cache, and return it. If an equal block is there, return that one instead."""
        tree = self.trees[block.kind]
        if twin := tree.find(path):
            self.acquire(twin)
            self.release(block)
            return twin
        block.path = path
        tree.blocks[path] = block
        self._note_hint_change(block, True)
        return block

    def reset(self, tenant: bytes | None) -> None:
        """Remove one tenant's blocks from the cache, or everyone's. Sequences keep the blocks that they are using."""
        for tree in self.trees:
            for block in [block for block in tree.blocks.values() if tenant in (None, block.tenant)]:
                self._evict(block)

    def hints(self) -> list[bytes]:
        """What the affinity table should say that this pool holds."""
        return [hint for block in self.trees[0].blocks.values() if (hint := self._hint(block))]

    def take_hint_changes(self) -> dict[bytes, bool]:
        """The hints that were added (True) or removed since the last call."""
        changes, self._hint_changes = self._hint_changes, {}
        return changes

    def _evict(self, block: Block) -> None:
        self._note_hint_change(block, False)
        del self.trees[block.kind].blocks[block.path]
        block.path = None
        if self._epochs is not None:
            self._epochs[block.pages[0]] += 1
        if block.refs == 0:
            del self.shares[block.tenant].cached[block]
            self._give_back(block)

    def _give_back(self, block: Block) -> None:
        self.shares[block.tenant].num_held -= len(block.pages)
        self._free.extend(block.pages)

    def _note_hint_change(self, block: Block, present: bool) -> None:
        # A change that undoes an unreported change cancels it. That keeps the backlog bounded while Redis is down.
        if (hint := self._hint(block)) and self._hint_changes.pop(hint, None) is None:
            self._hint_changes[hint] = present

    def _hint(self, block: Block) -> bytes | None:
        """Only full blocks of the first kind are published."""
        if block.kind == 0 and block.path and path_tokens(block.path) == self.kinds[0].block_size:
            return sha256(block.path).digest()[:HINT_BYTES]
        return None
