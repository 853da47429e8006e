"""Baton's placement, and two simpler policies to compare it with."""

from array import array
from itertools import count
from typing import Literal

from baton_router.dispatch.dispatcher import PlannerFactory
from baton_router.fleet.link import Link
from baton_router.fleet.view import Cohort, FleetView
from baton_router.placement.planner import Route, RoutePlanner
from baton_router.placement.scoring import Group, Placement
from baton_shared.block_keys import Chain

Policy = Literal["baton", "round-robin", "affinity-only"]


def planner_factory(policy: Policy) -> PlannerFactory:
    turns = count()  # A router starts its rotation at a random worker, but a replay has to be repeatable.

    def make(view: FleetView[Link], root: bytes, prompt: "array[int]", _: int, may_skip: bool) -> RoutePlanner[Link]:
        if policy == "baton":
            return RoutePlanner(view, root, prompt, next(turns), may_skip)
        return _SimplePlanner(view, root, prompt, next(turns), follows_affinity=policy == "affinity-only")

    return make


class _SimplePlanner(RoutePlanner[Link]):
    """Takes the workers in turn, or only those with the longest match. It ignores load and never fetches a prefix."""

    def __init__(
        self, view: FleetView[Link], root: bytes, prompt: "array[int]", turn: int, *, follows_affinity: bool
    ) -> None:
        super().__init__(view, root, prompt, turn, may_skip_context=False)
        self._cohort: Cohort[Link] = view.cohorts[0]
        self._num_tokens = len(prompt)
        self._rotation = turn
        self._follows_affinity = follows_affinity
        self._matches = view.affinity.match(Chain(root, prompt, self._cohort.format.block_size).hints())

    def route(self) -> Route[Link]:
        return Route("split" if self._cohort.context else "alone", self._cohort, self._pick(self._cohort.generation))

    def context(self, route: Route[Link]) -> Placement[Link]:
        return self._pick(self._cohort.context)

    def expect(self, route: Route[Link], placement: Placement[Link]) -> None:
        """These policies go only by what workers have published."""

    def _pick(self, group: Group[Link]) -> Placement[Link]:
        workers, num_blocks = group.workers, dict(group.holders(self._matches))
        if self._follows_affinity and num_blocks:
            longest = max(num_blocks.values())
            workers = [worker for worker in num_blocks if num_blocks[worker] == longest]
        worker = workers[self._rotation % len(workers)]
        num_local = num_blocks.get(worker, 0) * self._cohort.format.block_size
        return Placement(worker, 0.0, num_local, self._num_tokens - num_local, None)
