"""Notices a step that hangs, so that routers move their requests off this worker."""

from baton_worker.engine.step import Step

MIN_STALL_SECONDS = 5.0
_FIRST_STEP_SECONDS = 300.0
_STALL_FACTOR = 5
_ATTENTION_TOKENS = 2048  # Attending to about this many tokens costs as much as the rest of a token's work.


class Watchdog:
    """Compares a step with the earlier ones, to tell whether it hangs or is merely large.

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
