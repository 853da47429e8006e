"""Decides the name and the device of a worker that joins a running one-host fleet. No I/O."""

import math
from collections.abc import Mapping
from fractions import Fraction
from itertools import count

from msgspec.structs import replace

from baton_deploy.up.plan import FleetPlan
from baton_shared.errors import StartupError
from baton_shared.messages import Role
from baton_worker.gpus import is_gpu
from baton_worker.settings import HOST_CACHE_SHARE, WorkerSettings


def next_worker(plan: FleetPlan, role: Role, live: Mapping[str, WorkerSettings]) -> tuple[str, WorkerSettings]:
    """The name and settings of a new worker. It copies one of the first workers, on the least used device."""

    def neighbours(worker: WorkerSettings) -> list[WorkerSettings]:
        return [other for other in live.values() if other.device == worker.device]

    def shares_used_with(worker: WorkerSettings) -> Fraction:
        return sum((Fraction(1, each.device_sharers) for each in (worker, *neighbours(worker))), Fraction())

    first = list(plan.workers.values())
    original = min(first + [replace(first[0], device=device) for device in plan.spare_devices], key=shares_used_with)
    if shares_used_with(original) > _max_shares(original):
        raise StartupError(
            "There is no memory for another worker: the running ones have divided it between them. To leave room, "
            f"start the fleet with --device-sharers {len(neighbours(original)) + 1} or more, or with --kv-cache-tokens."
        )
    prefix = str(original.name).rpartition(original.role)[0]
    name = next(name for number in count(1) if (name := f"{prefix}{role}-{number}") not in live)
    return name, replace(original, role=role, name=name)


def _max_shares(worker: WorkerSettings) -> float:
    """The limit on the sum of the memory shares of a device's workers, each of which is 1 / `device_sharers`.

    It is usually 1. On a CPU the default caches take only a part of the memory, so the sum may be higher.
    Workers that are simulated or have a fixed cache size take no share, so they have no limit.
    """
    if worker.simulate or worker.kv_cache_tokens:
        return math.inf
    return 1 if worker.memory_fraction or is_gpu(worker.device) else 1 / HOST_CACHE_SHARE
