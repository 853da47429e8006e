"""How long the router waits for a client. The wait for headers is bounded by `network.listening`."""

import asyncio

from aiohttp import web

from baton_router.aiohttp_internals import open_transports
from baton_router.intake import body
from baton_shared.errors import RequestError


async def receive_within(request: web.Request, timeout_seconds: float) -> bytes:
    """Read a request's body, unless the client takes too long to send it."""
    try:
        async with asyncio.timeout(timeout_seconds):
            return await body.receive(request)
    except TimeoutError as error:
        raise RequestError(
            f"The request body did not arrive within {timeout_seconds:g} s. Check its Content-Length, or raise the "
            "router's --client-timeout-seconds.",
            status=408,
        ) from error


async def keep_dropping_stalled_readers(runner: web.BaseRunner, timeout_seconds: float) -> None:
    """Drop each connection whose unsent bytes have not moved for `timeout_seconds`. This cancels its request.

    Looking at all connections now and then spares each write a timer. It also finds the connections that have been
    closed, which stay open for as long as they have unsent bytes.
    """
    num_checks = 5  # within one timeout
    stalls: dict[tuple[asyncio.Transport, int], int] = {}  # how many checks have seen a transport with this backlog
    while True:
        await asyncio.sleep(timeout_seconds / num_checks)
        backlogs = ((transport, transport.get_write_buffer_size()) for transport in open_transports(runner))
        stalls = {(transport, size): stalls.get((transport, size), 0) + 1 for transport, size in backlogs if size}
        for (transport, _), count in stalls.items():
            if count > num_checks:
                transport.abort()
