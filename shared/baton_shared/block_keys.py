"""Block keys: names for prompt prefixes that are the same in every process of a fleet.

A block's *path* is its parent's key followed by its token ids, and its *key* is the SHA-256 of its path. The first
block's parent is a root key, which is derived from the fleet's secret. So no caller can compute a key or forge one.
"""

from array import array
from bisect import bisect_left
from hashlib import sha256

import msgspec

from baton_shared.signing import Key

KEY_BYTES = 32
TOKEN_BYTES = 4

# The affinity table holds only the front of each key. That is enough for a hint, and too little to extend a chain,
# so a reader of Redis cannot test guesses about a prompt.
HINT_BYTES = 8


def root_key(key: Key, model: str, tenant: str, cache_salt: str) -> bytes:
    return key.mac("block keys", msgspec.msgpack.encode((model, tenant, cache_salt)))


class Chain:
    """Token ids, which may grow, and the keys of their full blocks, which are hashed when first asked for."""

    def __init__(self, root: bytes, token_ids: "array[int]", block_size: int) -> None:
        self.token_ids = token_ids
        self.block_size = block_size
        self._keys = [root]

    def key(self, num_blocks: int) -> bytes:
        """The key of the prefix of `num_blocks` full blocks; the root for none."""
        keys, size = self._keys, self.block_size
        if num_blocks >= len(keys):
            tokens = self.token_ids[(len(keys) - 1) * size : num_blocks * size].tobytes()
            key, stride = keys[-1], size * TOKEN_BYTES
            for start in range(0, len(tokens), stride):
                key = sha256(key + tokens[start : start + stride]).digest()
                keys.append(key)
        return keys[num_blocks]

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


def path_tokens(path: bytes) -> int:
    return (len(path) - KEY_BYTES) // TOKEN_BYTES
