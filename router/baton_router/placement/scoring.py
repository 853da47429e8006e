"""Picks the worker that is predicted to serve a request soonest.

These are pure functions of each worker's load and its match, which is how much of the prompt it has cached.
"""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Generic, Protocol, TypeVar

from msgspec import Struct

from baton_router.fleet.affinity import Matches

# In a large fleet only a few workers are scored: those with the longest matches, and others in rotation.
NUM_BEST_MATCHES = 8
NUM_IN_ROTATION = 12

# These are used until workers have measured their own rates. Only the ratio of fetching to computing matters.
ASSUMED_COMPUTE_RATE = 10_000.0
ASSUMED_FETCH_SPEEDUP = 10.0

# The cost of sharing a worker with one other sequence, in tokens of work. Each of the two makes the other's steps
# longer by about one token's work, so over an answer of 256 tokens they lose 2 * 256 tokens' time together.
SHARING_TOKENS = 512
# Each step also reads the KV of every token of every sequence, and reading about 500 of them takes as long as one
# token's work. Over an answer of 256 tokens, each token of either sequence's context costs the other this much work.
CONTEXT_WEIGHT = 0.5

# A request that does not fit has to wait for answers to end. An answer takes about as long as this much work.
ROOM_WAIT_TOKENS = 50_000

# Fetching a token stores it on a second worker, where it evicts another token. This is roughly the chance that the
# evicted token would have been used again, and so has to be recomputed.
CROWDING = 0.25


class Worker(Protocol):
    """What scoring needs to know about a worker. Rates are in tokens a second, and None until they are measured."""

    slot: int
    queued_tokens: int
    num_sequences: int
    max_running: int
    context_tokens: int
    spare_pages: int
    cached_pages: int
    compute_rate: float | None
    fetch_rate: float | None


W = TypeVar("W", bound=Worker)


class Group(Generic[W]):
    """A set of workers to choose from, indexed by slot so that those with a match can be found quickly."""

    def __init__(self, workers: Iterable[W]) -> None:
        self.workers = list(workers)
        self._by_slot = {worker.slot: worker for worker in self.workers}
        self._mask = sum(1 << slot for slot in self._by_slot)

    def __len__(self) -> int:
        return len(self.workers)

    def holders(self, matches: Matches) -> Iterator[tuple[W, int]]:
        """Yield each of these workers that has a match, with the match's length in blocks. The longest comes first."""
        for num_blocks, holders in matches:
            holders &= self._mask
            while holders:
                slot = holders.bit_length() - 1
                holders ^= 1 << slot
                yield self._by_slot[slot], num_blocks


class MatchedPrompt(Struct, frozen=True):
    """A prompt's length, and how many of its leading blocks each worker has cached."""

    num_tokens: int
    block_size: int
    matches: Matches
    num_pages: int  # what the prompt takes in a worker's pool
    num_output_pages: int = 0  # what the answer so far takes, if the request is being placed again


class Placement(Struct, Generic[W], frozen=True):
    """A chosen worker, and how it will get the prompt's KV: from its cache, from a peer, or by computing it."""

    worker: W
    seconds: float  # the predicted time, including the delay that the request causes to others
    num_local: int  # prompt tokens that the worker has cached
    num_to_compute: int
    source: W | None  # the peer to fetch from, for the tokens that are neither cached nor computed
    has_room: bool = True  # whether it can start without waiting for other requests to end


def place(
    prompt: MatchedPrompt, group: Group[W], peers: Group[W], turn: int, *, computes: bool, generates: bool
) -> Placement[W]:
    """Choose the best worker of `group`, to compute the prompt, to generate, or to do both.

    The worker may fetch blocks from any of `peers`. `turn` is any number that differs from request to request; it
    spreads requests over workers that are equally good.
    """
    candidates = _candidates(prompt, group, turn)
    # The request's own work is priced at the same mean rate on every worker. Otherwise, noise in the measured rates
    # would send all of a light load to one worker and leave the other caches empty. A slow worker is still penalized,
    # because its queue is priced at its own rate.
    compute_rate = _mean([worker.compute_rate for worker in candidates if worker.compute_rate]) or ASSUMED_COMPUTE_RATE
    fetch_rate = _mean([worker.fetch_rate for worker in candidates if worker.fetch_rate])
    fetch_rate = fetch_rate or compute_rate * ASSUMED_FETCH_SPEEDUP
    fetch_seconds = min(1 / fetch_rate + CROWDING / compute_rate, 1 / compute_rate)
    # Fetching is worthwhile even at half the speed of computing, because it does not hold up the worker's other
    # requests.
    may_fetch = computes and prompt.matches and 2 * fetch_rate > compute_rate
    source, num_at_source = _best_source(prompt, peers) if may_fetch else (None, 0)
    if not computes:
        num_at_source = prompt.num_tokens  # the context worker will have it all

    def predict(worker: W) -> float:
        num_local = candidates[worker]
        num_fetched = max(0, num_at_source - num_local)
        queue = worker.queued_tokens + (_sharing_tokens(prompt, worker, num_local) if generates else 0)
        return (
            queue / (worker.compute_rate or compute_rate)
            + num_fetched * fetch_seconds
            + (prompt.num_tokens - num_local - num_fetched) / compute_rate
        )

    best = min(candidates, key=predict)
    num_local = candidates[best]
    num_to_compute = prompt.num_tokens - max(num_local, num_at_source)
    source = source if num_at_source > num_local else None
    return Placement(best, predict(best), num_local, num_to_compute, source, not _room_wait(prompt, best, num_local))


def _sharing_tokens(prompt: MatchedPrompt, worker: Worker, num_local: int) -> float:
    """What it costs to generate beside a worker's other sequences, in tokens of work."""
    context_tokens = worker.context_tokens + worker.num_sequences * prompt.num_tokens
    sharing = worker.num_sequences * SHARING_TOKENS + context_tokens * CONTEXT_WEIGHT
    return sharing + _room_wait(prompt, worker, num_local)


def _room_wait(prompt: MatchedPrompt, worker: Worker, num_local: int) -> int:
    """How long the prompt would wait for a running place and for memory, in tokens of work."""
    if not worker.num_sequences:
        return 0
    num_missing = prompt.num_pages + prompt.num_output_pages - worker.spare_pages
    if num_missing > 0:
        # If more of the prompt is there than all idle blocks could hold, running sequences share the rest, at no cost.
        num_missing -= max(0, prompt.num_pages * num_local // prompt.num_tokens - worker.cached_pages)
    if num_missing <= 0 and worker.num_sequences < worker.max_running:
        return 0
    return ROOM_WAIT_TOKENS + max(0, num_missing) * prompt.block_size


def _candidates(prompt: MatchedPrompt, group: Group[W], turn: int) -> dict[W, int]:
    """The workers to score, each with the number of prompt tokens that it has cached.

    In a tie the first worker wins, so those that are picked in rotation are listed first.
    """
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


def _best_source(prompt: MatchedPrompt, peers: Group[W]) -> tuple[W | None, int]:
    """The least busy of the peers with the longest match."""
    worker, num_blocks = max(
        islice(peers.holders(prompt.matches), NUM_BEST_MATCHES),
        key=lambda holder: (holder[1], -holder[0].queued_tokens),
        default=(None, 0),
    )
    return worker, num_blocks * prompt.block_size
