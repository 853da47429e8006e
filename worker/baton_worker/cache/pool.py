"""One pool of pages for all layer kinds. A page is free, cached or active, and the three add up to the total."""

from collections import OrderedDict
from collections.abc import Sequence
from hashlib import sha256

from baton_shared.block_keys import HINT_BYTES, path_tokens
from baton_shared.messages import BlockCounts
from baton_worker.cache.kinds import LayerKind
from baton_worker.cache.tree import Block, Tree


class Pool:
    def __init__(self, kinds: Sequence[LayerKind], num_pages: int, epochs: memoryview | None = None) -> None:
        """A block's first page has its entry in `epochs` raised when it leaves its tree, so before it is written."""
        self.kinds = kinds
        self._epochs = epochs
        self.trees = [Tree(kind.divisible) for kind in kinds]
        self.num_pages = num_pages
        self.num_active = 0
        self.num_used = 0  # no page from this one on has ever been given out
        # Taken from the end, so that memory which has been touched is used again before any that has not.
        self._free = list(reversed(range(num_pages)))
        self._cached: OrderedDict[Block, None] = OrderedDict()  # least recently used first
        self._hint_changes: dict[bytes, bool] = {}

    @property
    def num_available(self) -> int:
        return self.num_pages - self.num_active

    def counts(self) -> BlockCounts:
        free = len(self._free)
        return BlockCounts(self.num_pages, free, self.num_available - free, self.num_active)

    def allocate(self, kind: int) -> Block:
        """A block to write, with one reference. The caller has checked `num_available`."""
        num_pages = self.kinds[kind].num_pages
        while len(self._free) < num_pages:
            self._forget(next(iter(self._cached)))
        self.num_active += num_pages
        pages = tuple(self._free.pop() for _ in range(num_pages))
        self.num_used = max(self.num_used, pages[-1] + 1)
        return Block(kind, pages)

    def acquire(self, block: Block) -> Block:
        if block.refs == 0:
            del self._cached[block]
            self.num_active += len(block.pages)
        block.refs += 1
        return block

    def release(self, block: Block) -> None:
        block.refs -= 1
        if block.refs == 0:
            self.num_active -= len(block.pages)
            if block.path is None:
                self._free.extend(block.pages)
            else:
                self._cached[block] = None

    def commit(self, block: Block, path: bytes, tenant: bytes) -> Block:
        """Offer a computed block for reuse. Returns the block to hold from now on: an older twin, if there is one."""
        tree = self.trees[block.kind]
        if twin := tree.find(path):
            self.acquire(twin)
            self.release(block)
            return twin
        block.path, block.tenant = path, tenant
        tree.blocks[path] = block
        self._note(block, True)
        return block

    def reset(self, tenant: bytes | None) -> None:
        """Forget one tenant's blocks, or all. Active ones stay with their holders, and are freed after."""
        for tree in self.trees:
            for block in [block for block in tree.blocks.values() if tenant in (None, block.tenant)]:
                self._forget(block)

    def hints(self) -> list[bytes]:
        """What the affinity table should say that this pool holds."""
        return [hint for block in self.trees[0].blocks.values() if (hint := self._hint(block))]

    def take_hint_changes(self) -> dict[bytes, bool]:
        """The hints that were added (True) or removed since the last call."""
        changes, self._hint_changes = self._hint_changes, {}
        return changes

    def _forget(self, block: Block) -> None:
        self._note(block, False)
        del self.trees[block.kind].blocks[block.path]
        block.path = None
        if self._epochs is not None:
            self._epochs[block.pages[0]] += 1
        if block.refs == 0:
            del self._cached[block]
            self._free.extend(block.pages)

    def _note(self, block: Block, present: bool) -> None:
        # A change that undoes an unreported one cancels it, so there are never more than two pools' worth.
        if (hint := self._hint(block)) and self._hint_changes.pop(hint, None) is None:
            self._hint_changes[hint] = present

    def _hint(self, block: Block) -> bytes | None:
        """Only full blocks of the first kind are published."""
        if block.kind == 0 and block.path and path_tokens(block.path) == self.kinds[0].block_size:
            return sha256(block.path).digest()[:HINT_BYTES]
        return None
