"""What each tenant holds of the pool, and whose cached block is evicted next."""

from collections import OrderedDict

from baton_worker.cache.tree import Block

# A tenant's cache is no longer protected once the others have filled the pool this many times since it last ran.
_IDLE_TURNOVERS = 16


class Share:
    """One tenant's part of a worker. Whatever two tenants hold is divided by their weights before it is compared."""

    def __init__(self) -> None:
        self.weight = 1.0
        self.num_active = 0  # in pages
        self.num_held = 0  # the pages that are active or cached
        self.cached: OrderedDict[Block, None] = OrderedDict()  # The least recently used block comes first.
        self.last_used = 0  # How many pages the pool had evicted when this tenant last released a block.


class Shares(dict[bytes, Share]):
    """The share of each tenant that has used this worker."""

    def __init__(self, num_pages: int) -> None:
        self.num_evicted = 0  # in pages
        self._idle_pages = _IDLE_TURNOVERS * num_pages
        self._largest = Share()
        self._num_turns_left = 0

    def __missing__(self, tenant: bytes) -> Share:
        share = self[tenant] = Share()
        return share

    def next_to_evict(self) -> Block:
        """The least recently used block of the tenant that holds most, so a flood of prompts evicts only its own."""
        if not (self._num_turns_left and self._largest.cached):
            self._largest = max((share for share in self.values() if share.cached), key=self._excess)
            self._num_turns_left = len(self)  # This spreads the cost of the search, whatever the number of tenants.
        self._num_turns_left -= 1
        block = next(iter(self._largest.cached))
        self.num_evicted += len(block.pages)
        return block

    def _excess(self, share: Share) -> tuple[bool, float]:
        return self.num_evicted - share.last_used > self._idle_pages, share.num_held / share.weight
