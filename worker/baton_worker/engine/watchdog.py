"""What a worker measures about its own speed."""

import time

from baton_worker.engine.step import Step

_FORGET_SECONDS = 30.0
_DECAY = 0.8

MIN_STALL_SECONDS = 5.0
_FIRST_STEP_SECONDS = 300.0
_STALL_FACTOR = 5
_ATTENTION_TOKENS = 2048  # attending to about this many tokens costs as much as the rest of a token's work


class Rate:
    """Tokens a second, lately. It forgets, or one slow moment would keep away the work that could correct it."""

    def __init__(self) -> None:
        self._tokens = self._seconds = self._updated = 0.0

    def add(self, num_tokens: int, seconds: float) -> None:
        decay = _DECAY if self.value else 0.0
        self._tokens = self._tokens * decay + num_tokens
        self._seconds = self._seconds * decay + seconds
        self._updated = time.monotonic()

    @property
    def value(self) -> float | None:
        is_fresh = self._seconds > 0 and time.monotonic() - self._updated < _FORGET_SECONDS
        return self._tokens / self._seconds if is_fresh else None


class Watchdog:
    """Tells a step that hangs from one that is merely large, by the steps before it.

    It counts ticks and reads no clock, so time in which the whole process was suspended does not count.
    """

    def __init__(self) -> None:
        self._step: Step | None = None
        self._seconds = 0.0
        self._slowest = 0.0
        self._largest = 0.0

    def begin(self, step: Step) -> None:
        self._step, self._seconds = step, 0.0

    def end(self, seconds: float) -> None:
        if not self.is_stalled:
            self._slowest = max(self._slowest, min(seconds, self._seconds + 1))
            self._largest = max(self._largest, self._work())
        self._step = None

    def tick(self, seconds: float) -> None:
        self._seconds += seconds

    @property
    def is_stalled(self) -> bool:
        if self._step is None or self._seconds < MIN_STALL_SECONDS:
            return False
        if not self._largest:
            return self._seconds > _FIRST_STEP_SECONDS
        return self._seconds > _STALL_FACTOR * self._slowest * max(1.0, self._work() / self._largest)

    def _work(self) -> float:
        spans = self._step.spans if self._step else []
        return sum(len(span.token_ids) * (1 + span.start / _ATTENTION_TOKENS) for span in spans)
