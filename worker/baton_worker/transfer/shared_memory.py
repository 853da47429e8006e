"""Transfers between workers on one host, in which the puller copies blocks straight out of its peer's pool.

The peer says over the authenticated channel which pages hold a block. It does not pin those pages.
Instead each page has an epoch, a counter in shared memory that goes up before the page is reused.
The puller checks the epoch after it has copied the block, and throws the copy away if the epoch has changed.
"""

import asyncio
from collections.abc import Sequence

from msgspec import Struct

from baton_worker import metrics
from baton_worker.cache.tree import Block
from baton_worker.engine.step import Pages, PeerPool

# While a dead peer's pool is mapped here, its replacement cannot have that memory. So idle mappings are dropped.
IDLE_SECONDS = 5.0


class Place(Struct, array_like=True):
    pages: Pages
    epoch: int  # of the first page


def copy_blocks(pool: PeerPool, places: Sequence[Place], blocks: Sequence[Block]) -> int:
    """Fill `blocks` from the first of `places`. Returns how many were copied before the first that was evicted."""
    pairs = list(zip(places, blocks, strict=False))
    pool.copy([pair for place, block in pairs for pair in zip(place.pages, block.pages, strict=True)])
    stale = (number for number, (place, _) in enumerate(pairs) if pool.epochs[place.pages[0]] != place.epoch)
    num_good = next(stale, len(pairs))
    metrics.PULLED_BLOCKS.inc(num_good)
    metrics.COPIED_BLOCKS.inc(num_good)
    return num_good


class LocalPeers:
    """The mapped pools of recently used peers, by boot id. The value is None if a peer's pool cannot be mapped."""

    def __init__(self) -> None:
        self.pools: dict[bytes, PeerPool | None] = {}
        self._expiries: dict[bytes, asyncio.TimerHandle] = {}

    def keep(self, boot_id: bytes, pool: PeerPool | None) -> None:
        if expiry := self._expiries.get(boot_id):
            expiry.cancel()
        self.pools[boot_id] = pool
        self._expiries[boot_id] = asyncio.get_running_loop().call_later(IDLE_SECONDS, self._drop, boot_id)

    def _drop(self, boot_id: bytes) -> None:
        del self.pools[boot_id], self._expiries[boot_id]
