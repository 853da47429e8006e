"""The one line that a router or a worker writes for each request. It is JSON, so no value can pose as another line."""

import logging

import msgspec

_log = logging.getLogger(__name__)


def log_request(fields: dict[str, object]) -> None:
    _log.info("request %s", msgspec.json.encode(fields).decode())


def milliseconds(seconds: float) -> float:
    return round(seconds * 1000, 1)
