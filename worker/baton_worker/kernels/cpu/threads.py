"""The kernels have no threads of their own. They borrow torch's, so that two pools never spin against each other."""

import ctypes

import torch

# Part of torch's stable C interface. A library's symbols include those of the libraries that it links.
_parallel_for = ctypes.CDLL(torch._C.__file__).torch_parallel_for
_parallel_for.argtypes = [ctypes.c_int64, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p]


def run_on_threads(function: int, argument: int, num_threads: int) -> None:
    """Call the C function at an address once on each thread, without the GIL."""
    if _parallel_for(0, num_threads, 1, function, argument):
        raise RuntimeError("torch could not start its threads.")
