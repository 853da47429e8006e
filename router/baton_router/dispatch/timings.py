"""Records how long each stage of a request took and how it was placed, for the metrics and its log line."""

from baton_router import metrics
from baton_router.fleet.link import Link
from baton_router.placement.planner import Mode
from baton_router.placement.scoring import Placement
from baton_shared import clock
from baton_shared.logs.request_log import milliseconds
from baton_shared.wire.messages import Reuse

_GAP_SAMPLE = 8


class RequestTimings:
    def __init__(self, num_prompt_tokens: int) -> None:
        self.num_cached_tokens = self._num_prompt_tokens = num_prompt_tokens
        self._num_peer_tokens = self._num_output_tokens = self._num_failovers = self._num_moves = 0
        self._began = self._first_token = self._last_token = clock.now()
        self._stages = {"queue": 0.0, "context": 0.0, "transfer": 0.0, "generation": 0.0}
        self._placement: dict[str, object] = {}

    def placed(self, mode: Mode, placement: Placement[Link]) -> None:
        """`placement` is that of the worker which computes the prompt."""
        metrics.placements(mode).inc()
        self._placement = self._placement or {
            "mode": mode,
            "predicted_ms": milliseconds(placement.seconds),
            "matched_there": placement.num_local,
            "matched_in_fleet": self._num_prompt_tokens - placement.num_to_compute,
            "fetch_from": placement.source and placement.source.name,
        }

    def failed_over(self) -> None:
        self._num_failovers += 1
        metrics.FAILOVERS.inc()

    def moved(self) -> None:
        self._num_moves += 1
        metrics.MOVES.inc()

    def reused(self, reuse: Reuse) -> None:
        self.num_cached_tokens = min(self.num_cached_tokens, reuse.num_cached_tokens)
        self._stages["queue"] += reuse.queue_seconds
        self._stages["transfer"] += reuse.transfer_seconds
        if not self._num_output_tokens:  # This notice comes with the first token.
            self._num_peer_tokens = reuse.num_pulled_tokens
            self._first_token = clock.now()
            metrics.FIRST_TOKEN.observe(seconds := self._first_token - self._began)
            self._stages["context"] = max(0.0, seconds - reuse.queue_seconds - reuse.transfer_seconds)

    def token(self, num_in_choice: int) -> None:
        now = clock.now()
        if num_in_choice % _GAP_SAMPLE == 2:
            metrics.TOKEN_GAP.observe(now - self._last_token)
        self._last_token = now
        self._num_output_tokens += 1

    def close(self) -> None:
        if self._num_output_tokens:
            self._stages["generation"] = max(0.0, self._last_token - self._began - sum(self._stages.values()))
            for stage, seconds in self._stages.items():
                metrics.STAGES[stage].observe(seconds)
            self._num_peer_tokens = min(self._num_peer_tokens, self.num_cached_tokens)
            metrics.PROMPT_TOKENS.inc(self._num_prompt_tokens)
            metrics.LOCAL_TOKENS.inc(self.num_cached_tokens - self._num_peer_tokens)
            metrics.PEER_TOKENS.inc(self._num_peer_tokens)

    def fields(self) -> dict[str, object]:
        return {
            **{f"{stage}_ms": milliseconds(seconds) for stage, seconds in self._stages.items()},
            "prompt_tokens": self._num_prompt_tokens,
            "cached_tokens": self.num_cached_tokens if self._num_output_tokens else None,
            "peer_tokens": self._num_peer_tokens,
            "output_tokens": self._num_output_tokens,
            "failovers": self._num_failovers,
            "moves": self._num_moves,
            "placement": self._placement,
        }
