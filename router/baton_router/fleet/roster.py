"""The workers that this router knows, and which of them can serve together."""

import asyncio
import logging
from collections import defaultdict
from itertools import count

import aiohttp
from msgspec import Struct

from baton_router.fleet.affinity import Affinity
from baton_router.fleet.link import Link
from baton_router.placement import Group
from baton_shared.messages import CacheFormat, differences
from baton_shared.signing import Keyring
from baton_shared.table import Registration

log = logging.getLogger(__name__)

_TICK_SECONDS = 1.0


class Cohort(Struct, frozen=True):
    """Ready workers that can exchange blocks. A fleet has one, except while new weights roll out."""

    format: CacheFormat
    context: Group[Link]
    generation: Group[Link]
    everyone: Group[Link]


class Roster:
    def __init__(self, session: aiohttp.ClientSession, keyring: Keyring) -> None:
        self.links: dict[bytes, Link] = {}  # by boot id
        self.affinity = Affinity()
        self.cohorts: list[Cohort] = []
        self.max_model_len: int | None = None  # the least of the ready workers', so that any of them can take over
        self._session = session
        self._keyring = keyring
        self._tasks: dict[Link, asyncio.Task[None]] = {}

    def add(self, registration: Registration) -> Link:
        taken = {link.slot for link in self.links.values()}
        slot = next(slot for slot in count() if slot not in taken)
        link = self.links[registration.boot_id] = Link(registration, slot, self._keyring, self._regroup)
        self._tasks[link] = asyncio.create_task(link.run(self._session))
        return link

    def remove(self, link: Link) -> None:
        del self.links[link.source.boot_id]
        self._tasks.pop(link).cancel()
        self.affinity.replace(link.slot, set())

    async def run(self) -> None:
        try:
            while True:
                await asyncio.sleep(_TICK_SECONDS)
                self.affinity.tick()
                for link in self.links.values():
                    link.tick()
        finally:
            for task in self._tasks.values():
                task.cancel()
            await asyncio.gather(*self._tasks.values(), return_exceptions=True)

    def _regroup(self) -> None:
        members: dict[CacheFormat, list[Link]] = defaultdict(list)
        lengths = []
        for link in self.links.values():
            if link.status and link.status.state == "ready" and link.serving:
                members[link.serving.format].append(link)
                lengths.append(link.serving.max_model_len)
        self.max_model_len = min(lengths, default=None)

        known = [cohort.format for cohort in self.cohorts if cohort.format in members]
        for new, links in members.items():
            if known and new not in known:
                log.warning(
                    "Worker %s exchanges no blocks with %s: they differ in %s",
                    *(links[0].name, members[known[0]][0].name, differences(new, known[0])),
                )
            known.append(new)
        self.cohorts = [
            Cohort(
                cache_format,
                Group(link for link in links if link.role == "context"),
                Group(link for link in links if link.role == "generation"),
                Group(links),
            )
            for cache_format, links in members.items()
        ]
