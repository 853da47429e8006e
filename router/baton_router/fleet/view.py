"""The fleet as placement sees it: each worker's load, and which workers can serve together. No I/O."""

import logging
from collections import defaultdict
from collections.abc import Iterable
from typing import Generic, TypeVar

from msgspec import Struct
from msgspec.structs import asdict

from baton_router.fleet.affinity import Affinity
from baton_router.placement.scoring import Group
from baton_shared.messages import CacheFormat, Role, Serving, Status, differences

log = logging.getLogger(__name__)


class WorkerState:
    def __init__(self, name: str, role: Role, slot: int) -> None:
        self.name = name
        self.role = role
        self.slot = slot
        self.status: Status | None = None  # It is None while the worker is out of reach.
        self.serving: Serving | None = None
        self.excluded: str | None = None  # Why it gets no traffic, although it is ready.

        # The load that the worker last reported, plus what has been sent to it since.
        self.queued_tokens = 0
        self.num_sequences = 0
        self.compute_rate: float | None = None
        self.fetch_rate: float | None = None

    def update_status(self, status: Status) -> None:
        self.status = status
        self.queued_tokens, self.num_sequences = status.queued_tokens, status.running + status.waiting
        self.compute_rate, self.fetch_rate = status.compute_rate, status.fetch_rate

    def add_load(self, num_tokens: int, num_sequences: int) -> None:
        self.queued_tokens += num_tokens
        self.num_sequences += num_sequences

    def describe(self) -> dict[str, object]:
        """What operators are shown of a worker that is in reach."""
        assert self.status
        return {
            "name": self.name,
            "role": self.role,
            **asdict(self.status),
            "weights": self.serving and self.serving.format.weights,
            "excluded": self.excluded,
        }


M = TypeVar("M", bound=WorkerState)


class Cohort(Struct, Generic[M], frozen=True):
    """Ready workers that can exchange blocks. A fleet has one cohort, except while new weights roll out."""

    format: CacheFormat
    context: Group[M]
    generation: Group[M]
    everyone: Group[M]


class FleetView(Generic[M]):
    def __init__(self) -> None:
        self.affinity = Affinity()
        self.cohorts: list[Cohort[M]] = []
        # The smallest limit among the ready workers, so that any of them can take a request over.
        self.max_model_len: int | None = None

    def regroup(self, members: Iterable[M]) -> None:
        """Called whenever a worker's state changes."""
        ready: dict[CacheFormat, list[M]] = defaultdict(list)
        lengths = []
        for member in members:
            if member.status and member.status.state == "ready" and member.serving:
                ready[member.serving.format].append(member)
                lengths.append(member.serving.max_model_len)
        self.max_model_len = min(lengths, default=None)

        known = [cohort.format for cohort in self.cohorts if cohort.format in ready]
        for new, (first, *_) in ready.items():
            if known and new not in known:
                other, reason = ready[known[0]][0], differences(new, known[0])
                log.warning("Worker %s exchanges no blocks with %s: they differ in %s", first.name, other.name, reason)
            known.append(new)
        self.cohorts = [
            Cohort(
                cache_format,
                Group(member for member in alike if member.role == "context"),
                Group(member for member in alike if member.role == "generation"),
                Group(alike),
            )
            for cache_format, alike in ready.items()
        ]
