"""Workers on this host, whose blocks are copied straight out of their pools.

The peer says over the authenticated channel where a block lies, and pins nothing. Instead its pool raises a page's
epoch, in shared memory, before it gives the page away. A copy counts if the epoch is unchanged once it has ended.
"""

import asyncio
from collections.abc import Sequence

from msgspec import Struct

from baton_worker import metrics
from baton_worker.cache.tree import Block
from baton_worker.engine.step import Pages, PeerPool

# A mapping keeps a dead peer's memory from its successor, so one that is idle is soon dropped.
IDLE_SECONDS = 5.0


class Place(Struct, array_like=True):
    pages: Pages
    epoch: int  # of the first page


def copy_blocks(pool: PeerPool, places: Sequence[Place], blocks: Sequence[Block]) -> int:
    """Fill `blocks` from as many of `places`. Returns how many, from the first on, stayed there while it lasted."""
    pairs = list(zip(places, blocks, strict=False))
    pool.copy([pair for place, block in pairs for pair in zip(place.pages, block.pages, strict=True)])
    stale = (number for number, (place, _) in enumerate(pairs) if pool.epochs[place.pages[0]] != place.epoch)
    num_good = next(stale, len(pairs))
    metrics.PULLED_BLOCKS.inc(num_good)
    metrics.COPIED_BLOCKS.inc(num_good)
    return num_good


class LocalPeers:
    """The pools of the peers that were lately pulled from, by boot id. None stands for one that is out of reach."""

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
