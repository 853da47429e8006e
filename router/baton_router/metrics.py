"""A router's Prometheus metrics. Every label has a few fixed values."""

import os
from functools import cache

from prometheus_client import REGISTRY, CollectorRegistry, Counter, Gauge, Histogram
from prometheus_client.multiprocess import MultiProcessCollector

from baton_router.settings import METRICS_VARIABLE

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120)

_REPLIES = Counter("baton_http_replies", "Replies of the public APIs. 499 is a hang-up.", ["route", "status"])
GUARD_REFUSALS = Counter("baton_guard_refusals", "Requests refused for their template controls.")
_PLACEMENTS = Counter(
    "baton_placements", "Requests placed, by whether their phases were on separate workers.", ["mode"]
)
FAILOVERS = Counter("baton_failovers", "Requests that were placed again because their worker was lost or failed.")
MOVES = Counter("baton_moves", "Requests that were placed again because they waited for room or outgrew their worker.")
READY_WORKERS = Gauge(
    "baton_ready_workers", "Workers that this router can place requests on.", ["phase"], multiprocess_mode="mostrecent"
)

PROMPT_TOKENS = Counter("baton_prompt_tokens", "Prompt tokens of requests that produced output.")
OUTPUT_TOKENS = Counter("baton_output_tokens", "Generated tokens, counted as they arrive.")
_CACHED_TOKENS = Counter("baton_cached_tokens", "Prompt tokens that no worker had to compute.", ["source"])
LOCAL_TOKENS, PEER_TOKENS = (_CACHED_TOKENS.labels(source) for source in ("local", "peer"))

FIRST_TOKEN = Histogram("baton_first_token_seconds", "From placing a request to its first token.", buckets=_SECONDS)
TOKEN_GAP = Histogram("baton_token_gap_seconds", "Between two tokens of a request, for one in eight.", buckets=_SECONDS)
_STAGE = Histogram("baton_stage_seconds", "A request's time in each stage.", ["stage"], buckets=_SECONDS)
STAGES = {stage: _STAGE.labels(stage) for stage in ("render", "queue", "context", "transfer", "generation")}

# Finding a series by its labels costs more than incrementing it, so the look-ups are cached.
replies = cache(_REPLIES.labels)
placements = cache(_PLACEMENTS.labels)


def registry() -> CollectorRegistry:
    """The metrics of the whole router, however many processes it has."""
    if METRICS_VARIABLE not in os.environ:
        return REGISTRY
    summed = CollectorRegistry()
    MultiProcessCollector(summed)  # type: ignore[no-untyped-call]
    return summed
