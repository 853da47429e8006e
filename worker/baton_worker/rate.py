"""A worker's measure of its own speed, which routers use to predict how long a request will take there."""

from baton_shared import clock

_FORGET_SECONDS = 30.0
_DECAY = 0.8


class Rate:
    """A moving average of tokens per second.

    The average is forgotten when there has been no sample for a while. Otherwise one slow moment would make routers
    avoid this worker, and no later work would come to correct the figure.
    """

    def __init__(self) -> None:
        self._tokens = self._seconds = self._updated = 0.0

    def add(self, num_tokens: int, seconds: float) -> None:
        decay = _DECAY if self.value else 0.0
        self._tokens = self._tokens * decay + num_tokens
        self._seconds = self._seconds * decay + seconds
        self._updated = clock.now()

    @property
    def value(self) -> float | None:
        is_fresh = self._seconds > 0 and clock.now() - self._updated < _FORGET_SECONDS
        return self._tokens / self._seconds if is_fresh else None
