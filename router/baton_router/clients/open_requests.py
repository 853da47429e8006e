"""The requests that a router is serving. It can end them, and it bounds the memory that waits for slow clients."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from msgspec import Struct

from baton_shared.errors import RequestError

_CHECK_SECONDS = 0.1


class OpenRequest(Struct, eq=False):
    tenant: str
    key_digest: bytes  # of the key that it came with; empty on a router without keys
    task: "asyncio.Task[object]"
    ending: RequestError | None = None  # why the router has ended it

    def end(self, error: RequestError) -> None:
        """Cancel the request's task. Its handler finds `ending` set, and answers with that error."""
        if self.ending is None:
            self.ending = error
            self.task.cancel()


class _Wait(Struct):
    num_bytes: Callable[[], int]
    counts_from: float  # on the event loop's clock


class OpenRequests:
    def __init__(self, max_bytes_per_tenant: int) -> None:
        self.all: set[OpenRequest] = set()
        self._max_bytes_per_tenant = max_bytes_per_tenant
        self._waits: dict[OpenRequest, _Wait] = {}  # the oldest is first
        self._next_check: asyncio.TimerHandle | None = None

    async def end_all(self, error: RequestError, timeout_seconds: float) -> None:
        """End every request, and wait until the clients have been told."""
        for request in self.all:
            request.end(error)
        if self.all:
            await asyncio.wait([request.task for request in self.all], timeout=timeout_seconds)

    @contextmanager
    def waiting_for_client(
        self, request: OpenRequest, num_bytes: Callable[[], int], grace_seconds: float = 0
    ) -> Iterator[None]:
        """Count `num_bytes()` against the request's tenant, once this wait has lasted for `grace_seconds`."""
        loop = asyncio.get_running_loop()
        self._waits[request] = _Wait(num_bytes, loop.time() + grace_seconds)
        self._next_check = self._next_check or loop.call_later(_CHECK_SECONDS, self._check)
        try:
            yield
        finally:
            del self._waits[request]

    def _check(self) -> None:
        """End the newest waits of each tenant that is over its limit. Its oldest wait may be of any size."""
        loop = asyncio.get_running_loop()
        self._next_check = loop.call_later(_CHECK_SECONDS, self._check) if self._waits else None
        now = loop.time()
        held: Counter[str] = Counter()
        for request, wait in self._waits.items():
            if now < wait.counts_from:
                continue
            total = held[request.tenant] + wait.num_bytes()
            if held[request.tenant] and total > self._max_bytes_per_tenant:
                request.end(self._over_the_limit())
            else:
                held[request.tenant] = total

    def _over_the_limit(self) -> RequestError:
        return RequestError(
            f"This tenant's unfinished uploads and unread replies take more than {self._max_bytes_per_tenant} bytes. "
            "Send fewer at once, or raise the router's --tenant-buffer-bytes.",
            status=429,
        )
