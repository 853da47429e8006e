"""The prefix tree of one layer kind: which computed blocks exist, by path."""

from itertools import chain, islice

from msgspec import Struct
from sortedcontainers import SortedDict

from baton_shared.block_keys import KEY_BYTES, TOKEN_BYTES
from baton_worker.engine.step import Pages


class Block(Struct, eq=False, gc=False):
    kind: int
    pages: Pages
    tenant: bytes
    refs: int = 1
    path: bytes | None = None  # Set while the block is in the cache. It is never written during that time.


class Tree:
    """The cached blocks, sorted by path.

    A path starts with its parent's key, so blocks with the same parent lie side by side. The best partial match for a
    path is therefore next to where that path would be inserted.
    No block points to its parent, so any block can be evicted at any time.
    """

    def __init__(self, divisible: bool) -> None:
        self._divisible = divisible
        self.blocks: SortedDict = SortedDict()

    def find(self, path: bytes) -> Block | None:
        """The block for `path`. If blocks are divisible, one that holds further tokens after those will do too."""
        block: Block | None = self.blocks.get(path)
        if block is None and self._divisible:
            following = next(self.blocks.irange(minimum=path), b"")
            if following.startswith(path):
                block = self.blocks[following]
        return block

    def longest(self, path: bytes) -> bytes:
        """The longest prefix of `path` that has a block. If none has, this is just the parent's key."""
        while len(path) > KEY_BYTES and self.find(path) is None:
            before = islice(self.blocks.irange(maximum=path, reverse=True), 1)
            after = islice(self.blocks.irange(minimum=path), int(self._divisible))
            shared = max((_shared_bytes(path, other) for other in chain(before, after)), default=0)
            path = path[: max(KEY_BYTES, shared - shared % TOKEN_BYTES)]
        return path


def _shared_bytes(one: bytes, other: bytes) -> int:
    length = min(len(one), len(other))
    difference = int.from_bytes(one[:length]) ^ int.from_bytes(other[:length])
    return length - (difference.bit_length() + 7) // 8
