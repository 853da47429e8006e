"""The fleet as placement sees it: each worker's load, and which workers can serve together. No I/O."""

import logging
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

from msgspec import Struct

from baton_router.fleet.affinity import Affinity
from baton_router.fleet.weights import served_model
from baton_router.fleet.worker_state import WorkerState
from baton_router.placement.scoring import Group
from baton_shared.wire.messages import CacheFormat, Serving, differences

log = logging.getLogger(__name__)

M = TypeVar("M", bound=WorkerState)


class Cohort(Struct, Generic[M], frozen=True):
    """Ready workers that can exchange blocks. A fleet has one cohort, except while new weights roll out."""

    serving: Serving  # That of one of its workers. All have the same format, and so the same layer kinds.
    context: Group[M]
    generation: Group[M]
    everyone: Group[M]

    @property
    def format(self) -> CacheFormat:
        return self.serving.format

    def only(self, is_able: Callable[[M], bool]) -> "Cohort[M]":
        """The cohort as a request sees it that only some workers can run. All can still give it their blocks."""
        context, generation = (Group(filter(is_able, group.workers)) for group in (self.context, self.generation))
        return Cohort(self.serving, context, generation, self.everyone)


class FleetView(Generic[M]):
    def __init__(self) -> None:
        self.affinity = Affinity()
        self.cohorts: list[Cohort[M]] = []
        self.max_model_len: int | None = None  # The largest limit among the workers that serve.
        self.lacking: frozenset[str] = frozenset()  # The capabilities that some of them lack.
        self.since: float | None = None  # When the fleet began to serve its model.
        self._limits: list[int] = []  # Each `max_model_len` that occurs, in ascending order.
        self._able_cohorts: dict[tuple[int, frozenset[str]], list[Cohort[M]]] = {}
        # This is never unset. If all real workers are lost, an error is better than an answer of noise.
        self._has_seen_real_weights = False

    def cohorts_for(self, num_tokens: int, needs: frozenset[str]) -> list[Cohort[M]]:
        """The workers that have the capabilities `needs`, and can add a token to a sequence of this length."""
        num_too_short = bisect_right(self._limits, num_tokens)
        if not (num_too_short or needs):
            return self.cohorts
        if (key := (num_too_short, needs)) not in self._able_cohorts:
            cohorts = (cohort.only(lambda member: member.can_run(num_tokens, needs)) for cohort in self.cohorts)
            self._able_cohorts[key] = [cohort for cohort in cohorts if cohort.context or cohort.generation]
        return self._able_cohorts[key]

    def regroup(self, members: Iterable[M]) -> None:
        """Called whenever a worker's state changes."""
        members = list(members)
        self._exclude_other_weights(members)
        ready = {member: member.serving for member in members if member.is_serving and member.serving}
        self._limits = sorted({serving.max_model_len for serving in ready.values()})
        self.max_model_len = max(self._limits, default=None)
        self.lacking = frozenset[str]().union(*(member.lacks for member in ready))
        self._able_cohorts.clear()

        by_format: dict[CacheFormat, list[M]] = defaultdict(list)
        for member, serving in ready.items():
            by_format[serving.format].append(member)
        known = [cohort.format for cohort in self.cohorts if cohort.format in by_format]
        for new, (first, *_) in by_format.items():
            if known and new not in known:
                other, reason = by_format[known[0]][0], differences(new, known[0])
                log.warning("Worker %s exchanges no blocks with %s: they differ in %s", first.name, other.name, reason)
            known.append(new)
        self.cohorts = [
            Cohort(
                ready[alike[0]],
                Group(member for member in alike if member.role == "context"),
                Group(member for member in alike if member.role == "generation"),
                Group(alike),
            )
            for alike in by_format.values()
        ]

    def _exclude_other_weights(self, members: list[M]) -> None:
        """A worker that is out of reach still counts, so that a short fault does not change the model."""
        self._has_seen_real_weights |= any(member.has_real_weights for member in members)
        real = {member: member.claim for member in members if member.claim and member.has_real_weights}
        model = served_model([claim for member, claim in real.items() if not member.is_leaving])
        self.since = model.senior.since if model else None
        for member in members:
            reason = None
            if member in real:
                if model and not member.is_leaving and not model.includes(real[member]):
                    reason = (
                        f"Its weights are {real[member].weights}, and the fleet serves {model.senior.weights}. If they "
                        f"are versions of one model, start it with --version-of {model.senior.weights}."
                    )
            elif member.claim and self._has_seen_real_weights:
                reason = "It runs with --simulate or --random-weights, in a fleet that has had real workers."
            if reason and not member.excluded:
                log.warning("Worker %s gets no traffic. %s", member.name, reason)
            member.excluded = reason
