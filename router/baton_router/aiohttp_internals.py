"""The router's uses of aiohttp beyond its documented API. Check this file when aiohttp is upgraded."""

import asyncio
from collections.abc import Awaitable
from typing import cast

from aiohttp import web
from aiohttp.http import StreamWriter

_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


class EventStream(web.StreamResponse):
    """A response of server-sent events, on which writing and waiting for a slow client are separate steps.

    `StreamResponse.write` does both, so a timer that cancels it could interrupt the wait. See `wait_for_client`.
    """

    _send_headers_immediately = False  # the headers are sent in one packet with the first events

    def __init__(self, request: web.Request) -> None:
        super().__init__(headers=_HEADERS)
        self._stream_writer = cast(StreamWriter, request.writer)

    def write_without_waiting(self, events: bytes) -> Awaitable[None]:
        """Write to a prepared response, however full the connection's buffer is."""
        return self._stream_writer.write(events, drain=False)

    def is_buffer_full(self) -> bool:
        return self._stream_writer.protocol.writing_paused

    def num_unsent_bytes(self) -> int:
        transport = self._stream_writer.transport
        return transport.get_write_buffer_size() if transport else 0

    async def wait_for_client(self) -> None:
        """Wait until the buffer has room. Put no timer on this: once it is cancelled, aiohttp cancels the next wait."""
        await self._stream_writer.drain()


def open_transports(runner: web.BaseRunner) -> list[asyncio.Transport]:
    """Those of all connections. A handler forgets its transport when it closes it, so the handlers cannot tell."""
    assert runner.server
    return list(runner.server._connections.values())


async def close_connections(runner: web.BaseRunner) -> None:
    """Close idle connections at once, and each of the others when its current request has been answered."""
    assert runner.server
    runner.server.pre_shutdown()
    await runner.server.shutdown(None)
