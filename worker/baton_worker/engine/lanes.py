"""Runs slow work in threads, in such a way that one tenant's backlog does not delay another's."""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")

_NUM_THREADS = 8
_TURN_SECONDS = 0.002  # After this long, a lane hands in its results and goes to the back of the line for a thread.

_Job = tuple[Callable[[], Any], Callable[[Any], None]]


class Lanes:
    """Each tenant has a lane, whose jobs run one at a time and in order. The methods belong to the event loop."""

    def __init__(self, name: str, on_idle: Callable[[bytes], None] = lambda tenant: None) -> None:
        self.busy: dict[bytes, deque[_Job]] = {}
        self._threads = ThreadPoolExecutor(_NUM_THREADS, name)
        self._on_idle = on_idle

    def add(self, tenant: bytes, work: Callable[[], T], then: Callable[[T | Exception], None]) -> None:
        """Call `work` in a thread. Then call `then` on the event loop, with what it returned or raised."""
        if tenant in self.busy:
            self.busy[tenant].append((work, then))
        else:
            self.busy[tenant] = deque([(work, then)])
            self._begin_turn(tenant)

    async def run(self, tenant: bytes, work: Callable[[], T]) -> T:
        """If the caller is cancelled before the work has begun, it is skipped."""
        future: asyncio.Future[Any] = asyncio.get_running_loop().create_future()

        def settle(outcome: object) -> None:
            if not future.cancelled():
                future.set_result(outcome)

        self.add(tenant, lambda: None if future.cancelled() else work(), settle)
        outcome: T | Exception = await future
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def _begin_turn(self, tenant: bytes) -> None:
        self._threads.submit(self._take_turn, asyncio.get_running_loop(), tenant, self.busy[tenant])

    def _take_turn(self, loop: asyncio.AbstractEventLoop, tenant: bytes, jobs: deque[_Job]) -> None:
        outcomes: list[tuple[Callable[[Any], None], object]] = []
        deadline = time.perf_counter() + _TURN_SECONDS
        while jobs and time.perf_counter() < deadline:
            work, then = jobs.popleft()
            try:
                outcomes.append((then, work()))
            except Exception as error:
                outcomes.append((then, error))
            except BaseException as panic:  # This is how a library in Rust fails.
                outcomes.append((then, RuntimeError(panic)))
        loop.call_soon_threadsafe(self._end_turn, tenant, outcomes)

    def _end_turn(self, tenant: bytes, outcomes: list[tuple[Callable[[Any], None], object]]) -> None:
        while outcomes:  # The thread may still hold the list, so each result is taken out of it.
            then, outcome = outcomes.pop(0)
            then(outcome)
        if self.busy[tenant]:
            self._begin_turn(tenant)
        else:
            del self.busy[tenant]
            self._on_idle(tenant)
