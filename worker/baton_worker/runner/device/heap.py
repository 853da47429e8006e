"""Tells glibc's allocator, from which torch takes a host's tensors, that loading is over and steps begin."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3
_KEPT_BYTES = 64 * 2**20  # the size of one of a thread's heaps, none of which is then unmapped
_LARGEST_FROM_HEAP = 32 * 2**20  # the most that glibc allows


def settle_heap() -> None:
    """Give back the weights that packed ones replaced. From then on, keep what a step frees for the next step: fresh
    pages for each temporary tensor can double a step's time.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.malloc_trim(0)
        libc.mallopt(_M_MMAP_THRESHOLD, _LARGEST_FROM_HEAP)
        libc.mallopt(_M_TRIM_THRESHOLD, _KEPT_BYTES)
        libc.mallopt(_M_TOP_PAD, _KEPT_BYTES)
