"""Publishes a worker's registration and cached blocks to Redis, and writes them again if Redis loses them."""

import asyncio
import logging
import socket
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

from redis.asyncio import Redis
from redis.exceptions import OutOfMemoryError, RedisError

from baton_shared.table import HEARTBEAT_SECONDS, TableWriter
from baton_shared.table.outage import Outage
from baton_worker.cache.pool import Pool

log = logging.getLogger(__name__)

_BATCH_SECONDS = 0.05  # changes are gathered for this long, which bounds a worker's load on Redis
_RETRY_SECONDS = 0.25
# Each rewrite makes every router read all of this worker's hints. So while Redis keeps evicting or refusing them, the
# worker goes without hints for this many heartbeats before each further attempt.
_PAUSES = (0, 1, 2, 4, 8, 16, 30)
_STABLE_SECONDS = 30.0  # once the entries have lasted this long, the pauses start over


class Publisher:
    def __init__(self, make_writer: Callable[[], Awaitable[TableWriter]]) -> None:
        self.pool: Pool | None = None  # set once the model is loaded
        self._make_writer = make_writer
        self._outage = Outage("Waiting for Redis")

    async def run(self) -> None:
        writer = None
        try:
            while True:
                try:
                    writer = writer or await self._make_writer()
                    await self._keep_publishing(writer)
                except (RedisError, OSError) as error:
                    self._outage.report(error)
                    await asyncio.sleep(_RETRY_SECONDS)
        finally:
            if writer and not self._outage.is_ongoing:
                with suppress(RedisError):
                    await writer.withdraw()

    async def _keep_publishing(self, writer: TableWriter) -> None:
        num_failures = 0
        while True:
            started = time.monotonic()
            cause = await self._publish_hints(writer)
            if cause is None or time.monotonic() - started >= _STABLE_SECONDS:
                num_failures = 0
            if pause := _PAUSES[min(num_failures, len(_PAUSES) - 1)]:
                log.warning("%s This worker goes on serving, and publishes no hints for %d s.", cause, pause)
                await self._stay_registered(writer, pause)
            num_failures += 1

    async def _publish_hints(self, writer: TableWriter) -> str | None:
        """Write all entries, and keep them current for as long as Redis holds them.

        Returns the reason if Redis is likely to lose them again, and None if it was merely emptied or restarted.
        """
        try:
            self._take_changes()
            await writer.rewrite(self.pool.hints() if self.pool else [])
            self._outage.end()
            await self._keep_updating(writer)
        except OutOfMemoryError:
            return "Redis is at its maxmemory."
        return await writer.diagnose()

    async def _stay_registered(self, writer: TableWriter, num_heartbeats: int) -> None:
        await writer.make_room()
        for _ in range(num_heartbeats):
            await writer.register()
            self._outage.end()
            self._take_changes()
            await asyncio.sleep(HEARTBEAT_SECONDS)

    async def _keep_updating(self, writer: TableWriter) -> None:
        """Returns when the entries have to be written afresh."""
        written = time.monotonic()
        while True:
            await asyncio.sleep(_BATCH_SECONDS)
            changes = self._take_changes()
            if changes or time.monotonic() - written >= HEARTBEAT_SECONDS:
                written = time.monotonic()
                if not await writer.update(changes):
                    return

    def _take_changes(self) -> dict[bytes, bool]:
        return self.pool.take_hint_changes() if self.pool else {}


async def own_address(redis: Redis, family: socket.AddressFamily) -> str:
    """This host's address on the network that leads to Redis, which is the fleet's network."""
    async with redis.client() as connected:  # with Sentinel, only a connection knows the primary's host
        host = getattr(connected.connection, "host", "localhost")
    *_, address = (await asyncio.get_running_loop().getaddrinfo(host, 1, family=family))[0]
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(address)  # only looks the route up; nothing is sent
        return str(probe.getsockname()[0])
