"""What a worker tells its routers about itself: what it can serve, its load, and which requests wait for room."""

from collections.abc import Iterable

from baton_shared.wire.capabilities import CAPABILITIES
from baton_shared.wire.messages import Serving, Status
from baton_worker.engine.loop import Engine
from baton_worker.engine.request import EngineRequest
from baton_worker.engine.sequence import SequenceStatus
from baton_worker.relay.admission import Admission
from baton_worker.settings import WorkerSettings

_PATIENCE_SECONDS = 0.5  # A shorter wait is not worth a move.
_REPORTS_PER_TICK = 4  # Each makes the router place the request again, which in an overloaded fleet is in vain.


def serving_of(engine: Engine, settings: WorkerSettings, since: float) -> Serving:
    runner = engine.runner
    return Serving(
        engine.format,
        runner.max_model_len,
        engine.leases.seconds,
        capabilities=CAPABILITIES,
        version_of=settings.version_of,
        since=since,
        max_running=min(settings.max_running, settings.step_budget),
        layer_kinds=tuple(
            (kind.num_pages, kind.peak_blocks(runner.max_model_len, settings.step_budget)) for kind in runner.kinds
        ),
    )


def status_of(admission: Admission, serving: Serving) -> Status:
    engine, scheduler = admission.engine, admission.engine.scheduler
    unsubmitted = engine.unsubmitted
    unsubmitted_lengths = [request.start.num_prompt_tokens for request in unsubmitted]
    return Status(
        state="draining" if admission.is_draining else "ready",
        running=len(scheduler.running),
        waiting=len(scheduler.waiting) + sum(len(request.choices) for request in unsubmitted),
        queued_tokens=scheduler.num_queued_tokens,
        blocks=scheduler.pool.counts(),
        compute_rate=engine.executor.rate.value,
        fetch_rate=engine.puller.rate.value,
        context_tokens=scheduler.num_context_tokens + sum(unsubmitted_lengths),
        wanted_blocks=scheduler.num_pages_wanted + sum(map(serving.pages_for, unsubmitted_lengths)),
    )


class WaitingRequests:
    """Finds the requests that have waited for room so long that their routers should look for another worker."""

    def __init__(self) -> None:
        self._seconds: dict[EngineRequest, float] = {}  # How long each has waited since it was last reported.

    def tick(self, engine: Engine, seconds: float) -> Iterable[EngineRequest]:
        """Returns those to report now."""
        requests = engine.requests.values() if engine.scheduler.waiting else ()
        waited = {request: self._seconds.get(request, 0.0) + seconds for request in requests if _lacks_room(request)}
        overdue = [request for request in waited if waited[request] >= _PATIENCE_SECONDS]
        reported = sorted(overdue, key=waited.__getitem__, reverse=True)[:_REPORTS_PER_TICK]
        self._seconds = waited | dict.fromkeys(reported, 0.0)
        return reported


def _lacks_room(request: EngineRequest) -> bool:
    """Whether none of its choices runs, and it is not because another request is computing their prompt."""
    sequences = request.sequences.values()
    return bool(sequences) and all(each.status is SequenceStatus.WAITING and not each.leader for each in sequences)
