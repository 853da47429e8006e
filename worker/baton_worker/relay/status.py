"""What a worker tells its routers about its load."""

from baton_shared.messages import Status
from baton_worker.relay.admission import Admission


def status_of(admission: Admission) -> Status:
    engine, scheduler = admission.engine, admission.engine.scheduler
    unsubmitted = [request for request in engine.requests.values() if not request.sequences]
    return Status(
        state="draining" if admission.is_draining else "ready",
        running=len(scheduler.running),
        waiting=len(scheduler.waiting) + sum(len(request.choices) for request in unsubmitted),
        queued_tokens=scheduler.num_queued_tokens,
        blocks=scheduler.pool.counts(),
        compute_rate=engine.executor.rate.value,
        fetch_rate=engine.puller.rate.value,
    )
