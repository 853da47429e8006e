"""Decides which members a one-host fleet has, and with which settings. No I/O."""

import logging
import secrets
import sys
from collections.abc import Mapping
from itertools import cycle, islice
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from baton_deploy.cli.flags import as_variables, make_settings
from baton_deploy.processes.supervisor import Program
from baton_deploy.settings import UpSettings
from baton_router.settings import RouterSettings
from baton_shared.arithmetic import ceil_div
from baton_worker.settings import WorkerSettings

logger = logging.getLogger(__name__)

# -P keeps the current folder, and whatever modules lie in it, off the import path.
BATON = [sys.executable, "-P", "-m", "baton_deploy"]
# The weights may fill this much of a worker's share of a GPU. The rest is needed for activations and the KV cache.
_MAX_WEIGHT_SHARE = 0.75


class Gpus(Struct, frozen=True):
    total_bytes: list[int]  # the memory of each GPU of the host
    weight_bytes: int  # the size of the model's weights


class FleetPlan(Struct, frozen=True):
    router: RouterSettings
    workers: dict[str, WorkerSettings]  # by name
    spare_devices: list[str] = []  # devices without a worker, which `baton scale` can use
    made_admin_key: str | None = None  # the router's admin key, if the user gave none and so does not know it

    def programs(self, secret: str) -> list[Program]:
        """The router, then the workers. Settings are passed as variables; the flags only label workers in `ps`."""
        shared = {"BATON_SECRET": secret, "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
        router = Program(name="router", command=[*BATON, "router"], variables=shared | as_variables(self.router))
        return [router] + [
            Program(
                name=name,
                command=[*BATON, "worker", "--role", settings.role, "--name", name],
                variables=shared | as_variables(settings),
                may_drain=True,
            )
            for name, settings in self.workers.items()
        ]


def plan_fleet(up: UpSettings, values: Mapping[str, Any], gpus: Gpus | None = None) -> FleetPlan:
    """`values` are the settings that were given, for the router and the workers alike."""
    router = make_settings(RouterSettings, values)
    made_admin_key = None
    if router.needs_admin_key and not router.admin_key:  # the supervisor polls /admin/fleet
        made_admin_key = secrets.token_urlsafe()
        router = replace(router, admin_key=made_admin_key)
    worker = {**values, "port": 0}
    if "advertise" not in values:
        # No other host connects to these workers, so they listen on loopback.
        # They use no TLS there, because a public certificate would not name that address.
        worker = {field: value for field, value in worker.items() if field not in ("host", "tls_cert", "tls_key")}
    prefix = up.name or (up.redis and secrets.token_hex(3))
    common = make_settings(WorkerSettings, values)
    devices = _devices(common, gpus)
    members = [("context", number) for number in range(1, _num_context(up, values, common, gpus) + 1)]
    members += [("generation", number) for number in range(1, up.generation + 1)]
    taken = list(islice(cycle(devices), len(members)))
    workers = {}
    for (role, number), device in zip(members, taken, strict=True):
        name = f"{prefix}-{role}-{number}" if prefix else f"{role}-{number}"
        own = {"role": role, "name": name, "device": device, "device_sharers": up.device_sharers or taken.count(device)}
        workers[name] = make_settings(WorkerSettings, worker | own)
    return FleetPlan(router, workers, devices[len(members) :], made_admin_key)


def _devices(settings: WorkerSettings, gpus: Gpus | None) -> list[str]:
    """The devices that workers can be given. With tensor parallelism, each is the first GPU of a group."""
    if gpus is None or settings.device not in ("auto", "cuda"):
        return [settings.device]
    size = settings.tensor_parallel
    return [f"cuda:{first}" for first in range(0, len(gpus.total_bytes) - size + 1, size)] or [settings.device]


def _num_context(up: UpSettings, values: Mapping[str, Any], settings: WorkerSettings, gpus: Gpus | None) -> int:
    """How many context workers to run: none if the GPUs have no room for the default one's copy of the model.

    An explicit --context is always obeyed. If those workers do not fit, they fail at start-up and say so.
    """
    if gpus and gpus.total_bytes and "context" not in values:
        num_sharers = ceil_div(up.context + up.generation, len(_devices(settings, gpus)))
        room = _MAX_WEIGHT_SHARE * min(gpus.total_bytes) * settings.tensor_parallel
        if num_sharers > 1 and num_sharers * gpus.weight_bytes > room:
            logger.warning("The GPUs have no room for a context worker's copy of the model, so it is served unsplit.")
            return 0
    return up.context
