"""Puts a router's dispatcher and its workers together in virtual time, and plays a trace against them."""

import asyncio
import statistics
from contextlib import closing

from msgspec import Struct

from baton_router.dispatch.dispatcher import Dispatcher
from baton_router.dispatch.interface import RenderedRequest
from baton_router.fleet.link import TICK_SECONDS, Link
from baton_router.fleet.view import FleetView
from baton_router.settings import RouterSettings
from baton_shared.errors import RequestError
from baton_shared.sampling import Sampling
from baton_shared.table import Registration
from baton_shared.wire.messages import Role
from baton_shared.wire.signing import Keyring
from baton_worker.settings import WorkerSettings
from benchmarks.harness.client import BenchmarkError
from benchmarks.simulation.event_loop import run_in_virtual_time
from benchmarks.simulation.network import LINK_BYTES_PER_SECOND, HintTable, Network
from benchmarks.simulation.policies import Policy, planner_factory
from benchmarks.simulation.trace import Arrival
from benchmarks.simulation.worker import MODEL, VirtualWorker

_STEP_TOKENS = 4096
# After its first token a client reads only this often. That changes nothing in the fleet, and shortens the replay.
_READ_SECONDS = 0.25


class Report(Struct):
    placement: Policy
    requests: int
    reused_share: float  # The share of all prompt tokens that came from a cache.
    peak_load_ratio: float  # The tokens that the busiest worker computed, over the mean of the workers in its role.
    first_token_median_s: float
    first_token_mean_s: float
    first_token_p99_s: float
    last_token_mean_s: float


class VirtualFleet:
    """It replays one trace. To the dispatcher it is the registry of workers."""

    def __init__(
        self,
        sizes: dict[Role, int],
        kv_cache_tokens: int,
        policy: Policy,
        link_bytes_per_second: float = LINK_BYTES_PER_SECOND,
    ) -> None:
        self.links: dict[bytes, Link] = {}
        self.view: FleetView[Link] = FleetView()
        self.workers: list[VirtualWorker] = []
        self._sizes = sizes
        self._kv_cache_tokens = kv_cache_tokens
        self._policy = policy
        self._network = Network(link_bytes_per_second)
        self._table = HintTable(self.view.affinity)
        self._dispatcher = Dispatcher(
            RouterSettings(model="simulated"), self, Keyring("simulated"), MODEL, planner_factory(policy)
        )
        self._first_token_seconds: list[float] = []
        self._last_token_seconds: list[float] = []
        self._num_cached_tokens = 0

    def replay(self, arrivals: list[Arrival]) -> Report:
        try:
            run_in_virtual_time(self._run(arrivals))
        except* RequestError as errors:
            raise BenchmarkError(f"A request failed: {errors.exceptions[0]}") from errors
        waits = sorted(self._first_token_seconds)
        loads = [[each.model.num_computed for each in self.workers if each.link.role == role] for role in self._sizes]
        return Report(
            self._policy,
            len(waits),
            reused_share=self._num_cached_tokens / sum(arrival.input_length for arrival in arrivals),
            peak_load_ratio=max(max(load) / statistics.fmean(load) for load in loads if any(load)),
            first_token_median_s=statistics.median(waits),
            first_token_mean_s=statistics.fmean(waits),
            first_token_p99_s=waits[int(0.99 * (len(waits) - 1))],
            last_token_mean_s=statistics.fmean(self._last_token_seconds),
        )

    async def _run(self, arrivals: list[Arrival]) -> None:
        for role, size in self._sizes.items():
            for _ in range(size):
                self._add_worker(role, num_requests=len(arrivals))
        self.view.regroup(self.links.values())
        duties = [self._table.run(), self._keep_ticking(), *(duty for each in self.workers for duty in each.duties())]
        async with asyncio.TaskGroup() as group:
            background = [group.create_task(duty) for duty in duties]
            loop, clients = asyncio.get_running_loop(), []
            token_of: dict[int, int] = {}
            for number, arrival in enumerate(arrivals):
                await asyncio.sleep((arrival.timestamp - arrivals[0].timestamp) / 1000 - loop.time())
                sampling = Sampling(max_tokens=arrival.output_length)
                request = RenderedRequest(id=str(number), prompt=arrival.prompt(token_of), sampling=sampling)
                clients.append(group.create_task(self._play(request)))
            await asyncio.wait(clients)
            for task in background:
                task.cancel()

    def _add_worker(self, role: Role, num_requests: int) -> None:
        slot = len(self.workers)
        registration = Registration(slot.to_bytes(16), f"{role}-{slot}", role, "", MODEL)
        link = self.links[registration.boot_id] = Link(registration, slot, on_change=lambda: None)
        settings = WorkerSettings(
            model="simulated",
            role=role,
            kv_cache_tokens=self._kv_cache_tokens,
            step_tokens=_STEP_TOKENS,
            max_waiting=num_requests,  # No request is refused, so an overload shows in the times to the first token.
        )
        self.workers.append(VirtualWorker(settings, link, self._network, self._table))

    async def _keep_ticking(self) -> None:
        while True:
            await asyncio.sleep(TICK_SECONDS)
            self.view.affinity.tick()

    async def _play(self, request: RenderedRequest) -> None:
        loop = asyncio.get_running_loop()
        sent = loop.time()
        with closing(await self._dispatcher.start(request)) as dispatched:
            await dispatched.outputs()
            self._first_token_seconds.append(loop.time() - sent)
            while await dispatched.outputs():
                await asyncio.sleep(_READ_SECONDS)
            self._last_token_seconds.append(loop.time() - sent)
            self._num_cached_tokens += dispatched.num_cached_tokens
