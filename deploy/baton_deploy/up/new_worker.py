"""Decides the name and the device of a worker that joins a running one-host fleet. No I/O."""

import math
from collections.abc import Mapping
from fractions import Fraction
from itertools import count

from msgspec.structs import replace

from baton_deploy.up.plan import FleetPlan
from baton_shared.errors import StartupError
from baton_shared.wire.messages import Role
from baton_worker.gpus import is_gpu
from baton_worker.settings import HOST_CACHE_SHARE, WorkerSettings

_MAX_PART_OF_THE_REST = Fraction(1, 3)


def next_worker(plan: FleetPlan, role: Role, live: Mapping[str, WorkerSettings]) -> tuple[str, WorkerSettings]:
    """The name and settings of a new worker. It copies one of the first workers, on the least used device."""

    def neighbours(worker: WorkerSettings) -> list[WorkerSettings]:
        return [other for other in live.values() if other.device == worker.device]

    def shares_used_with(worker: WorkerSettings) -> Fraction:
        return _shares_of([worker, *neighbours(worker)])

    first = list(plan.workers.values())
    original = min(first + [replace(first[0], device=device) for device in plan.spare_devices], key=shares_used_with)
    sharers = _sharers_for(original, neighbours(original))
    prefix = str(original.name).rpartition(original.role)[0]
    name = next(name for number in count(1) if (name := f"{prefix}{role}-{number}") not in live)
    return name, replace(original, role=role, name=name, device_sharers=sharers)


def _sharers_for(worker: WorkerSettings, neighbours: list[WorkerSettings]) -> int:
    """The `device_sharers` of a new worker, such that no memory is promised twice."""
    if worker.simulate or worker.kv_cache_tokens:  # it takes no share
        return worker.device_sharers
    if worker.memory_fraction or is_gpu(worker.device):
        if _shares_of([worker, *neighbours]) > 1:
            raise StartupError(
                "There is no memory for another worker: the running ones have divided it between them. To leave room, "
                f"start the fleet with --device-sharers {len(neighbours) + 1} or more, or with --kv-cache-tokens."
            )
        return worker.device_sharers
    # The default caches of a CPU leave a part of the memory free. New workers take less and less of what remains.
    shares_left = 1 / Fraction(str(HOST_CACHE_SHARE)) - _shares_of(neighbours)
    return max(worker.device_sharers, math.ceil(1 / (shares_left * _MAX_PART_OF_THE_REST)))


def _shares_of(workers: list[WorkerSettings]) -> Fraction:
    return sum((Fraction(1, worker.device_sharers) for worker in workers), Fraction())
