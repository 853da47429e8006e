"""Decides which sequences are admitted, what each step computes, and which sequences are preempted.

This is plain code, with no tensors, no clock and no I/O.
"""

from itertools import count
from math import inf

from msgspec import Struct

from baton_shared.block_keys import Chain
from baton_worker.cache.pool import Pool
from baton_worker.cache.prefixes import longest_prefix, shared_blocks
from baton_worker.engine.sequence import Leader, Sequence, SequenceStatus
from baton_worker.engine.step import Result, Span, Step
from baton_worker.settings import WorkerSettings

# After this many steps a sequence goes before all younger ones, whatever their priority, so none starves.
PATIENCE_STEPS = 1000


class Plan(Struct):
    """A scheduled step, and the sequences that it concerns."""

    step: Step
    sequences: list[Sequence]  # One for each span.
    admitted: list[Sequence]  # The caller starts the pulls of those that are pulling.
    is_followed: bool = False  # Whether the next step has been scheduled ahead.


class Scheduler:
    """`schedule` is called only when every plan has been recorded; the other methods may be called at any time.

    No page is freed while a step that uses it is running.
    """

    def __init__(self, pool: Pool, settings: WorkerSettings) -> None:
        self.pool = pool
        self.waiting: list[Sequence] = []
        self.running: list[Sequence] = []  # All that hold blocks: pulling, running or stopping.
        self.num_preemptions = 0
        self._step_tokens = settings.step_budget
        self._max_running = min(settings.max_running, settings.step_budget)
        self._reserve_to_end = settings.policy == "guaranteed-no-evict"
        self._has_state = not all(kind.divisible for kind in pool.kinds)
        self._num_steps = 0
        self._numbers = count()
        self._in_step: set[Sequence] = set()  # Those whose blocks a step may be writing now.

    @property
    def num_queued_tokens(self) -> int:
        """Tokens to compute before every sequence is generating."""
        return sum(sequence.num_uncomputed - 1 for sequence in self.running) + sum(
            len(sequence.token_ids) - sequence.num_expected for sequence in self.waiting
        )

    @property
    def num_context_tokens(self) -> int:
        """The total length of the running sequences."""
        return sum(len(sequence.token_ids) for sequence in self.running)

    @property
    def num_pages_wanted(self) -> int:
        """The pages that the waiting sequences need in order to run."""
        return sum(map(self._pages_to_come, self.waiting))

    def add(self, sequence: Sequence) -> None:
        sequence.arrival = (self._num_steps, next(self._numbers))
        sequence.num_expected = sequence.num_at_source or longest_prefix(
            self.pool, sequence.chain, sequence.reuse_limit
        )
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        """End a sequence, and keep what it has computed for reuse."""
        if sequence in self._in_step:
            sequence.status = SequenceStatus.STOPPING
        elif sequence.status is SequenceStatus.WAITING:
            self.waiting.remove(sequence)
            sequence.status = SequenceStatus.FINISHED
        else:
            self._finish(sequence)

    def reset(self, tenant: bytes | None) -> None:
        self.pool.reset(tenant)
        for sequence in self.running + self.waiting:
            if tenant in (None, sequence.block_table.tenant):
                sequence.block_table.may_commit = False

    def pulled(self, sequence: Sequence) -> None:
        """The first of a sequence's missing blocks has been filled."""
        sequence.block_table.commit(*sequence.missing.pop(0))
        if not sequence.missing:
            sequence.status = SequenceStatus.RUNNING

    def pull_failed(self, sequence: Sequence) -> None:
        """The sequence starts over from what the cache has, which includes the blocks that did arrive."""
        self._send_back_to_wait(sequence)

    def schedule(self) -> Plan:
        plan = Plan(Step([], []), [], [])
        if self.waiting:
            self._admit_waiting(plan)
        self.running.sort(key=self._rank)
        ready = [sequence for sequence in self.running if sequence.status is SequenceStatus.RUNNING]
        # Each sequence that is generating gets its one token. Prompts share the rest of the budget, in order of rank.
        budget = self._step_tokens - sum(sequence.num_uncomputed == 1 for sequence in ready)
        for sequence in ready:
            num_tokens = sequence.num_uncomputed
            if num_tokens > 1:
                num_tokens = self._span_length(sequence, budget)
                budget -= num_tokens
            while num_tokens and not self._add_span(plan, sequence, num_tokens):
                victim = ready.pop()  # The pool is full. The last in rank makes room, and the loop never reaches it.
                self._preempt(victim)
                if victim is sequence:
                    break
        self._in_step = set(plan.sequences)
        return plan

    def schedule_ahead(self, plan: Plan) -> Plan | None:
        """Schedule the step after `plan` while `plan` is still running, so that the model never waits for Python.

        That is possible only if the next step would just give each of the same sequences one more token. Otherwise this
        returns None. The tokens themselves are not known yet: `Step.continue_from` fills them in. If one of them turns
        out to end its sequence, that token is computed for nothing.
        """
        if (
            (self.waiting and len(self.running) < self._max_running)
            or self._has_state  # A recurrent state can be cached only while no step is changing it.
            or len(plan.sequences) != len(self.running)
            or self.pool.num_available < len(self.running) * sum(kind.num_pages for kind in self.pool.kinds)
            or any(sequence.status is SequenceStatus.STOPPING for sequence in plan.sequences)
            or not all(span.draw for span in plan.step.spans)
            or not all(sequence.can_run_ahead for sequence in plan.sequences)
        ):
            return None
        plan.is_followed = True
        ahead = Plan(Step([], []), plan.sequences, [])
        for sequence in plan.sequences:
            start = len(sequence.token_ids)
            tables = sequence.block_table.prepare(start, start + 1, ahead.step.copies)
            assert tables is not None
            ahead.step.spans.append(Span([0], start, tables, sequence.draw(start + 1)))
        return ahead

    def record(self, plan: Plan, results: list[Result]) -> list[tuple[Sequence, Result]]:
        """Take in a step's results. Returns the sequences that have a new token."""
        if not plan.is_followed:
            self._in_step = set()
        self._num_steps += 1
        drawn = []
        for sequence, span, result in zip(plan.sequences, plan.step.spans, results, strict=True):
            sequence.block_table.advance(span.start + len(span.token_ids), plan.is_followed)
            sequence.scores[span.start : span.start + len(result.scores)] = result.scores
            if result.token_id is not None:
                sequence.token_ids.append(result.token_id)
                if sequence.status is SequenceStatus.RUNNING:
                    drawn.append((sequence, result))
            if sequence.status is SequenceStatus.STOPPING and not plan.is_followed:
                self._finish(sequence)
        return drawn

    def abandon(self, plan: Plan) -> None:
        """A step has failed. Nothing that it wrote is kept, and the caller removes its sequences."""
        self._in_step = set()
        for sequence in plan.sequences:
            sequence.block_table.may_commit = False
            if sequence.status is SequenceStatus.STOPPING:
                self._finish(sequence)

    def detach(self, sequence: Sequence) -> None:
        """End a sequence that has just drawn a token, and leave its blocks to the caller, for a lease."""
        self.running.remove(sequence)
        sequence.status = SequenceStatus.FINISHED
        sequence.block_table.commit_last()

    def find_leader(self, chain: Chain, num_cached: int, limit: int, among: list[Sequence]) -> Leader | None:
        """A sequence that will soon put more of this prompt into the cache than the `num_cached` tokens there now."""
        size = chain.block_size
        first = num_cached // size + 1
        for other in among:
            is_reading_prompt = other.status is SequenceStatus.PULLING or other.num_uncomputed > 1
            if is_reading_prompt and other.block_table.may_commit:
                num_shared = chain.shared_blocks(other.chain, first, limit // size) * size
                if num_shared and (leader := Leader(other, num_shared)).is_underway():
                    other.block_table.snapshots.add(num_shared)
                    return leader
        return None

    def _rank(self, sequence: Sequence) -> tuple[float, tuple[int, int]]:
        is_overdue = self._num_steps - sequence.arrival[0] >= PATIENCE_STEPS
        return -inf if is_overdue else sequence.priority, sequence.arrival

    def _admit_waiting(self, plan: Plan) -> None:
        """Admit waiting sequences in order of rank.

        A sequence that waits for a leader is passed over. A sequence that waits for room holds up all those behind it,
        or else a large one might never get in.
        """
        num_reserved = sum(map(self._pages_to_come, self.running))
        for sequence in sorted(self.waiting, key=self._rank):
            if len(self.running) >= self._max_running:
                return
            num_cached = self._tokens_to_resume_from(sequence)
            if num_cached is None:
                continue
            if not self._take_blocks(sequence, num_cached, num_reserved):
                return
            self._admit(sequence)
            num_reserved += self._pages_to_come(sequence)
            plan.admitted.append(sequence)

    def _tokens_to_resume_from(self, sequence: Sequence) -> int | None:
        """How many of a sequence's tokens this worker or its source has cached. None if it should wait for a leader."""
        leader = sequence.leader
        if leader and leader.sequence.status is not SequenceStatus.WAITING and leader.is_underway():
            return None
        sequence.num_local = longest_prefix(self.pool, sequence.chain, sequence.reuse_limit)
        sequence.leader = self.find_leader(sequence.chain, sequence.num_local, sequence.reuse_limit, self.running)
        if sequence.leader:
            sequence.num_expected = sequence.leader.num_shared
            return None
        return max(sequence.num_local, min(sequence.num_at_source, sequence.reuse_limit))

    def _take_blocks(self, sequence: Sequence, num_cached: int, num_reserved: int) -> bool:
        """Give a sequence the blocks of its cached tokens, if the rest of it fits beside `num_reserved` pages."""
        # Start-up has checked that the longest sequence fits an empty pool, even where the estimate says otherwise.
        is_alone = self.pool.num_active == 0 and not self.running
        missing = sequence.block_table.resume(num_cached)
        if missing is None:
            return False
        sequence.missing = missing
        if is_alone or num_reserved + self._pages_to_come(sequence) <= self.pool.num_available:
            return True
        sequence.block_table.release()
        sequence.missing = []
        return False

    def _admit(self, sequence: Sequence) -> None:
        self.waiting.remove(sequence)
        self.running.append(sequence)
        sequence.status = SequenceStatus.PULLING if sequence.missing else SequenceStatus.RUNNING
        sequence.num_cached_tokens = min(sequence.num_cached_tokens, sequence.block_table.num_computed)
        if self._has_state:
            # Keep a recurrent state where later prompts are likely to resume. One place is the end of this prompt.
            # The other is where this prompt branches off from those in the cache.
            size, limit = sequence.chain.block_size, len(sequence.token_ids) - 1
            branch_point = shared_blocks(self.pool, sequence.chain, limit) * size
            sequence.block_table.snapshots |= {limit // size * size, branch_point}

    def _pages_to_come(self, sequence: Sequence) -> int:
        """The further pages that the policy sets aside for a sequence, beyond those that it holds."""
        horizon = sequence.final_length - 1 if self._reserve_to_end else len(sequence.token_ids)
        # A pulled block goes into the cache at once, so the sequence needs a copy of its last one to write to.
        copies = sum(kind.num_pages for kind in self.pool.kinds) if sequence.missing else 0
        return sequence.block_table.pages_to_reach(horizon, self._step_tokens) + copies

    def _span_length(self, sequence: Sequence, budget: int) -> int:
        num_tokens = min(sequence.num_uncomputed, budget)
        if self._has_state:  # A recurrent state exists only where a span ends, so spans end at the snapshots.
            start = sequence.block_table.num_computed
            return min([num_tokens, *(point - start for point in sequence.block_table.snapshots if point > start)])
        return num_tokens

    def _add_span(self, plan: Plan, sequence: Sequence, num_tokens: int) -> bool:
        start = sequence.block_table.num_computed
        end = start + num_tokens
        tables = sequence.block_table.prepare(start, end, plan.step.copies)
        if tables is None:
            return False
        span = Span(sequence.token_ids[start:end], start, tables)
        if end == len(sequence.token_ids):
            span.draw = sequence.draw(end)
        if sequence.sampling.score_prompt:
            span.targets, span.num_logprobs = sequence.targets(start, end), sequence.sampling.num_logprobs or 0
        plan.step.spans.append(span)
        plan.sequences.append(sequence)
        return True

    def _preempt(self, sequence: Sequence) -> None:
        """Take a sequence's blocks away. They stay in the cache, so it recomputes only those that get evicted."""
        self._send_back_to_wait(sequence)
        self.num_preemptions += 1

    def _send_back_to_wait(self, sequence: Sequence) -> None:
        self._release_blocks(sequence)
        self.waiting.append(sequence)
        sequence.status = SequenceStatus.WAITING

    def _finish(self, sequence: Sequence) -> None:
        self._release_blocks(sequence)
        sequence.status = SequenceStatus.FINISHED

    def _release_blocks(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        if sequence.status is not SequenceStatus.PULLING:
            sequence.block_table.commit_last()
        sequence.block_table.release()
        sequence.missing, sequence.num_at_source = [], 0
