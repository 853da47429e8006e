"""A worker in virtual time: the real scheduler and cache, at the assumed rates of an H100 running an 8B Llama."""

from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from baton_router.fleet.affinity import Affinity
from baton_router.fleet.view import WorkerState
from baton_shared.messages import CacheFormat, Role, Serving, StartRequest, Status
from baton_worker.cache.block_table import BlockTable
from baton_worker.cache.capacity import pages_for_tokens
from baton_worker.cache.kinds import Attention
from baton_worker.cache.pool import Pool
from baton_worker.cache.prefixes import longest_prefix
from baton_worker.engine.scheduler import Plan, Scheduler
from baton_worker.engine.sequence import Sequence
from baton_worker.engine.step import Result, Step
from baton_worker.rate import Rate
from baton_worker.settings import WorkerSettings
from baton_worker.transfer.leases import GRACE_SECONDS
from benchmarks.simulation.clock import Clock

FLOPS = 550e12
READ_BYTES_PER_SECOND = 2.7e12
TRANSFER_BYTES_PER_SECOND = 20e9

WEIGHT_BYTES = 16e9
FLOP_PER_TOKEN = 14e9
FLOP_PER_TOKEN_PAIR = 4 * 32 * 4096
KV_BYTES_PER_TOKEN = 131_072

SETTINGS = WorkerSettings(model="simulated", step_tokens=4096)
OUTPUT_TOKEN = 0  # in no prompt


def step_seconds(step: Step) -> float:
    """The matrix products, and each span's attention, take as long as their arithmetic or their reads."""
    num_tokens = sum(len(span.token_ids) for span in step.spans)
    seconds = max(num_tokens * FLOP_PER_TOKEN / FLOPS, WEIGHT_BYTES / READ_BYTES_PER_SECOND)
    for span in step.spans:
        length = len(span.token_ids)
        flop = length * (span.start + length / 2) * FLOP_PER_TOKEN_PAIR
        seconds += max(flop / FLOPS, (span.start + length) * KV_BYTES_PER_TOKEN / READ_BYTES_PER_SECOND)
    return seconds


class VirtualWorker(WorkerState):
    def __init__(self, role: Role, slot: int, num_tokens: int, clock: Clock, affinity: Affinity) -> None:
        super().__init__(f"{role}-{slot}", role, slot)
        kinds = [Attention(block_size=SETTINGS.block_size)]
        self.serving = Serving(CacheFormat("simulated", "bfloat16", SETTINGS.block_size, ()), num_tokens, 0)
        self.num_computed = 0
        self.num_awaited = 0  # requests that are admitted, and still in their context phase elsewhere
        self._scheduler = Scheduler(Pool(kinds, pages_for_tokens(kinds, num_tokens)), SETTINGS)
        self._clock = clock
        self._affinity = affinity
        self._rate = Rate()
        self._listeners: dict[Sequence, Callable[[Sequence], None]] = {}
        self._sources: dict[Sequence, VirtualWorker] = {}
        self._leases: dict[BlockTable, float] = {}
        self._is_stepping = False
        self.report()

    def submit(self, start: StartRequest, source: "VirtualWorker | None", on_token: Callable[[Sequence], None]) -> None:
        sequence = Sequence(self._scheduler.pool, start, 0, start.outputs[0])
        self._listeners[sequence] = on_token
        if source:
            self._sources[sequence] = source
            sequence.num_at_source = source._offer(sequence)
        self._scheduler.add(sequence)
        self._wake()

    def release(self, block_table: BlockTable) -> None:
        if self._leases.pop(block_table, None) is not None:
            block_table.release()
            self._wake()

    def report(self) -> None:
        scheduler = self._scheduler
        waiting = len(scheduler.waiting) + self.num_awaited
        status = Status("ready", len(scheduler.running), waiting, scheduler.num_queued_tokens)
        fetch_rate = TRANSFER_BYTES_PER_SECOND / KV_BYTES_PER_TOKEN
        self.hear(replace(status, compute_rate=self._rate.value, fetch_rate=fetch_rate))
        if changes := scheduler.pool.take_hint_changes():
            stored, evicted = ([hint for hint in changes if changes[hint] == state] for state in (True, False))
            self._affinity.update(self.slot, stored, evicted)

    def _offer(self, sequence: Sequence) -> int:
        return longest_prefix(self._scheduler.pool, sequence.chain, sequence.reuse_limit)

    def _wake(self) -> None:
        if not self._is_stepping:
            plan = self._scheduler.schedule()
            for sequence in (sequence for sequence in plan.admitted if sequence.missing):
                num_bytes = len(sequence.missing) * SETTINGS.block_size * KV_BYTES_PER_TOKEN
                self._clock.after(num_bytes / TRANSFER_BYTES_PER_SECOND, partial(self._finish_pull, sequence))
            if plan.sequences:
                self._is_stepping, seconds = True, step_seconds(plan.step)
                self._clock.after(seconds, partial(self._finish_step, plan, seconds))
            elif self._scheduler.waiting and self._leases:
                oldest, granted = next(iter(self._leases.items()))
                self._clock.after(max(0.0, granted + GRACE_SECONDS - self._clock.now), partial(self.release, oldest))
        self.report()

    def _finish_pull(self, sequence: Sequence) -> None:
        num_blocks = -(-self._sources[sequence]._offer(sequence) // SETTINGS.block_size)
        while sequence.missing and sequence.missing[0][1] < num_blocks:
            self._scheduler.pulled(sequence)
        if sequence.missing:
            self._scheduler.pull_failed(sequence)
        self._wake()

    def _finish_step(self, plan: Plan, seconds: float) -> None:
        num_tokens = sum(len(span.token_ids) for span in plan.step.spans)
        self.num_computed += num_tokens
        if num_tokens - len(plan.sequences) >= SETTINGS.block_size:
            self._rate.add(num_tokens, seconds)
        results = [Result(OUTPUT_TOKEN if span.draw else None) for span in plan.step.spans]
        for sequence, _ in self._scheduler.record(plan, results):
            on_token = self._listeners[sequence]
            if len(sequence.token_ids) == sequence.final_length:
                del self._listeners[sequence]
                self._sources.pop(sequence, None)
                if sequence.finish_reason():
                    self._scheduler.remove(sequence)
                else:
                    self._scheduler.detach(sequence)
                    self._leases[sequence.block_table] = self._clock.now
            on_token(sequence)
        self._is_stepping = False
        self._wake()
