import ctypes
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from baton_worker.kernels.cpu.threads import pinned_threads, run_on_threads


@pytest.mark.skipif(sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2, reason="needs Linux and two cores")
def test_threads_divide_the_cores_and_the_caller_gets_all_back():
    seen = {}

    @ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)
    def note(thread, *_):  # on the pool's threads this needs the GIL, so it also shows that the caller gave it up
        seen[thread] = os.sched_getaffinity(0)

    def run():
        torch.get_num_threads()  # or this thread's first parallel call would override the next line
        torch.set_num_threads(2)
        with pinned_threads():
            run_on_threads(ctypes.cast(note, ctypes.c_void_p).value, 0, 2)
        return os.sched_getaffinity(0)

    with ThreadPoolExecutor(1) as caller:
        afterwards = caller.submit(run).result()
    assert seen[0].isdisjoint(seen[1])
    assert seen[0] | seen[1] == afterwards == os.sched_getaffinity(0)
