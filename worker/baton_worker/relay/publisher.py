"""Publishes a worker's registration and cached blocks to Redis, and writes them again if Redis loses them."""

import asyncio
import logging
import socket
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

from redis.asyncio import Redis
from redis.exceptions import RedisError

from baton_shared.table import HEARTBEAT_SECONDS, TableWriter
from baton_worker.cache.pool import Pool

log = logging.getLogger(__name__)

_BATCH_SECONDS = 0.05  # changes are gathered for this long, which bounds a worker's load on Redis
_RETRY_SECONDS = 0.25


class Publisher:
    def __init__(self, make_writer: Callable[[], Awaitable[TableWriter]]) -> None:
        self.pool: Pool | None = None  # set once the model is loaded
        self._make_writer = make_writer

    async def run(self) -> None:
        writer = None
        is_reachable = True
        try:
            while True:
                try:
                    writer = writer or await self._make_writer()
                    self._take_changes()
                    await writer.rewrite(self.pool.hints() if self.pool else [])
                    if not is_reachable:
                        log.info("Redis is reachable")
                    is_reachable = True
                    await self._keep_updating(writer)
                except (RedisError, OSError) as error:
                    if is_reachable:
                        log.warning("Waiting for Redis: %s", error)
                    is_reachable = False
                    await asyncio.sleep(_RETRY_SECONDS)
        finally:
            if writer and is_reachable:
                with suppress(RedisError):
                    await writer.withdraw()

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
    host = redis.connection_pool.connection_kwargs.get("host", "localhost")
    *_, address = (await asyncio.get_running_loop().getaddrinfo(host, 1, family=family))[0]
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(address)  # only looks the route up; nothing is sent
        return str(probe.getsockname()[0])
