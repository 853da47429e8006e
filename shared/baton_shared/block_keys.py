"""Block keys: names for prompt prefixes that are the same in every process of a fleet.

A block's *path* is its parent's key followed by its token ids, and its *key* is the SHA-256 of its path. The first
block's parent is a root key, which is derived from the fleet's secret. So no caller can compute a key or forge one.
"""

from array import array
from bisect import bisect_left
from hashlib import sha256
from typing import Protocol

import msgspec

from baton_shared.wire.signing import Key

KEY_BYTES = 32
TOKEN_BYTES = 4

# The affinity table holds only the front of each key. That is enough for a hint, and too little to extend a chain,
# so a reader of Redis cannot test guesses about a prompt.
HINT_BYTES = 8


def root_key(key: Key, model: str, tenant: str, cache_salt: str) -> bytes:
    return key.mac("block keys", msgspec.msgpack.encode((model, tenant, cache_salt)))


class Tokens(Protocol):
    """Token ids whose slices are arrays."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: slice, /) -> "array[int]": ...


class Chain:
    """Token ids, which may grow, and the keys of their full blocks, which are hashed when first asked for."""

    def __init__(self, root: bytes, token_ids: Tokens, block_size: int) -> None:
        self.token_ids = token_ids
        self.block_size = block_size
        self._keys = [root]

    def key(self, num_blocks: int) -> bytes:
        """The key of the prefix of `num_blocks` full blocks; the root for none."""
        if num_blocks >= len(self._keys):
            self._hash_blocks(len(self._keys) - 1, num_blocks)
        return self._keys[num_blocks]

    def path(self, index: int, num_tokens: int) -> bytes:
        """The path of block `index` of the first `num_tokens` tokens, which may end inside it."""
        start = index * self.block_size
        return self.key(index) + self.token_ids[start : min(start + self.block_size, num_tokens)].tobytes()

    def shared_blocks(self, other: "Chain", least: int, most: int) -> int:
        """How many full blocks, up to `most`, two chains share. Zero if that is fewer than `least`."""
        most = min(most, len(other.token_ids) // self.block_size)
        if least > most or self.key(least) != other.key(least):
            return 0
        return bisect_left(range(most + 1), True, lo=least, key=lambda count: self.key(count) != other.key(count)) - 1

    def hints(self) -> list[bytes]:
        self.key(len(self.token_ids) // self.block_size)
        return [key[:HINT_BYTES] for key in self._keys[1:]]

    def _hash_blocks(self, first: int, stop: int) -> None:
        keys, size = self._keys, self.block_size
        tokens = self.token_ids[first * size : stop * size].tobytes()
        key, stride = keys[-1], size * TOKEN_BYTES
        for start in range(0, len(tokens), stride):
            key = sha256(key + tokens[start : start + stride]).digest()
            keys.append(key)


class Branch(Chain):
    """A chain whose tokens begin with all of `trunk`'s. It keeps only the keys that the trunk does not have."""

    def __init__(self, trunk: Chain, token_ids: Tokens) -> None:
        self._trunk = trunk
        self._num_shared = len(trunk.token_ids) // trunk.block_size
        super().__init__(trunk.key(self._num_shared), token_ids, trunk.block_size)

    def key(self, num_blocks: int) -> bytes:
        num_own = num_blocks - self._num_shared
        if num_own < 0:
            return self._trunk.key(num_blocks)
        if num_own >= len(self._keys):
            self._hash_blocks(self._num_shared + len(self._keys) - 1, num_blocks)
        return self._keys[num_own]

    def path(self, index: int, num_tokens: int) -> bytes:
        return self._trunk.path(index, num_tokens) if index < self._num_shared else super().path(index, num_tokens)

    def hints(self) -> list[bytes]:
        self.key(len(self.token_ids) // self.block_size)
        return self._trunk.hints() + [key[:HINT_BYTES] for key in self._keys[1:]]


def path_tokens(path: bytes) -> int:
    return (len(path) - KEY_BYTES) // TOKEN_BYTES
