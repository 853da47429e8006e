"""An asyncio event loop in virtual time. When nothing is ready to run, its clock jumps to the next timer."""

import asyncio
from collections import deque
from collections.abc import Callable, Coroutine
from contextvars import Context, copy_context
from heapq import heappop, heappush
from itertools import count
from typing import Any, TypeVar, TypeVarTuple

from baton_shared import clock

T = TypeVar("T")
Args = TypeVarTuple("Args")


class _Call:
    """A lighter `asyncio.Handle`. A replay makes millions of them."""

    __slots__ = ("args", "callback", "context", "is_cancelled")

    def __init__(self, callback: Callable[..., object], args: tuple[object, ...], context: Context | None) -> None:
        self.callback = callback
        self.args = args
        self.context = copy_context() if context is None else context
        self.is_cancelled = False

    def cancel(self) -> None:
        self.is_cancelled = True


class VirtualLoop(asyncio.BaseEventLoop):
    """It has no sockets and no threads, so the same program always runs in the same order."""

    def __init__(self) -> None:
        super().__init__()
        self._now = 0.0
        self._calls: deque[_Call] = deque()
        self._timers: list[tuple[float, int, _Call]] = []
        self._numbers = count()  # Timers that are due together fire in the order in which they were set.

    def time(self) -> float:
        return self._now

    def call_soon(self, callback: Callable[[*Args], object], *args: *Args, context: Context | None = None) -> Any:
        self._calls.append(call := _Call(callback, args, context))
        return call

    call_soon_threadsafe = call_soon

    def call_at(
        self, when: float, callback: Callable[[*Args], object], *args: *Args, context: Context | None = None
    ) -> Any:
        heappush(self._timers, (when, next(self._numbers), call := _Call(callback, args, context)))
        return call

    def call_later(
        self, delay: float, callback: Callable[[*Args], object], *args: *Args, context: Context | None = None
    ) -> Any:
        return self.call_at(self._now + delay, callback, *args, context=context)

    def _run_once(self) -> None:
        """`BaseEventLoop.run_forever` calls this until the loop is stopped."""
        calls = self._calls
        if not calls:
            if not self._timers:
                raise RuntimeError("Every task is waiting, and no timer is left to wake one.")
            when, _, call = heappop(self._timers)
            self._now = max(self._now, when)
            calls.append(call)
        while calls:
            call = calls.popleft()
            if not call.is_cancelled:
                call.context.run(call.callback, *call.args)


def run_in_virtual_time(main: Coroutine[Any, Any, T]) -> T:
    """Like `asyncio.run`. While it lasts, Baton's own measurements read the virtual clock too."""
    with asyncio.Runner(loop_factory=VirtualLoop) as runner, clock.replaced_by(runner.get_loop().time):
        return runner.run(main)
