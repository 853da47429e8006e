"""`baton up`: a Redis, a router and workers on this host, from launch to the last process's exit."""

import asyncio
import logging
import os
import secrets
import signal
import tempfile
import time
from asyncio import FIRST_COMPLETED
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

from huggingface_hub.utils.tqdm import disable_progress_bars

from baton_deploy.cli.flags import make_settings
from baton_deploy.processes.own_router import claim_port, curl_line
from baton_deploy.processes.supervisor import Program, stop_signals, supervise
from baton_deploy.settings import UpSettings
from baton_deploy.up.local_fleet import LocalFleet
from baton_deploy.up.plan import Gpus, plan_fleet
from baton_deploy.up.private_redis import private_redis
from baton_router.admin.scaling import SOCKET_VARIABLE
from baton_router.settings import RouterSettings
from baton_shared.checkpoint import Checkpoint
from baton_worker.gpus import is_gpu
from baton_worker.settings import CORES_VARIABLE, WorkerSettings

logger = logging.getLogger(__name__)

_REMINDER_SECONDS = 15


def run(values: Mapping[str, Any]) -> None:
    launched = time.monotonic()
    # Let Ctrl-C end the process at once. There is nothing to clean up yet, and a KeyboardInterrupt would have to wait
    # for the download's threads.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    port = claim_port(make_settings(RouterSettings, values))
    settings = make_settings(WorkerSettings, values)
    checkpoint = _download(settings)
    resolved = {**values, "port": port, "revision": checkpoint.commit}
    asyncio.run(_run_fleet(resolved, _gpus(settings, checkpoint), launched))


def _download(settings: WorkerSettings) -> Checkpoint:
    """Downloads the model before any child starts, so that it is downloaded once and the user sees the progress."""
    with disable_progress_bars():  # these are only a few small files
        checkpoint = Checkpoint.open(settings.model, settings.revision)
    if checkpoint.hub_name and not (settings.simulate or settings.random_weights or checkpoint.has_weights):
        from baton_worker.runner.loading.config import servable_config

        servable_config(checkpoint)  # refuses an unsupported model before the long download
        logger.info("Downloading the weights of %s.", settings.model)
        checkpoint.download_weights()
    return checkpoint


def _gpus(settings: WorkerSettings, checkpoint: Checkpoint) -> Gpus | None:
    if settings.simulate or not is_gpu(settings.device):
        return None
    from baton_worker.runner.device import survey  # imports torch

    return Gpus(survey.gpu_bytes(), survey.weight_bytes(checkpoint, settings.dtype))


async def _run_fleet(values: dict[str, Any], gpus: Gpus | None, launched: float) -> None:
    stop_requests = stop_signals()
    up = make_settings(UpSettings, values)
    scratch = Path(tempfile.mkdtemp(prefix="baton-"))  # open to its owner alone
    async with supervise(scratch) as supervisor:
        others = []
        if not up.redis:
            redis, values["redis"] = private_redis(scratch)
            others.append(redis)
            logger.info("The fleet's Redis is at %s.", values["redis"])
        plan = plan_fleet(up, values, gpus)
        fleet = LocalFleet(supervisor, plan, os.environ.get("BATON_SECRET") or secrets.token_urlsafe())
        socket = str(scratch / "up.sock")
        # Children get every setting as a variable, and the file must not fill in those that are left unset.
        os.environ.update({SOCKET_VARIABLE: socket, "BATON_CONFIG": ""})
        if not gpus and "threads" not in values:
            os.environ[CORES_VARIABLE] = str(scratch / "cores")
        with closing(await asyncio.start_unix_server(fleet.accept_scale_request, socket)):
            await _serve(fleet, others, plan.router, stop_requests, launched)


async def _serve(
    fleet: LocalFleet,
    others: list[Program],
    router: RouterSettings,
    stop_requests: asyncio.Queue[signal.Signals],
    launched: float,
) -> None:
    """Return at once on SIGINT. On SIGTERM, drain first, unless a second signal comes."""
    launch, stop_request = asyncio.create_task(fleet.launch(others)), asyncio.create_task(stop_requests.get())
    while not (await asyncio.wait([launch, stop_request], timeout=_REMINDER_SECONDS, return_when=FIRST_COMPLETED))[0]:
        logger.info("Still starting, after %.0f s.", time.monotonic() - launched)
    if launch.cancel():
        return
    launch.result()
    print(
        f"\nServing {router.model} at {fleet.router.url} (ready in {time.monotonic() - launched:.1f} s). "
        f"Ctrl-C stops it. Open it in a browser, or try:\n\n  {await asyncio.to_thread(curl_line, router)}\n",
        flush=True,
    )
    if await stop_request is signal.SIGTERM:
        logger.info("Draining. Another signal stops the fleet at once.")
        waits = [asyncio.create_task(fleet.drain()), asyncio.create_task(stop_requests.get())]
        await asyncio.wait(waits, return_when=FIRST_COMPLETED)
