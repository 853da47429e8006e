"""The kernels have no threads of their own. They borrow torch's, so that two pools never spin against each other."""

import ctypes
import functools
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

_Work = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)
# Part of torch's stable C interface. A library's symbols include those of the libraries that it links.
_parallel_for = ctypes.CDLL(torch._C.__file__).torch_parallel_for
_parallel_for.argtypes = [ctypes.c_int64, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p]


def run_on_threads(function: object, argument: int, num_threads: int) -> None:
    """Call the C function at an address once on each thread, without the GIL."""
    if _parallel_for(0, num_threads, 1, function, argument):
        raise RuntimeError("torch could not start its threads.")


@contextmanager
def keeping_apart() -> Iterator[None]:
    """Linux may wake two threads on one core and leave them there for seconds, so each gets a share of the cores to
    itself. The caller keeps to its share only meanwhile, since whatever it starts would inherit that.
    """
    if (num_threads := torch.get_num_threads()) == 1 or sys.platform != "linux":
        yield
        return
    cores = frozenset(os.sched_getaffinity(0))
    os.sched_setaffinity(0, _divide(cores, num_threads, threading.get_native_id()))
    if num_threads > 2:  # OpenMP replaces threads whenever an op takes only some, so the caller is just moved there
        os.sched_setaffinity(0, cores)
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)


@functools.lru_cache(maxsize=1)
def _divide(cores: frozenset[int], num_threads: int, caller: int) -> list[int]:
    """Move the other threads of this caller's pool to their shares, and give the caller's."""
    ordered = sorted(cores)
    shares = [ordered[thread % len(ordered) :: num_threads] for thread in range(num_threads)]
    move = _Work(lambda thread, *_: os.sched_setaffinity(0, shares[thread]) if thread else None)
    run_on_threads(move, 0, num_threads)
    return shares[0]
