"""The clock that durations and rates are measured with. A replay of a trace puts a virtual clock in its place.

Call it as `clock.now()`, and do not import `now` by name. The event loop's own clock would not do, because uvloop
rounds it to milliseconds.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

now: Callable[[], float] = time.perf_counter


@contextmanager
def replaced_by(other: Callable[[], float]) -> Iterator[None]:
    global now
    previous, now = now, other
    try:
        yield
    finally:
        now = previous
