"""Runs a request's heavy work off the event loop, in threads that belong to its tenant.

With one pool for all, a tenant's backlog of large prompts would hold up everyone else's. With threads for each tenant,
a request waits only for its own tenant's work, and the operating system shares the cores between tenants.
"""

import asyncio
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

# Most of this work holds the GIL, so more threads would add memory and delay the event loop, and gain little speed.
THREADS_PER_TENANT = 2

_LONG_CALL_BYTES = 2**20
_BREAK_SECONDS = 0.002
_long_call_lock = threading.Lock()


async def run_in_thread(tenant: str, work: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """Call `work` in one of the tenant's threads. If the caller is cancelled before it has begun, it never runs."""
    return await asyncio.get_running_loop().run_in_executor(_pool_of(tenant), partial(work, *args, **kwargs))


def call_with_break(work: Callable[[bytes], T], data: bytes) -> T:
    """Call `work`, which holds the GIL until it has read all of `data`. If that is large, give the event loop a break.

    The event loop lets go of the GIL at each system call, and it makes several to pass one token on. Without the break,
    it could have to wait for another long call each time. The lock keeps other threads from filling the break with one.
    """
    if len(data) <= _LONG_CALL_BYTES:
        return work(data)
    with _long_call_lock:
        try:
            return work(data)
        finally:
            time.sleep(_BREAK_SECONDS)


@lru_cache(maxsize=256)  # the threads of a pool that is dropped from this cache finish their work and exit
def _pool_of(tenant: str) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(THREADS_PER_TENANT, thread_name_prefix="tenant")
