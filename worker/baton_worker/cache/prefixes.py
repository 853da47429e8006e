"""Finds how much of a prompt the pool has already computed."""

from baton_shared.block_keys import Chain, path_tokens
from baton_worker.cache.kinds import Attention
from baton_worker.cache.pool import Pool


def longest_prefix(pool: Pool, chain: Chain, limit: int) -> int:
    """The most tokens, up to `limit`, from which every layer kind can resume."""
    size = chain.block_size
    for index in range(shared_blocks(pool, chain, limit), -1, -1):
        path = chain.path(index, limit)
        # Each kind shortens the path to what it has. Recurrent kinds go last, because they need an exact match.
        for _, tree in sorted(zip(pool.kinds, pool.trees, strict=True), key=lambda pair: not pair[0].divisible):
            path = tree.longest(path)
        for num_tokens in (index * size + path_tokens(path), index * size):
            if _can_resume(pool, chain, num_tokens):
                return num_tokens
    return 0


def shared_blocks(pool: Pool, chain: Chain, limit: int) -> int:
    """How many of the prompt's full blocks the full-attention layers have. All, if there are no such layers."""
    num_blocks = limit // chain.block_size
    first = pool.kinds[0]
    if isinstance(first, Attention) and first.window is None:
        blocks = pool.trees[0].blocks
        return next((index for index in range(num_blocks) if chain.path(index, limit) not in blocks), num_blocks)
    return num_blocks


def touch(pool: Pool, chain: Chain) -> None:
    """Mark a prompt's blocks of the first kind as just used, in such an order that its end is evicted first."""
    num_tokens = len(chain.token_ids)
    for index in reversed(range(num_tokens // chain.block_size)):
        if block := pool.trees[0].blocks.get(chain.path(index, num_tokens)):
            pool.release(pool.acquire(block))


def _can_resume(pool: Pool, chain: Chain, num_tokens: int) -> bool:
    # Later kinds and later blocks are more likely to be missing, so they are checked first.
    return all(
        tree.find(chain.path(index, num_tokens))
        for kind, tree in zip(reversed(pool.kinds), reversed(pool.trees), strict=True)
        for index in reversed(kind.needed(num_tokens))
    )
