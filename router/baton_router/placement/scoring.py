"""Picks the worker that is predicted to serve a request soonest. Pure functions of the load and the matches."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Generic, Protocol, TypeVar

from msgspec import Struct

from baton_router.fleet.affinity import Matches

# In a large fleet only a few workers are scored: those with the longest matches, and others in rotation.
NUM_BEST_MATCHES = 8
NUM_IN_ROTATION = 12

# Stand-ins until workers have measured their rates. Only the ratio matters.
ASSUMED_COMPUTE_RATE = 10_000.0
ASSUMED_FETCH_SPEEDUP = 10.0

# A sequence lengthens each step of the others by about a token's work. Over an answer of 256 tokens, that costs the
# newcomer and each of those already there this many tokens' time.
SHARING_TOKENS = 512

# A fetched token is stored twice. It pushes out another, which would have been used again with about this chance.
CROWDING = 0.25


class Worker(Protocol):
    slot: int
    queued_tokens: int
    num_sequences: int
    compute_rate: float | None
    fetch_rate: float | None


W = TypeVar("W", bound=Worker)


class Group(Generic[W]):
    """Some workers, in the forms that placement looks them up in."""

    def __init__(self, workers: Iterable[W]) -> None:
        self.workers = list(workers)
        self._by_slot = {worker.slot: worker for worker in self.workers}
        self._mask = sum(1 << slot for slot in self._by_slot)

    def __len__(self) -> int:
        return len(self.workers)

    def holders(self, matches: Matches) -> Iterator[tuple[W, int]]:
        """Members that have a match, with its length in blocks, longest first."""
        for num_blocks, holders in matches:
            holders &= self._mask
            while holders:
                slot = holders.bit_length() - 1
                holders ^= 1 << slot
                yield self._by_slot[slot], num_blocks


class Prompt(Struct, frozen=True):
    num_tokens: int
    block_size: int
    matches: Matches


class Placement(Struct, Generic[W], frozen=True):
    worker: W
    seconds: float  # predicted, with the delay that the request causes to others
    num_local: int  # tokens that the worker has
    num_to_compute: int
    source: W | None  # the peer to fetch the tokens between those from


def place(
    prompt: Prompt, group: Group[W], peers: Group[W], turn: int, *, computes: bool, generates: bool
) -> Placement[W]:
    """The best of `group` for the phases named. `turn` is any number that differs from request to request."""
    candidates = _candidates(prompt, group, turn)
    # One rate prices the request's own work everywhere. Otherwise noise in the rates would send all of a light load
    # to one worker, and leave the other caches empty. A slow worker still shows in its queue.
    compute_rate = _mean([worker.compute_rate for worker in candidates if worker.compute_rate]) or ASSUMED_COMPUTE_RATE
    fetch_rate = _mean([worker.fetch_rate for worker in candidates if worker.fetch_rate])
    fetch_rate = fetch_rate or compute_rate * ASSUMED_FETCH_SPEEDUP
    fetch_seconds = min(1 / fetch_rate + CROWDING / compute_rate, 1 / compute_rate)
    # Computing also holds up the worker's other requests, which fetching does not.
    may_fetch = computes and prompt.matches and 2 * fetch_rate > compute_rate
    source, num_at_source = _best_source(prompt, peers) if may_fetch else (None, 0)
    if not computes:
        num_at_source = prompt.num_tokens  # the context worker will have it all

    def predict(worker: W) -> float:
        num_local = candidates[worker]
        num_fetched = max(0, num_at_source - num_local)
        queue = worker.queued_tokens + (worker.num_sequences * SHARING_TOKENS if generates else 0)
        return (
            queue / (worker.compute_rate or compute_rate)
            + num_fetched * fetch_seconds
            + (prompt.num_tokens - num_local - num_fetched) / compute_rate
        )

    best = min(candidates, key=predict)
    num_local = candidates[best]
    num_to_compute = prompt.num_tokens - max(num_local, num_at_source)
    return Placement(best, predict(best), num_local, num_to_compute, source if num_at_source > num_local else None)


def _candidates(prompt: Prompt, group: Group[W], turn: int) -> dict[W, int]:
    """The workers to score, and the tokens that each has. Of equals the first wins, so the rotation comes first."""
    size = len(group)
    workers = [group.workers[(turn + offset) % size] for offset in range(min(size, NUM_IN_ROTATION))]
    candidates = {worker: _match_of(worker, prompt.matches) * prompt.block_size for worker in workers}
    if size > NUM_IN_ROTATION:
        for worker, num_blocks in islice(group.holders(prompt.matches), NUM_BEST_MATCHES):
            candidates[worker] = num_blocks * prompt.block_size
    return candidates


def _mean(values: list[float]) -> float:
    return sum(values) / len(values) if values else 0.0


def _match_of(worker: Worker, matches: Matches) -> int:
    bit = 1 << worker.slot
    for num_blocks, holders in matches:
        if holders & bit:
            return num_blocks
    return 0


def _best_source(prompt: Prompt, peers: Group[W]) -> tuple[W | None, int]:
    """The least busy of the peers with the longest match."""
    worker, num_blocks = max(
        islice(peers.holders(prompt.matches), NUM_BEST_MATCHES),
        key=lambda holder: (holder[1], -holder[0].queued_tokens),
        default=(None, 0),
    )
    return worker, num_blocks * prompt.block_size
