"""`baton router --processes N`: runs N routers that accept connections on one socket and report combined metrics."""

import asyncio
import signal
import socket
import tempfile
from asyncio import FIRST_COMPLETED
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from baton_deploy.cli.flags import as_variables
from baton_deploy.client.router_client import RouterClient, RouterError
from baton_deploy.processes.own_router import client_of, listen
from baton_deploy.processes.supervisor import Child, Program, stop, stop_signals, supervise
from baton_deploy.up.plan import BATON
from baton_router.settings import LISTENER_VARIABLE, METRICS_VARIABLE, RouterSettings
from baton_shared.checkpoint import Checkpoint
from baton_shared.errors import StartupError

_POLL_SECONDS = 0.05


async def run(settings: RouterSettings) -> None:
    """Return at once on SIGINT. On SIGTERM, drain first, unless SIGINT follows."""
    # A process that is restarted must load the same files, so the revision is pinned to a commit.
    settings = replace(settings, revision=Checkpoint.open(settings.model, settings.revision).commit)
    stop_requests = stop_signals()
    # This process owns the socket, so if a router dies, the others accept the connections that were waiting.
    with listen(settings) as listener:
        settings = replace(settings, port=listener.getsockname()[1])
        scratch = Path(tempfile.mkdtemp(prefix="baton-"))
        async with supervise(scratch) as supervisor:
            children = supervisor.start(_programs(settings, listener, scratch))
            stop_request = asyncio.create_task(stop_requests.get())
            start = asyncio.create_task(_await_start(client_of(settings, None), children))
            await asyncio.wait([stop_request, *(child.ending for child in children)], return_when=FIRST_COMPLETED)
            start.cancel()
            if not stop_request.done():
                raise StartupError(next(child.ending.result() for child in children if child.has_ended))
            if stop_request.result() is signal.SIGTERM:
                listener.close()  # the port refuses connections once each process has closed its copy too
                waits = [stop(children, signal.SIGTERM), _await_interrupt(stop_requests)]
                await asyncio.wait(map(asyncio.create_task, waits), return_when=FIRST_COMPLETED)


def _programs(settings: RouterSettings, listener: socket.socket, scratch: Path) -> list[Program]:
    variables = as_variables(replace(settings, processes=1)) | {
        "BATON_CONFIG": "",  # the file must not fill in the settings that are left unset
        LISTENER_VARIABLE: str(listener.fileno()),
        METRICS_VARIABLE: str(scratch),
    }
    return [
        Program(name=f"process-{number}", command=[*BATON, "router"], variables=variables, files=[listener.fileno()])
        for number in range(1, settings.processes + 1)
    ]


async def _await_start(router: RouterClient, children: list[Child]) -> None:
    """Waits until one process answers. That proves the settings of all, so any later exit is a crash to restart."""
    while True:
        with suppress(RouterError):
            await asyncio.to_thread(router.ask, "/health")
            break
        await asyncio.sleep(_POLL_SECONDS)
    for child in children:
        child.has_served = True


async def _await_interrupt(stop_requests: asyncio.Queue[signal.Signals]) -> None:
    while await stop_requests.get() is not signal.SIGINT:
        pass
