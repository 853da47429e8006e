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
    """One like those that the fleet began with, on the device of which the `live` workers have taken least."""

    def neighbours(worker: WorkerSettings) -> list[WorkerSettings]:
        return [other for other in live.values() if other.device == worker.device]

    def taken_with(worker: WorkerSettings) -> Fraction:
        return sum((Fraction(1, each.device_sharers) for each in (worker, *neighbours(worker))), Fraction())

    first = list(plan.workers.values())
    like = min(first + [replace(first[0], device=device) for device in plan.spare_devices], key=taken_with)
    if taken_with(like) > _most_shares(like):
        raise StartupError(
            "There is no memory for another worker: the running ones have divided it between them. To leave room, "
            f"start the fleet with --device-sharers {len(neighbours(like)) + 1} or more, or with --kv-cache-tokens."
        )
    prefix = str(like.name).rpartition(like.role)[0]
    name = next(name for number in count(1) if (name := f"{prefix}{role}-{number}") not in live)
    return name, replace(like, role=role, name=name)


def _most_shares(worker: WorkerSettings) -> float:
    """How many times over a device's workers may take what was divided among them. A host's default leaves room."""
    if worker.simulate or worker.kv_cache_tokens:
        return math.inf
    return 1 if worker.memory_fraction or is_gpu(worker.device) else 1 / HOST_CACHE_SHARE
