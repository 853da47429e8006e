"""Measures and pauses the processes behind a side."""

import contextlib
from collections.abc import Iterable, Iterator

import psutil


def with_descendants(pids: Iterable[int]) -> set[psutil.Process]:
    roots = [psutil.Process(pid) for pid in pids]
    return {process for root in roots for process in (root, *root.children(recursive=True))}


def cpu_seconds(pids: Iterable[int]) -> float:
    return sum(times.user + times.system for times in map(psutil.Process.cpu_times, with_descendants(pids)))


def memory_mib(pids: Iterable[int]) -> float:
    """The resident memory of these processes. A shared page counts once, or on macOS not at all."""
    sizes = map(psutil.Process.memory_full_info, with_descendants(pids))
    return sum(getattr(size, "pss", size.uss) for size in sizes) / 2**20


@contextlib.contextmanager
def frozen(pids: Iterable[int]) -> Iterator[None]:
    """An idle server may still spin, which on few cores slows the one that is measured."""
    with contextlib.ExitStack() as thaw:
        for process in with_descendants(pids):
            process.suspend()
            thaw.callback(process.resume)
        yield
