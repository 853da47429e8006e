"""Finds how much of a prompt the pool has already computed."""

from baton_shared.block_keys import Chain, path_tokens
from baton_worker.cache.kinds import Attention
from baton_worker.cache.pool import Pool


def longest_prefix(pool: Pool, chain: Chain, limit: int) -> int:
    """The most tokens, up to `limit`, from which every layer kind can resume."""
    size = chain.block_size
    for index in range(shared_blocks(pool, chain, limit), -1, -1):
        path = chain.path(index, limit)
        # Kinds that cannot use the front of a block come last, since only they can fail on a shorter path.
        for _, tree in sorted(zip(pool.kinds, pool.trees, strict=True), key=lambda pair: not pair[0].divisible):
            path = tree.longest(path)
        for num_tokens in (index * size + path_tokens(path), index * size):
            if _can_resume(pool, chain, num_tokens):
                return num_tokens
    return 0


def shared_blocks(pool: Pool, chain: Chain, limit: int) -> int:
    """The full blocks within `limit` that full attention has. All of them, for a model without such layers."""
    num_blocks = limit // chain.block_size
    first = pool.kinds[0]
    if isinstance(first, Attention) and first.window is None:
        blocks = pool.trees[0].blocks
        return next((index for index in range(num_blocks) if chain.path(index, limit) not in blocks), num_blocks)
    return num_blocks


def touch(pool: Pool, chain: Chain) -> None:
    """Make the first kind's blocks of a prompt the most recently used, its first block most of all."""
    num_tokens = len(chain.token_ids)
    for index in reversed(range(num_tokens // chain.block_size)):
        if block := pool.trees[0].blocks.get(chain.path(index, num_tokens)):
            pool.release(pool.acquire(block))


def _can_resume(pool: Pool, chain: Chain, num_tokens: int) -> bool:
    # Later kinds and later blocks are the likelier to be missing.
    return all(
        tree.find(chain.path(index, num_tokens))
        for kind, tree in zip(reversed(pool.kinds), reversed(pool.trees), strict=True)
        for index in reversed(kind.needed(num_tokens))
    )
