"""Decides which waiting sequences start, and which running ones of other tenants make way for them."""

from collections.abc import Iterable
from heapq import heapify, heappop, heappush

from baton_shared.block_keys import Chain
from baton_worker.cache.pool import Pool
from baton_worker.cache.prefixes import longest_prefix, shared_blocks
from baton_worker.engine.queues import Queues, TenantQueue
from baton_worker.engine.sequence import Leader, Sequence, SequenceStatus
from baton_worker.settings import WorkerSettings

# A round ends once it has looked up this many blocks, which takes a few milliseconds. The next step's round goes on.
_MAX_BLOCKS_PER_ROUND = 2048


class Starter:
    """In a round, the tenant with the fewest running sequences has the next turn.

    A tenant's sequences start in order of rank. One that waits for room holds up those behind it, or else a large one
    might never get in.
    """

    def __init__(self, pool: Pool, queues: Queues, settings: WorkerSettings) -> None:
        self.lacks_room = False  # Whether the last round left a sequence waiting for pages.
        self._pool = pool
        self._queues = queues
        self._step_tokens = settings.step_budget
        self._max_running = min(settings.max_running, settings.step_budget)
        self._may_preempt = settings.policy != "guaranteed-no-evict"
        self._num_releases_seen = 0

        # These describe the current round.
        self._num_blocks_looked_up = 0
        self._total_weight = 0.0
        self._reserved: dict[TenantQueue, int] = {}  # The pages that each tenant's running sequences are yet to take.
        self._num_reserved = 0
        self._rivals: list[TenantQueue] = []  # The tenants that might have to give up a sequence.
        self._is_any_starving = False

    @property
    def is_due(self) -> bool:
        """Whether a round might start something. While it would not, waiting sequences cost a step nothing."""
        queues = self._queues
        if not queues.waiting or (len(queues.running) >= self._max_running and len(queues.tenants) == 1):
            return False
        return queues.has_changed or (self.lacks_room and self._pool.num_releases != self._num_releases_seen)

    def run_round(self) -> list[Sequence]:
        """Returns the sequences that have started."""
        self._begin_round()
        started: list[Sequence] = []
        turns = [self._turn(tenant) for tenant in self._queues.tenants.values() if tenant.waiting]
        heapify(turns)
        while turns and self._num_blocks_looked_up < _MAX_BLOCKS_PER_ROUND:
            tenant = heappop(turns)[-1]
            if self._take_turn(tenant, started) and tenant.waiting:
                heappush(turns, self._turn(tenant))
        self._queues.has_changed |= bool(turns)
        return started

    def _begin_round(self) -> None:
        tenants = self._queues.tenants.values()
        self._queues.has_changed = self.lacks_room = self._is_any_starving = False
        self._num_releases_seen = self._pool.num_releases
        self._num_blocks_looked_up = 0
        self._total_weight = sum(tenant.share.weight for tenant in tenants)
        self._reserved = {tenant: sum(map(self._pages_to_come, tenant.running)) for tenant in tenants}
        self._num_reserved = sum(self._reserved.values())
        self._rivals = [tenant for tenant in tenants if self._may_preempt and _spare_sequence(tenant)]

    def _turn(self, tenant: TenantQueue) -> tuple[bool, bool, float, tuple[int, int], TenantQueue]:
        """The lowest goes first. Those that lack room lead, so that no other tenant takes what they are waiting for."""
        is_starving = tenant.is_starving(self._queues.num_steps)
        places = len(tenant.running) / tenant.share.weight
        return not is_starving, not tenant.is_owed_room, places, tenant.last_turn, tenant

    def _take_turn(self, tenant: TenantQueue, started: list[Sequence]) -> bool:
        """Try to start a tenant's next sequence. False if the tenant can start nothing more in this round."""
        sequence = tenant.waiting[0]
        if not self._has_free_place() and not self._place_to_take(tenant):
            return False
        if sequence.num_pages_needed is not None and not self._make_room(tenant, sequence.num_pages_needed):
            return False
        if leader := self._look_up(sequence):
            self._queues.follow(sequence, leader)
            return True
        num_cached = max(sequence.num_local, min(sequence.num_at_source, sequence.reuse_limit))
        found = sequence.block_table.find(num_cached)
        self._num_blocks_looked_up += len(found)
        sequence.num_pages_needed = (
            sequence.block_table.pages_to_take(found)
            + self._pool.pages_to_grow(num_cached, self._queues.horizon(sequence), self._step_tokens)
            + (0 if all(found.values()) else self._pool.pages_per_row)
        )
        if self._has_room(tenant, sequence.num_pages_needed):  # If not, the tenant's next turn tries to make room.
            sequence.missing = sequence.block_table.resume(num_cached, found)
            if not self._has_free_place() and (victim := self._place_to_take(tenant)):
                self._preempt(victim)
            self._start(tenant, sequence)
            started.append(sequence)
        return True

    def _look_up(self, sequence: Sequence) -> Leader | None:
        """Note how much of a sequence the cache has. Returns a leader if it should wait for more."""
        running = self._queues.tenants[sequence.tenant].running
        if len(sequence.scores) < sequence.num_scores:
            for other in running:
                if other.scores is sequence.scores:  # Another choice is scoring the prompt for all of them.
                    return Leader(other, sequence.num_scores)
        sequence.num_local = longest_prefix(self._pool, sequence.chain, sequence.reuse_limit)
        self._num_blocks_looked_up += 1 + sequence.num_local // sequence.chain.block_size
        return find_leader(sequence.chain, sequence.num_local, sequence.reuse_limit, running)

    def _start(self, tenant: TenantQueue, sequence: Sequence) -> None:
        self._queues.start(sequence)
        self._reserve(tenant, self._pages_to_come(sequence))
        tenant.is_owed_room = False
        sequence.num_cached_tokens = min(sequence.num_cached_tokens, sequence.block_table.num_computed)
        if self._pool.has_state:
            # Keep a recurrent state where later prompts are likely to resume. One place is the end of this prompt.
            # The other is where this prompt branches off from those in the cache.
            size, limit = sequence.chain.block_size, sequence.num_tokens - 1
            branch_point = shared_blocks(self._pool, sequence.chain, limit) * size
            sequence.block_table.snapshots |= {limit // size * size, branch_point}

    def _has_free_place(self) -> bool:
        return len(self._queues.running) < self._max_running

    def _place_to_take(self, tenant: TenantQueue) -> Sequence | None:
        """A sequence of the tenant with the most places, if that would still have as many as this one."""

        def places_left(rival: TenantQueue) -> float:
            return (len(rival.running) - 1) / rival.share.weight

        places = (len(tenant.running) + 1) / tenant.share.weight
        richer = [rival for rival in self._rivals if places_left(rival) >= places]
        return _first_spare_sequence(sorted(richer, key=places_left, reverse=True))

    def _make_room(self, tenant: TenantQueue, num_pages: int) -> bool:
        """A tenant that stays within its share of the pool may preempt those that are beyond theirs."""
        tenant.is_owed_room = self._fullness(tenant, num_pages) <= 1
        while not self._has_room(tenant, num_pages):
            richer = [rival for rival in self._rivals if tenant.is_owed_room and self._fullness(rival) > 1]
            victim = _first_spare_sequence(sorted(richer, key=self._fullness, reverse=True))
            if victim is None:
                self._is_any_starving |= tenant.is_starving(self._queues.num_steps)
                self.lacks_room = True
                return False
            self._preempt(victim)
        return True

    def _has_room(self, tenant: TenantQueue, num_pages: int) -> bool:
        # Start-up has checked that the longest sequence fits an empty pool, even where the estimate says otherwise.
        if self._pool.num_active == 0 and not self._queues.running:
            return True
        # While another tenant waits for room, this one keeps to its share. If that one starves, it keeps to one place.
        if self.lacks_room and tenant.running and (self._is_any_starving or self._fullness(tenant, num_pages) > 1):
            return False
        return self._num_reserved + num_pages <= self._pool.num_available

    def _fullness(self, tenant: TenantQueue, num_more_pages: int = 0) -> float:
        """How much of its share of the pool a tenant uses. Only tenants that have a sequence have a share."""
        num_pages = tenant.share.num_active + self._reserved[tenant] + num_more_pages
        return num_pages / (self._pool.num_pages * tenant.share.weight / self._total_weight)

    def _preempt(self, victim: Sequence) -> None:
        self._reserve(self._queues.tenants[victim.tenant], -self._pages_to_come(victim))
        self._queues.preempt(victim)

    def _reserve(self, tenant: TenantQueue, num_pages: int) -> None:
        self._reserved[tenant] += num_pages
        self._num_reserved += num_pages

    def _pages_to_come(self, sequence: Sequence) -> int:
        """The further pages that the policy sets aside for a sequence, beyond those that it holds."""
        # A pulled block goes into the cache at once, so the sequence needs a copy of its last one to write to.
        copies = self._pool.pages_per_row if sequence.missing else 0
        return sequence.block_table.pages_to_reach(self._queues.horizon(sequence), self._step_tokens) + copies


def find_leader(chain: Chain, num_cached: int, limit: int, among: Iterable[Sequence]) -> Leader | None:
    """A sequence that will soon put more of this prompt into the cache than the `num_cached` tokens there now."""
    size = chain.block_size
    first = num_cached // size + 1
    for other in among:
        is_reading_prompt = other.status is SequenceStatus.PULLING or other.num_uncomputed > 1
        if is_reading_prompt and other.block_table.may_commit:
            num_shared = chain.shared_blocks(other.chain, first, limit // size) * size
            if num_shared and (leader := Leader(other, num_shared)).is_underway():
                other.block_table.snapshots.add(num_shared)
                return leader
    return None


def _spare_sequence(tenant: TenantQueue) -> Sequence | None:
    """The sequence that a tenant would give up for another tenant's. It never gives up its only one."""
    if len(tenant.running) < 2:
        return None
    return next((sequence for sequence in reversed(tenant.running) if sequence.status is SequenceStatus.RUNNING), None)


def _first_spare_sequence(tenants: list[TenantQueue]) -> Sequence | None:
    return next(filter(None, map(_spare_sequence, tenants)), None)
