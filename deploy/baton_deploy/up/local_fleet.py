"""The children of a one-host fleet: starts them, and changes the number of workers while they serve."""

import asyncio
import logging
import signal
from collections.abc import Collection
from contextlib import closing, suppress

import msgspec

from baton_deploy.client.router_client import RouterError
from baton_deploy.client.saved_keys import save_admin_key
from baton_deploy.processes.own_router import client_of
from baton_deploy.processes.supervisor import Child, Program, Supervisor, stop
from baton_deploy.up.new_worker import next_worker
from baton_deploy.up.plan import FleetPlan
from baton_router.admin.scaling import Scale, Scaled
from baton_shared.errors import StartupError
from baton_worker.settings import WorkerSettings

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.05


class LocalFleet:
    def __init__(self, supervisor: Supervisor, plan: FleetPlan, secret: str) -> None:
        self.router = client_of(plan.router, plan.router.admin_key)
        self._supervisor = supervisor
        self._plan = plan
        self._secret = secret
        self._settings = dict(plan.workers)  # of every worker that was ever started, by name
        self._changing = asyncio.Lock()
        self._scale_tasks: set[asyncio.Task[None]] = set()

    async def launch(self, others: list[Program]) -> None:
        """Starts the router, the workers and `others`. Returns when all are ready, and raises if one exits first."""
        if self._plan.made_admin_key:
            save_admin_key(self.router.url, self._plan.made_admin_key)
        programs = others + self._plan.programs(self._secret)
        async with self._changing:
            await self._until_ready(self._supervisor.start(programs), self._plan.workers)

    async def drain(self) -> None:
        # The router goes first, because the requests that it has admitted still need the workers.
        await stop([self._supervisor.children["router"]], signal.SIGTERM)
        await self._remove_workers(self._live())

    def accept_scale_request(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Handles a connection from the router. The scaling runs to its end even if the caller disconnects."""
        task = asyncio.create_task(self._handle_scale_request(reader, writer))
        self._scale_tasks.add(task)
        task.add_done_callback(self._scale_tasks.discard)

    async def _handle_scale_request(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(msgspec.DecodeError):
            change = msgspec.json.decode(await reader.readline(), type=Scale)
            try:
                async with self._changing:
                    scaled = Scaled(await self._scale(change))
            except StartupError as error:
                logger.warning("Not scaling %s to %d: %s", change.role, change.count, error)
                scaled = Scaled(refusal=str(error))
            writer.write(msgspec.json.encode(scaled))

    async def _scale(self, change: Scale) -> list[str]:
        states = {worker["name"]: worker["state"] for worker in await asyncio.to_thread(self.router.workers)}
        ready = {name for name, state in states.items() if state == "ready"}
        names = [name for name, each in self._live().items() if each.role == change.role]
        # Ready workers are kept before others, and then those with low numbers.
        names = [name for name in names if states.get(name) != "draining"]
        names.sort(key=lambda name: (name not in ready, len(name), name))
        kept, surplus = names[: change.count], names[change.count :]
        if not surplus:
            return kept + await self._add_workers(change, change.count - len(kept))
        if ready.issubset(surplus):
            raise StartupError("That would leave no ready worker. Add one in the other role first.")
        await self._remove_workers(surplus)
        return kept

    async def _add_workers(self, change: Scale, count: int) -> list[str]:
        """Starts `count` workers. If one of them fails to start, all of them are stopped again."""
        new: dict[str, WorkerSettings] = {}
        for _ in range(count):
            name, settings = next_worker(self._plan, change.role, self._live() | new)
            new[name] = settings
        self._settings |= new
        _, *programs = msgspec.structs.replace(self._plan, workers=new).programs(self._secret)
        try:
            await self._until_ready(self._supervisor.start(programs), new)
        except StartupError:
            await self._remove_workers(new)
            raise
        return list(new)

    async def _remove_workers(self, names: Collection[str]) -> None:
        await stop([self._supervisor.children[name] for name in names], signal.SIGTERM)

    def _live(self) -> dict[str, WorkerSettings]:
        """The workers that run, or are about to be restarted."""
        return {name: each for name, each in self._settings.items() if not self._supervisor.children[name].has_ended}

    async def _until_ready(self, children: list[Child], worker_names: Collection[str]) -> None:
        while not await asyncio.to_thread(self._are_ready, worker_names):
            await asyncio.sleep(_POLL_SECONDS)
            for child in children:
                if child.has_ended:
                    raise StartupError(child.ending.result())
        for child in children:
            child.has_served = True

    def _are_ready(self, worker_names: Collection[str]) -> bool:
        try:
            return self.router.names("ready").issuperset(worker_names)
        except RouterError:
            return False
