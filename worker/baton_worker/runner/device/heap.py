"""Tunes glibc's allocator, which supplies torch's CPU tensors, once the model is loaded."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3
# This is the size of one of a thread's heaps, so glibc never unmaps such a heap.
_KEPT_BYTES = 64 * 2**20
_LARGEST_FROM_HEAP = 32 * 2**20  # the most that glibc allows


def settle_heap() -> None:
    """Return the memory of the original weights to the system, and from now on keep memory that is freed.

    A step can then reuse what the last step freed. Getting fresh pages from the system for each temporary tensor can
    double the time of a step.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.malloc_trim(0)
        libc.mallopt(_M_MMAP_THRESHOLD, _LARGEST_FROM_HEAP)
        libc.mallopt(_M_TRIM_THRESHOLD, _KEPT_BYTES)
        libc.mallopt(_M_TOP_PAD, _KEPT_BYTES)
