"""Tells the log when Redis goes out of reach, when the cause changes, and when it is back."""

import logging

log = logging.getLogger(__name__)


class Outage:
    def __init__(self, message: str) -> None:
        self._message = message
        self._causes: set[str] = set()

    @property
    def is_ongoing(self) -> bool:
        return bool(self._causes)

    def report(self, error: Exception) -> None:
        """Each cause is logged once in an outage."""
        cause = str(error).rpartition("of pipeline caused error: ")[2]  # redis-py puts the command's arguments first
        if cause not in self._causes:
            self._causes.add(cause)
            log.warning("%s: %s", self._message, cause)

    def end(self) -> None:
        if self._causes:
            log.info("Redis is reachable")
        self._causes.clear()
