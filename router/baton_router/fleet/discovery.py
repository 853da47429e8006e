"""Follows the table in Redis, and keeps the registry in step with it. No request ever waits for this."""

import asyncio
import logging
import time

from redis.exceptions import RedisError

from baton_router.fleet.registry import WorkerRegistry
from baton_shared.table import CHANGES_PER_READ, HEARTBEAT_SECONDS, Change, Model, TableReader, split_hints
from baton_shared.table.outage import Outage
from baton_shared.wire.messages import differences
from baton_shared.wire.signing import SignatureError

log = logging.getLogger(__name__)

# Changes are read in batches, since a read costs about as much as a request. Between reads, the router assumes that
# workers hold the prompts that it has sent them.
BATCH_SECONDS = 0.1
_RETRY_SECONDS = 0.25


class Discovery:
    def __init__(self, table: TableReader, registry: WorkerRegistry, model: Model) -> None:
        self._table = table
        self._registry = registry
        self._model = model
        self._versions: dict[bytes, int] = {}  # The version of each worker's hints that the mirror has.
        self._ignored: set[bytes] = set()  # Workers that are registered with another secret or model.
        self._outage = Outage("Waiting for Redis, and serving with the workers already known")
        self._diagnosis: str | None = None

    async def run(self) -> None:
        while True:
            try:
                await self._table.skip_to_now()
                self._versions.clear()
                await self._follow()
            except (RedisError, ValueError) as error:  # A ValueError comes from an entry that no worker wrote.
                self._outage.report(error)
                await asyncio.sleep(_RETRY_SECONDS)

    async def _follow(self) -> None:
        while True:
            await self._sync_workers()
            self._outage.end()
            next_sync = time.monotonic() + HEARTBEAT_SECONDS
            while time.monotonic() < next_sync:
                changes = await self._table.changes(HEARTBEAT_SECONDS)
                for change in changes:
                    await self._apply(change)
                # After a full batch there is no pause, or a large fleet's changes would come faster than they are read.
                if len(changes) < CHANGES_PER_READ:
                    await asyncio.sleep(BATCH_SECONDS)

    async def _sync_workers(self) -> None:
        boot_ids = await self._table.boot_ids()
        self._ignored &= boot_ids
        for boot_id in boot_ids - self._ignored - self._versions.keys():
            await self._mirror(boot_id)
        # A worker that answers stays, whatever Redis says.
        for boot_id, link in list(self._registry.links.items()):
            if link.status is None and await self._table.is_gone(boot_id):
                self._registry.remove(link)
                self._versions.pop(boot_id, None)
        if boot_ids & self._versions.keys():
            self._diagnosis = None
        else:
            await self._explain_empty_table()

    async def _explain_empty_table(self) -> None:
        diagnosis = await self._table.diagnose()
        if diagnosis and diagnosis != self._diagnosis:
            log.warning("The table in Redis lists no worker for this router. %s", diagnosis)
        self._diagnosis = diagnosis

    async def _apply(self, change: Change) -> None:
        version = self._versions.get(change.boot_id)
        if version == change.version - 1:
            self._versions[change.boot_id] = change.version
            slot = self._registry.links[change.boot_id].slot
            self._registry.view.affinity.update(slot, split_hints(change.stored), split_hints(change.evicted))
        elif (version is None or version < change.version) and change.boot_id not in self._ignored:
            await self._mirror(change.boot_id)

    async def _mirror(self, boot_id: bytes) -> None:
        if boot_id in self._registry.links or await self._add_worker(boot_id):
            self._versions[boot_id], hints = await self._table.snapshot(boot_id)
            self._registry.view.affinity.replace(self._registry.links[boot_id].slot, hints)

    async def _add_worker(self, boot_id: bytes) -> bool:
        try:
            registration = await self._table.registration(boot_id)
        except SignatureError as error:
            log.warning("Ignoring a worker whose registration is refused: %s", error.reason)
            self._ignored.add(boot_id)
            return False
        if registration is None:
            return False
        if not registration.model.serves(self._model):
            reason = differences(registration.model, self._model)
            log.warning("Ignoring worker %s: it differs from this router in %s", registration.name, reason)
            self._ignored.add(boot_id)
            return False
        self._registry.add(registration)
        return True
