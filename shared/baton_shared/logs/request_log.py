"""The one line that a router or a worker writes for each request. It is JSON, so no value can pose as another line."""

import logging
import os
import time
from contextlib import suppress
from functools import lru_cache

import msgspec

TIME_FORMAT = "%Y-%m-%d %H:%M:%S"

_log = logging.getLogger(__name__)
_STANDARD_ERROR = 2


def log_request(fields: dict[str, object]) -> None:
    """The line reads like those of `logging`, whose records and handlers would cost several times the write."""
    if _log.isEnabledFor(logging.INFO):
        with suppress(OSError):  # a log that nobody reads must not fail a request
            os.write(_STANDARD_ERROR, b"%b INFO request %b\n" % (_stamp(int(time.time())), msgspec.json.encode(fields)))


def milliseconds(seconds: float) -> float:
    return round(seconds * 10_000) / 10  # rounding to a number of digits goes through text


@lru_cache(maxsize=1)
def _stamp(second: int) -> bytes:
    return time.strftime(TIME_FORMAT, time.localtime(second)).encode()
