"""`baton up`: a Redis, a router and workers on this host, from launch to the last process's exit."""

import asyncio
import json
import logging
import os
import secrets
import signal
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from huggingface_hub.utils.tqdm import disable_progress_bars

from baton_deploy.flags import make_settings
from baton_deploy.layout import Layout, lay_out
from baton_deploy.private_redis import private_redis
from baton_deploy.router_client import RouterClient, claim_port
from baton_deploy.settings import UpSettings
from baton_deploy.supervisor import Supervisor, supervise
from baton_router.settings import RouterSettings
from baton_shared.checkpoint import Checkpoint
from baton_worker.settings import WorkerSettings

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.05
_REMINDER_SECONDS = 15


def run(values: Mapping[str, Any]) -> None:
    launched = time.monotonic()
    # A download's threads would hold up a KeyboardInterrupt, and there is nothing to clean up yet.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    port = claim_port(make_settings(RouterSettings, values))
    checkpoint = _download(make_settings(WorkerSettings, values))
    # A snapshot's folder is named for its commit. Given that, the members agree on it and need not ask the hub again.
    revision = checkpoint.folder.name if checkpoint.hub_name else None
    asyncio.run(_run_fleet({**values, "port": port, "revision": revision}, launched))


def _download(settings: WorkerSettings) -> Checkpoint:
    """Fetch what the members will read, here, so that it is fetched once and its progress is seen."""
    with disable_progress_bars():  # of a few small files
        checkpoint = Checkpoint.open(settings.model, settings.revision)
    if checkpoint.hub_name and not settings.simulate and not _has_weights(checkpoint.folder):
        from baton_worker.runner.config import servable_config

        servable_config(checkpoint)  # refuses what it can before the download
        logger.info("Downloading the weights of %s.", settings.model)
        checkpoint.download_weights()
    return checkpoint


def _has_weights(folder: Path) -> bool:
    index = folder / "model.safetensors.index.json"
    files = set(json.loads(index.read_bytes())["weight_map"].values()) if index.is_file() else {"model.safetensors"}
    return all((folder / name).is_file() for name in files)


async def _run_fleet(values: dict[str, Any], launched: float) -> None:
    stop_requests: asyncio.Queue[signal.Signals] = asyncio.Queue()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop_requests.put_nowait, number)
    up = make_settings(UpSettings, values)
    scratch = Path(tempfile.mkdtemp(prefix="baton-"))  # open to its owner alone
    async with supervise(scratch) as supervisor:
        programs = []
        if not up.redis:
            redis, values["redis"] = private_redis(scratch)
            programs.append(redis)
            logger.info("The fleet's Redis is at %s.", values["redis"])
        layout = lay_out(up, values)
        programs += layout.programs(os.environ.get("BATON_SECRET") or secrets.token_urlsafe())
        logger.info("Starting %s.", ", ".join(program.name for program in programs))
        try:
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(supervisor.keep_running(program)) for program in programs]
                tasks.append(group.create_task(_announce(supervisor, layout, launched)))
                await _wait_for_stop(stop_requests, supervisor, layout)
                for task in tasks:
                    task.cancel()
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None  # the others are its consequences, or the same refusal again


async def _announce(supervisor: Supervisor, layout: Layout, launched: float) -> None:
    router = RouterClient(layout.router)
    reminded = time.monotonic()
    while not await asyncio.to_thread(router.is_ready, layout.workers):
        await asyncio.sleep(_POLL_SECONDS)
        if time.monotonic() - reminded > _REMINDER_SECONDS:
            reminded = time.monotonic()
            logger.info("Still starting, after %.0f s.", reminded - launched)
    supervisor.serving = True
    print(
        f"\nServing {layout.router.model} at {router.url} (ready in {time.monotonic() - launched:.1f} s). "
        f"Ctrl-C stops it. Try:\n\n  {router.curl_line()}\n",
        flush=True,
    )


async def _wait_for_stop(requests: asyncio.Queue[signal.Signals], supervisor: Supervisor, layout: Layout) -> None:
    """Return at once on SIGINT. On SIGTERM, drain first, unless a second signal comes."""
    if await requests.get() is signal.SIGTERM and supervisor.serving:
        logger.info("Draining. Another signal stops the fleet at once.")
        waits = [asyncio.create_task(_drain(supervisor, layout)), asyncio.create_task(requests.get())]
        await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)


async def _drain(supervisor: Supervisor, layout: Layout) -> None:
    # The router goes first, because the requests that it has admitted still need the workers.
    await supervisor.stop(["router"], signal.SIGTERM)
    await supervisor.stop(layout.workers, signal.SIGTERM)
