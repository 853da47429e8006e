"""How a member of the fleet listens, dials and stops."""

import asyncio
import os
import resource
import signal
import socket
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any

import aiohttp
from aiohttp import web

from baton_shared.errors import StartupError
from baton_shared.settings import MemberSettings

_BACKLOG = 4096
_IDLE_SECONDS = 75.0


@asynccontextmanager
async def listening(
    app: web.Application,
    settings: MemberSettings,
    port: int,
    listener: socket.socket | None = None,
    idle_seconds: float = _IDLE_SECONDS,
) -> AsyncIterator[web.AppRunner]:
    """Serve `app`, on `listener` if the port is already open.

    A connection is closed if `idle_seconds` pass before the headers of its first or next request are complete.
    A handler is cancelled when its client hangs up. All handlers are cancelled when this context ends.
    """
    runner = web.AppRunner(
        app, access_log=None, handler_cancellation=True, shutdown_timeout=0.1, keepalive_timeout=idle_seconds
    )
    await runner.setup()
    try:
        tls = _server_tls(settings)
        try:
            if listener:
                await web.SockSite(runner, listener, ssl_context=tls, backlog=_BACKLOG).start()
            else:
                await web.TCPSite(runner, settings.host, port, ssl_context=tls, backlog=_BACKLOG).start()
        except OSError as error:
            cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
            raise StartupError(
                f"Cannot listen on {settings.host} port {port}: {cause}. Choose another --port or --host."
            ) from error
        yield runner
    finally:
        await runner.cleanup()


def allow_many_connections() -> None:
    """Raise the limit on open files, which often starts at 1,024. Each connection takes one."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):  # a sandbox may forbid it
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def base_url(settings: MemberSettings, host: str, runner: web.AppRunner) -> str:
    scheme = "https" if settings.tls_cert else "http"
    return f"{scheme}://{f'[{host}]' if ':' in host else host}:{runner.addresses[0][1]}"


def dialler(settings: MemberSettings) -> aiohttp.ClientSession:
    """A client for reaching workers."""
    connector = aiohttp.TCPConnector(limit=0, ssl=trusting(settings.tls_ca))
    return aiohttp.ClientSession(connector=connector, read_bufsize=2**22)


def trusting(tls_ca: str | None) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=tls_ca)
    except OSError as error:
        raise StartupError(f"--tls-ca {tls_ca} is not a readable PEM file: {error}") from error


def _server_tls(settings: MemberSettings) -> ssl.SSLContext | None:
    if not settings.tls_cert:
        if settings.tls_key:
            raise StartupError("--tls-key needs --tls-cert.")
        return None
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        tls.load_cert_chain(settings.tls_cert, settings.tls_key)
    except OSError as error:
        raise StartupError(f"--tls-cert and --tls-key must be a readable PEM certificate and key: {error}") from error
    return tls


async def run_until_stopped(
    duties: Sequence[Awaitable[None]], drain: Callable[[], Awaitable[None]], drain_seconds: float
) -> None:
    """Run `duties` until a signal comes. After SIGTERM, `drain` gets `drain_seconds` first. SIGINT stops at once."""
    loop = asyncio.get_running_loop()
    terminated, interrupted = asyncio.Event(), asyncio.Event()
    loop.add_signal_handler(signal.SIGTERM, terminated.set)
    loop.add_signal_handler(signal.SIGINT, interrupted.set)

    async def drain_when_told() -> None:
        await terminated.wait()
        await asyncio.wait([asyncio.ensure_future(drain())], timeout=drain_seconds)

    tasks = [asyncio.ensure_future(duty) for duty in (*duties, drain_when_told(), interrupted.wait())]
    done, pending = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    await cancel(pending)
    for task in done:
        task.result()


async def cancel(tasks: Collection[asyncio.Future[Any]]) -> None:
    while tasks:  # Python 3.11's `wait_for`, which redis uses, can swallow a cancellation
        for task in tasks:
            task.cancel()
        _, tasks = await asyncio.wait(tasks, timeout=1)
