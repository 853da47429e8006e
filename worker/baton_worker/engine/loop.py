"""The engine's loop: schedule a step, run it, record its results, and send the new tokens to the routers."""

import asyncio
import logging
from concurrent.futures import Executor
from contextlib import suppress

from baton_shared import clock
from baton_shared.errors import RequestError
from baton_shared.wire.messages import CacheFormat, Failed, Source, StartRequest
from baton_worker import metrics
from baton_worker.cache.pool import Pool
from baton_worker.cache.prompt import Prompt
from baton_worker.engine.executor import StepExecutor
from baton_worker.engine.masks import Masks
from baton_worker.engine.request import EngineRequest
from baton_worker.engine.scheduler import Plan, Scheduler
from baton_worker.engine.sequence import Sequence, SequenceStatus
from baton_worker.engine.step import Result, Runner
from baton_worker.relay.outbox import Outbox
from baton_worker.settings import WorkerSettings
from baton_worker.transfer.leases import GRACE_SECONDS, Leases
from baton_worker.transfer.provider import BlockProvider
from baton_worker.transfer.puller import BlockPuller
from baton_worker.transfer.tcp import Transport

log = logging.getLogger(__name__)

# This many failures in a row point to a broken device, not to a bad request. The worker then exits, to be restarted.
MAX_FAILED_STEPS = 10


class Engine:
    """All of its state belongs to the event loop. Only `Runner.run` and the masks happen in other threads."""

    def __init__(self, runner: Runner, thread: Executor, peers: Transport, settings: WorkerSettings) -> None:
        self.runner = runner
        epochs = runner.shared.epochs if runner.shared else None
        self.scheduler = Scheduler(Pool(runner.kinds, runner.num_pages, epochs), settings)
        self.requests: dict[str, EngineRequest] = {}
        self.unsubmitted: set[EngineRequest] = set()  # Those of them that the scheduler does not have yet.
        block_bytes = tuple(runner.block_bytes(kind) for kind in range(len(runner.kinds)))
        self.format = CacheFormat(runner.weights, runner.dtype, runner.kinds[0].block_size, block_bytes)
        self.puller = BlockPuller(runner, self.scheduler, peers, self.format)
        self.provider = BlockProvider(runner, self.scheduler, self.requests)
        self.executor = StepExecutor(runner, thread)
        self._num_failed_steps = 0
        self._has_work = asyncio.Event()
        self.leases = Leases(settings.lease_seconds, self._has_work.set)
        self.masks = Masks(self._has_work.set, self.fail)
        self._pulls: dict[Sequence, asyncio.Task[None]] = {}

    def admit(self, start: StartRequest, outbox: Outbox) -> EngineRequest:
        request = self.requests[start.request_id] = EngineRequest(start, outbox)
        self.unsubmitted.add(request)
        return request

    def prefetch(self, request: EngineRequest, source: Source, awaited: str) -> None:
        if request.may_commit and not request.prefetch:
            request.prefetch = asyncio.create_task(self.puller.prefetch(source, request.start, awaited))

    def submit(
        self, request: EngineRequest, outputs: dict[int, list[int]], source: Source | None, num_at_source: int | None
    ) -> None:
        """Give the scheduler a sequence for each open choice. `outputs` holds the tokens that each has so far.

        `num_at_source` is how many tokens can be pulled from `source`. It is None in a hand-off, where the source has
        every token but the newest.
        """
        request.end_prefetch()
        request.waiting_since = clock.now()
        self.unsubmitted.discard(request)
        request.choices &= outputs.keys()
        pool, start = self.scheduler.pool, request.start
        prompt = Prompt(start.root, start.prompt, self.format.block_size)
        for choice in sorted(request.choices):
            sequence = request.sequences[choice] = Sequence(pool, start, prompt, choice, outputs[choice])
            sequence.block_table.may_commit = request.may_commit
            if source:
                sequence.source = source
                sequence.num_at_source = sequence.num_tokens - 1 if num_at_source is None else num_at_source
            if request.grammar:
                self.masks.request(request.grammar, sequence)
        if request.choices:
            self.scheduler.add(*request.sequences.values())
        else:
            self._end(request)
        self._has_work.set()

    def stop(self, request_id: str, choice: int) -> None:
        if (request := self.requests.get(request_id)) and (sequence := self._close(request, choice)):
            if pull := self._pulls.pop(sequence, None):
                pull.cancel()
            self.scheduler.remove(sequence)
            self._has_work.set()

    def cancel(self, request_id: str) -> None:
        if request := self.requests.get(request_id):
            for choice in list(request.choices):
                self.stop(request_id, choice)
        self.leases.release(request_id)

    def fail(self, request_id: str, error: RequestError) -> None:
        if request := self.requests.get(request_id):
            request.outbox.notify(Failed(request_id, error.status, error.message, error.param))
            self.cancel(request_id)

    def reset(self, tenant: bytes | None) -> None:
        self.scheduler.reset(tenant)
        for request in self.requests.values():
            if tenant in (None, request.start.tenant):
                request.may_commit = False
                request.end_prefetch()

    async def run(self) -> None:
        while True:
            await self.masks.wait_briefly(self.executor.last_step_seconds)
            self._has_work.clear()
            self.provider.note_progress()
            num_preemptions = self.scheduler.num_preemptions
            plan = self.scheduler.schedule()
            if num_preempted := self.scheduler.num_preemptions - num_preemptions:
                metrics.PREEMPTIONS.inc(num_preempted)
                self._has_work.set()
            for sequence in plan.admitted:
                self._begin(self.requests[sequence.request_id], sequence)
            self.masks.share_memory()
            if plan.sequences:
                await self._step(plan)
            elif self.scheduler.starter.is_due:  # The round was cut short, so that other tasks get a turn.
                await asyncio.sleep(0)
            elif self.scheduler.waiting and self.scheduler.starter.lacks_room and self.leases:
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._has_work.wait(), GRACE_SECONDS / 4)
                self.leases.revoke_oldest()
            else:
                while not self._has_work.is_set() and await self.executor.touch_ahead(self.scheduler.pool.num_used):
                    pass
                await self._has_work.wait()

    def _begin(self, request: EngineRequest, sequence: Sequence) -> None:
        if request.queue_seconds is None:
            request.queue_seconds = clock.now() - request.waiting_since
        if sequence.status is SequenceStatus.PULLING:
            self._pulls[sequence] = asyncio.create_task(self._pull(request, sequence))

    async def _step(self, first: Plan) -> None:
        """Run a plan, and then each following plan that can be scheduled ahead.

        The model's thread runs such a step while the event loop still records the results of the step before it.
        """
        plan: Plan | None = first
        launch = self.executor.launch(first.step)
        while plan:
            ahead = self.scheduler.schedule_ahead(plan)
            next_launch = self.executor.launch(ahead.step, after=launch) if ahead else launch
            try:
                results = await self.executor.results(plan.step, launch)
            except Exception:
                self._num_failed_steps += 1
                if self._num_failed_steps >= MAX_FAILED_STEPS:
                    raise
                log.exception("A step failed")  # A step scheduled ahead fails too, before it writes anything.
                self.scheduler.abandon(plan)
                for sequence in plan.sequences:
                    self.fail(sequence.request_id, RequestError("The model failed on this request.", status=500))
                return
            for sequence, result in self.scheduler.record(plan, results):
                self._emit(self.requests[sequence.request_id], sequence, result)
            self._num_failed_steps = 0
            self.provider.note_progress()
            plan, launch = ahead, next_launch

    def _emit(self, request: EngineRequest, sequence: Sequence, result: Result) -> None:
        request_id, output = sequence.request_id, request.report(sequence, result.logprobs)
        if output.finish_reason:
            self.stop(request_id, sequence.choice)
        elif request.start.phase == "context":
            self._close(request, sequence.choice)
            self.scheduler.detach(sequence)
            self.leases.grant(request_id, request.outbox, sequence.block_table)
        elif request.grammar:
            self.masks.request(request.grammar, sequence)

    def _close(self, request: EngineRequest, choice: int) -> Sequence | None:
        request.choices.discard(choice)
        if not request.choices:
            self._end(request)
        return request.sequences.pop(choice, None)

    def _end(self, request: EngineRequest) -> None:
        self.requests.pop(request.start.request_id).end()
        self.unsubmitted.discard(request)
        if request.grammar:
            self.masks.release(request.grammar)

    async def _pull(self, request: EngineRequest, sequence: Sequence) -> None:
        assert sequence.source
        began = clock.now()
        try:
            await self.puller.pull(sequence.source, sequence)
        finally:
            request.transfer_seconds += clock.now() - began
            self._pulls.pop(sequence, None)
            self._has_work.set()
