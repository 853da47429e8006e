"""Where each sequence is: waiting, following a leader or running. Each tenant has an order of its own."""

from bisect import insort
from collections import OrderedDict
from itertools import count
from math import inf
from operator import attrgetter

from baton_worker.cache.pool import Pool
from baton_worker.cache.shares import Share
from baton_worker.engine.sequence import Leader, Sequence, SequenceStatus

# So that priority starves nobody: once a tenant's oldest sequence is this many steps old, only so many more urgent
# ones may start before it is promoted ahead of them all. The next oldest then starts its own count.
PATIENCE_STEPS = 1000
_MAX_OVERTAKES = 8

_rank = attrgetter("rank")


class TenantQueue:
    """One tenant's sequences. Both lists are in order of rank."""

    def __init__(self, share: Share, last_turn: tuple[int, int]) -> None:
        self.share = share
        self.running: list[Sequence] = []
        self.waiting: list[Sequence] = []  # without those that follow a leader
        self.num_sequences = 0
        self.last_turn = last_turn  # When it last got or gave up a place.
        self.is_owed_room = False  # Whether its next sequence was kept out of the pool, though it fits its share.
        self.protected_until = 0  # The step until which it keeps a sequence that it has starved for.
        self.unpromoted: OrderedDict[Sequence, None] = OrderedDict()  # The oldest comes first.
        self._num_overtakes = 0

    def is_starving(self, num_steps: int) -> bool:
        return not self.running and num_steps - self.last_turn[0] >= PATIENCE_STEPS

    def preemption_order(self, num_steps: int) -> tuple[bool, float]:
        """When the pool runs out, the tenant with the highest value is the first to be preempted."""
        is_protected = num_steps < self.protected_until and len(self.running) == 1
        return not is_protected, self.share.num_active / self.share.weight

    def note_start(self, sequence: Sequence, num_steps: int) -> None:
        if self.is_starving(num_steps):
            self.protected_until = num_steps + PATIENCE_STEPS
        oldest = next(iter(self.unpromoted), sequence)
        if sequence.priority < oldest.priority and num_steps - oldest.arrival[0] >= PATIENCE_STEPS:
            self._num_overtakes += 1
            if self._num_overtakes == _MAX_OVERTAKES:
                self._num_overtakes = 0
                del self.unpromoted[oldest]
                oldest.rank = (-inf, oldest.arrival)
                self.running.sort(key=_rank)
                self.waiting.sort(key=_rank)


class Queues:
    """Every change of a sequence's place goes through here, so that no count has to walk the waiting sequences."""

    def __init__(self, pool: Pool, reserves_to_end: bool, step_tokens: int) -> None:
        self.tenants: dict[bytes, TenantQueue] = {}  # Only those that have a sequence.
        self.running: list[Sequence] = []  # All that hold blocks: pulling, running or stopping.
        self.waiting: dict[Sequence, tuple[int, int]] = {}  # With each, what it adds to the two sums below.
        self.num_waiting_tokens = 0
        self.num_pages_wanted = 0
        self.followers: dict[Leader, list[Sequence]] = {}
        self.num_steps = 0
        self.num_preemptions = 0
        self.has_changed = False  # Whether something has happened that might let a waiting sequence start.
        self._pool = pool
        self._reserves_to_end = reserves_to_end
        self._step_tokens = step_tokens
        self._numbers = count()

    def add(self, sequence: Sequence) -> None:
        sequence.arrival = self._now()
        sequence.rank = (sequence.priority, sequence.arrival)
        if sequence.tenant not in self.tenants:
            self.tenants[sequence.tenant] = TenantQueue(self._pool.shares[sequence.tenant], sequence.arrival)
        tenant = self.tenants[sequence.tenant]
        tenant.num_sequences += 1
        tenant.unpromoted[sequence] = None
        self._enter_waiting(sequence)

    def follow(self, sequence: Sequence, leader: Leader) -> None:
        """Set a waiting sequence aside until the prefix that it shares with `leader` is in the cache."""
        self._leave_waiting(sequence)
        sequence.leader, sequence.num_expected = leader, leader.num_shared
        self._enter_waiting(sequence)

    def recall_followers(self) -> None:
        for leader in list(self.followers):
            if leader.sequence.status is SequenceStatus.WAITING or not leader.is_underway():
                self.has_changed = True
                for sequence in self.followers.pop(leader):
                    sequence.leader = None
                    insort(self.tenants[sequence.tenant].waiting, sequence, key=_rank)

    def start(self, sequence: Sequence) -> None:
        """A waiting sequence has got its blocks."""
        tenant = self.tenants[sequence.tenant]
        tenant.note_start(sequence, self.num_steps)
        self._leave_waiting(sequence)
        self.running.append(sequence)
        insort(tenant.running, sequence, key=_rank)
        sequence.status = SequenceStatus.PULLING if sequence.missing else SequenceStatus.RUNNING
        tenant.last_turn = self._now()

    def preempt(self, sequence: Sequence) -> None:
        """Take a sequence's blocks away. They stay in the cache, so it recomputes only those that get evicted."""
        self.send_back(sequence)
        self.num_preemptions += 1

    def send_back(self, sequence: Sequence) -> None:
        self._leave_running(sequence)
        _release_blocks(sequence)
        self._enter_waiting(sequence)

    def finish(self, sequence: Sequence, *, keeps_blocks: bool = False) -> None:
        if sequence.status is SequenceStatus.WAITING:
            self._leave_waiting(sequence)
        else:
            self._leave_running(sequence)
        if not keeps_blocks:
            _release_blocks(sequence)
        sequence.status = SequenceStatus.FINISHED
        self.has_changed = True
        tenant = self.tenants[sequence.tenant]
        tenant.unpromoted.pop(sequence, None)
        tenant.num_sequences -= 1
        if not tenant.num_sequences:
            del self.tenants[sequence.tenant]

    def horizon(self, sequence: Sequence) -> int:
        """The length for which the policy sets pages aside."""
        return sequence.final_length - 1 if self._reserves_to_end else sequence.num_tokens

    def _enter_waiting(self, sequence: Sequence) -> None:
        sequence.status = SequenceStatus.WAITING
        if sequence.leader:
            self.followers.setdefault(sequence.leader, []).append(sequence)
        else:
            insort(self.tenants[sequence.tenant].waiting, sequence, key=_rank)
        num_tokens = sequence.num_tokens - sequence.num_expected
        num_pages = self._pool.pages_to_grow(sequence.num_borrowed, self.horizon(sequence), self._step_tokens)
        self.waiting[sequence] = num_tokens, num_pages
        self.num_waiting_tokens += num_tokens
        self.num_pages_wanted += num_pages

    def _leave_waiting(self, sequence: Sequence) -> None:
        if leader := sequence.leader:
            self.followers[leader].remove(sequence)
            if not self.followers[leader]:
                del self.followers[leader]
        else:
            self.tenants[sequence.tenant].waiting.remove(sequence)
        sequence.num_pages_needed = None
        num_tokens, num_pages = self.waiting.pop(sequence)
        self.num_waiting_tokens -= num_tokens
        self.num_pages_wanted -= num_pages

    def _leave_running(self, sequence: Sequence) -> None:
        tenant = self.tenants[sequence.tenant]
        self.running.remove(sequence)
        tenant.running.remove(sequence)
        tenant.last_turn = self._now()
        self.has_changed = True

    def _now(self) -> tuple[int, int]:
        return self.num_steps, next(self._numbers)


def _release_blocks(sequence: Sequence) -> None:
    if sequence.status is not SequenceStatus.PULLING:
        sequence.block_table.commit_last()
    sequence.block_table.release()
    sequence.missing, sequence.num_at_source = [], 0
