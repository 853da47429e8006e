"""A router in virtual time, with Baton's placement or one of two simpler ones to compare it with."""

import statistics
from array import array
from functools import partial
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from baton_router.fleet.view import FleetView
from baton_router.placement.planner import RoutePlanner
from baton_router.placement.scoring import Group
from baton_shared.block_keys import Chain
from baton_shared.messages import Role, StartRequest
from baton_shared.sampling import Sampling
from baton_worker.engine.sequence import Sequence
from benchmarks.simulation.clock import Clock
from benchmarks.simulation.trace import Arrival
from benchmarks.simulation.worker import OUTPUT_TOKEN, SETTINGS, VirtualWorker

Policy = Literal["baton", "round-robin", "affinity-only"]
_ROOT = bytes(32)


class Report(Struct):
    placement: Policy
    requests: int
    reused_share: float  # of all prompt tokens
    peak_load_ratio: float  # the busiest worker's computed tokens over the mean of its role
    first_token_median_s: float
    first_token_mean_s: float
    first_token_p99_s: float


class _Job:
    def __init__(self, start: StartRequest, num_tokens: int, arrived: float) -> None:
        self.start = start
        self.num_tokens = self.num_cached = num_tokens
        self.arrived = arrived
        self.first_token_seconds: float | None = None


class VirtualFleet:
    def __init__(self, sizes: dict[Role, int], kv_cache_tokens: int, policy: Policy) -> None:
        self._policy = policy
        self._clock = Clock()
        self._view: FleetView[VirtualWorker] = FleetView()
        roles = [role for role, size in sizes.items() for _ in range(size)]
        workers = [
            VirtualWorker(role, slot, kv_cache_tokens, self._clock, self._view.affinity)
            for slot, role in enumerate(roles)
        ]
        self._view.regroup(workers)
        (self._cohort,) = self._view.cohorts
        self._token_of: dict[int, int] = {}
        self._jobs: list[_Job] = []
        self._ticked = 0

    def replay(self, arrivals: list[Arrival]) -> Report:
        for arrival in arrivals:
            self._clock.after((arrival.timestamp - arrivals[0].timestamp) / 1000, partial(self._arrive, arrival))
        self._clock.run()
        waits = sorted(job.first_token_seconds or 0.0 for job in self._jobs)
        groups = (self._cohort.context, self._cohort.generation)
        loads = [[worker.num_computed for worker in group.workers] for group in groups]
        return Report(
            self._policy,
            len(self._jobs),
            reused_share=sum(job.num_cached for job in self._jobs) / sum(job.num_tokens for job in self._jobs),
            peak_load_ratio=max(max(load) / statistics.fmean(load) for load in loads if any(load)),
            first_token_median_s=statistics.median(waits),
            first_token_mean_s=statistics.fmean(waits),
            first_token_p99_s=waits[int(0.99 * (len(waits) - 1))],
        )

    def _arrive(self, arrival: Arrival) -> None:
        for _ in range(min(60, int(self._clock.now) - self._ticked)):
            self._view.affinity.tick()
        self._ticked = int(self._clock.now)

        prompt = arrival.prompt(self._token_of)
        context, generation, source = self._place(prompt)
        start = StartRequest(
            request_id="",
            phase="both" if context is generation else "context",
            prompt=prompt.tobytes(),
            outputs={0: []},
            sampling=Sampling(max_tokens=arrival.output_length),
            root=_ROOT,
        )
        self._jobs.append(job := _Job(start, len(prompt), self._clock.now))
        if context is generation:
            context.submit(start, source, partial(self._note, job))
        else:
            generation.num_awaited += 1
            generation.report()
            context.submit(start, source, partial(self._hand_off, job, context, generation))

    def _place(self, prompt: "array[int]") -> tuple[VirtualWorker, VirtualWorker, VirtualWorker | None]:
        """The workers for the two phases, and the peer to fetch from."""
        if self._policy != "baton":
            generation = self._place_simply(prompt, self._cohort.generation)
            context = self._place_simply(prompt, self._cohort.context) if self._cohort.context else generation
            return context, generation, None
        planner = RoutePlanner(self._view, _ROOT, prompt, len(self._jobs), may_skip_context=False)
        route = planner.route()
        assert route
        first = planner.context(route) or route.generation
        planner.expect(route, first)
        return first.worker, route.generation.worker, first.source

    def _place_simply(self, prompt: "array[int]", group: Group[VirtualWorker]) -> VirtualWorker:
        workers = group.workers
        if self._policy == "affinity-only":
            matches = self._view.affinity.match(Chain(_ROOT, prompt, SETTINGS.block_size).hints())
            holders = list(group.holders(matches))
            workers = [worker for worker, num_blocks in holders if num_blocks == holders[0][1]] or workers
        return workers[len(self._jobs) % len(workers)]

    def _note(self, job: _Job, sequence: Sequence) -> None:
        job.num_cached = min(job.num_cached, sequence.num_cached_tokens)
        if job.first_token_seconds is None:
            job.first_token_seconds = self._clock.now - job.arrived

    def _hand_off(self, job: _Job, context: VirtualWorker, generation: VirtualWorker, leased: Sequence) -> None:
        def on_token(sequence: Sequence) -> None:
            self._note(job, sequence)
            context.release(leased.block_table)

        self._note(job, leased)
        generation.num_awaited -= 1
        if not leased.finish_reason():
            generation.submit(replace(job.start, phase="generation", outputs={0: [OUTPUT_TOKEN]}), context, on_token)
