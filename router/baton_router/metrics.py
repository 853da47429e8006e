"""A router's Prometheus metrics about its jobs."""

from prometheus_client import Counter, Histogram

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120)

FIRST_TOKEN = Histogram("baton_first_token_seconds", "From placing a job to its first token.", buckets=_SECONDS)
PROMPT_TOKENS = Counter("baton_prompt_tokens", "Prompt tokens of jobs that produced output.")
CACHED_TOKENS = Counter("baton_cached_tokens", "Prompt tokens that no worker had to compute.")
OUTPUT_TOKENS = Counter("baton_output_tokens", "Generated tokens.")
PLACEMENTS = Counter("baton_placements", "Jobs placed, by whether their phases were on separate workers.", ["mode"])
FAILOVERS = Counter("baton_failovers", "Jobs that were placed again because their worker was lost or failed.")
