"""Lends the cores of idle workers to the busy ones on the same host.

The workers of a `baton up` share one small file, in which each has a slot that says until when it counts as busy.
Before each step, a worker divides the host's cores by the number of busy workers, and uses that many threads.
"""

import fcntl
import mmap
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch

from baton_worker.cache.capacity import core_quota

_NUM_SLOTS = 256  # more than the workers that one host may have
_SLOT_BYTES = 8
# A worker counts as busy for this long after a step, since its next step has usually been scheduled already.
_BETWEEN_STEPS_SECONDS = 0.005
# A worker that dies in a step counts as busy until this long after the step began.
_LONGEST_STEP_SECONDS = 30.0


class SharedCores:
    def __init__(self, path: str, num_cores: int) -> None:
        self._num_cores = num_cores
        # The descriptor stays open, because closing it would release the lock on this worker's slot.
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        os.ftruncate(descriptor, _NUM_SLOTS * _SLOT_BYTES)
        self._busy_until = memoryview(mmap.mmap(descriptor, 0)).cast("d")
        self._slot = next(slot for slot in range(_NUM_SLOTS) if _try_to_lock(descriptor, slot))
        self._busy_until[self._slot] = 0.0

    @contextmanager
    def step(self) -> Iterator[None]:
        """A worker that wakes meanwhile competes for its cores until this step ends."""
        now = time.monotonic()
        self._busy_until[self._slot] = now + _LONGEST_STEP_SECONDS
        num_busy = sum(until > now for until in self._busy_until)
        if (num_threads := max(1, self._num_cores // num_busy)) != torch.get_num_threads():
            torch.set_num_threads(num_threads)
        try:
            yield
        finally:
            self._busy_until[self._slot] = time.monotonic() + _BETWEEN_STEPS_SECONDS


def _try_to_lock(descriptor: int, slot: int) -> bool:
    with suppress(BlockingIOError, PermissionError):
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, _SLOT_BYTES, slot * _SLOT_BYTES)
        return True
    return False


def count_cores() -> int:
    """The cores that this process may fill. Call it before torch's number of threads is changed."""
    return max(1, int(min(torch.get_num_threads(), core_quota())))
