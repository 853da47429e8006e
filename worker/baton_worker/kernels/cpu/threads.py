"""Runs the kernels on torch's threads. With a second pool, idle threads of one would spin on the other's cores."""

import ctypes
import functools
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from baton_worker.kernels.torch_private import parallel_for

_Work = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)


def run_on_threads(function: object, argument: int, num_threads: int) -> None:
    """Call the C function at an address once on each thread, without the GIL."""
    if parallel_for(0, num_threads, 1, function, argument):
        raise RuntimeError("torch could not start its threads.")


@contextmanager
def pinned_threads() -> Iterator[None]:
    """Pin each of torch's threads to its own share of the cores.

    Otherwise Linux may wake two threads on one core and leave them there for seconds. The calling thread is pinned only
    inside the block, because any thread or process that it starts would inherit its affinity.
    """
    if (num_threads := torch.get_num_threads()) == 1 or sys.platform != "linux":
        yield
        return
    cores = frozenset(os.sched_getaffinity(0))
    os.sched_setaffinity(0, _pin_other_threads(cores, num_threads, threading.get_native_id()))
    # With more than two threads, OpenMP starts new ones whenever an op uses only some of them, and those would inherit
    # the caller's pinning. So the caller is only moved to its share, and is then released.
    if num_threads > 2:
        os.sched_setaffinity(0, cores)
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)


@functools.lru_cache(maxsize=1)
def _pin_other_threads(cores: frozenset[int], num_threads: int, caller: int) -> list[int]:
    """Pin the other threads of this caller's pool to their shares of the cores. Returns the caller's own share."""
    ordered = sorted(cores)
    shares = [ordered[thread % len(ordered) :: num_threads] for thread in range(num_threads)]
    move = _Work(lambda thread, *_: os.sched_setaffinity(0, shares[thread]) if thread else None)
    run_on_threads(move, 0, num_threads)
    return shares[0]
