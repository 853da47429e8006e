"""The workers that this router knows, each with its link kept alive."""

import asyncio
from itertools import count

import aiohttp

from baton_router import metrics
from baton_router.fleet.link import TICK_SECONDS, Link
from baton_router.fleet.view import FleetView
from baton_shared.table import Registration
from baton_shared.wire.signing import Keyring


class WorkerRegistry:
    def __init__(self, session: aiohttp.ClientSession, keyring: Keyring) -> None:
        self.links: dict[bytes, Link] = {}  # By boot id.
        self.view: FleetView[Link] = FleetView()
        self.has_had_workers = asyncio.Event()
        self._session = session
        self._keyring = keyring
        self._tasks: dict[Link, asyncio.Task[None]] = {}
        self._regroup()

    def add(self, registration: Registration) -> Link:
        taken = {link.slot for link in self.links.values()}
        slot = next(slot for slot in count() if slot not in taken)
        link = self.links[registration.boot_id] = Link(registration, slot, self._regroup)
        self._tasks[link] = asyncio.create_task(link.run(self._session, self._keyring))
        return link

    def remove(self, link: Link) -> None:
        del self.links[link.source.boot_id]
        self._tasks.pop(link).cancel()
        self.view.affinity.replace(link.slot, set())
        self._regroup()

    async def run(self) -> None:
        try:
            while True:
                await asyncio.sleep(TICK_SECONDS)
                self.view.affinity.tick()
                for link in self.links.values():
                    link.tick(self.view.since)
        finally:
            for task in self._tasks.values():
                task.cancel()
            await asyncio.gather(*self._tasks.values(), return_exceptions=True)

    def _regroup(self) -> None:
        if not self.has_had_workers.is_set() and any(link.is_untried for link in self.links.values()):
            return  # A new router must not serve the weights of whichever worker happens to answer first.
        self.view.regroup(self.links.values())
        if self.view.cohorts:
            self.has_had_workers.set()
        metrics.READY_WORKERS.labels("context").set(sum(len(cohort.context) for cohort in self.view.cohorts))
        metrics.READY_WORKERS.labels("generation").set(sum(len(cohort.generation) for cohort in self.view.cohorts))
