"""A worker's Prometheus metrics."""

from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, ProcessCollector

from baton_shared.wire.messages import Status
from baton_shared.wire.signing import Reason

REGISTRY = CollectorRegistry()
ProcessCollector(registry=REGISTRY)


def _counter(name: str, help_text: str, *labels: str) -> Counter:
    return Counter(f"baton_worker_{name}", help_text, labels, registry=REGISTRY)


def _gauge(name: str, help_text: str, *labels: str) -> Gauge:
    return Gauge(f"baton_worker_{name}", help_text, labels, registry=REGISTRY)


COMPUTED_TOKENS = _counter("computed_tokens", "Tokens that went through the model.")
PULLED_BLOCKS = _counter("pulled_blocks", "Blocks that came from another worker.")
COPIED_BLOCKS = _counter("copied_blocks", "Those of them that were copied straight out of its memory.")
FAILED_PULLS = _counter("failed_pulls", "Pulls that ended early, so that the rest was recomputed.")
PREEMPTIONS = _counter("preemptions", "Sequences that gave up their blocks, for want of room or for another tenant.")
SIGNATURE_REFUSALS = _counter("signature_refusals", "Envelopes that were refused.", "reason")
for _reason in get_args(Reason):  # from zero, so that the first refusal shows as an increase
    SIGNATURE_REFUSALS.labels(_reason)
RENDER_MISMATCHES = _counter("render_mismatches", "Sampled requests that rendered differently here.")

SEQUENCES = _gauge("sequences", "Sequences on this worker.", "state")
QUEUED_TOKENS = _gauge("queued_tokens", "Tokens that are known and not yet computed.")
BLOCKS = _gauge("blocks", "The KV cache's blocks.", "state")
LEASES = _gauge("leases", "Hand-offs that wait for their puller.")


def observe(status: Status, num_leases: int) -> None:
    SEQUENCES.labels("running").set(status.running)
    SEQUENCES.labels("waiting").set(status.waiting)
    QUEUED_TOKENS.set(status.queued_tokens)
    for state in ("free", "cached", "active"):
        BLOCKS.labels(state).set(getattr(status.blocks, state))
    LEASES.set(num_leases)
