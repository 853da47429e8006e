"""Decides what each step computes. Plain code: no tensors, no clock and no I/O."""

from itertools import count
from math import inf

from msgspec import Struct

from baton_shared.block_keys import Chain
from baton_worker.cache.pool import Pool
from baton_worker.cache.prefixes import longest_prefix, shared_blocks
from baton_worker.engine.sequence import Leader, Sequence
from baton_worker.engine.step import Result, Span, Step
from baton_worker.settings import WorkerSettings

# After this many steps a sequence goes before all younger ones, whatever their priority, so none starves.
PATIENCE_STEPS = 1000


class Plan(Struct):
    step: Step
    sequences: list[Sequence]  # one for each span
    admitted: list[Sequence]  # the caller pulls the blocks that these are missing
    is_followed: bool = False  # by a step that was scheduled ahead


class Scheduler:
    """`schedule` is called only when every plan has been recorded; the other methods may be called at any time.

    No page is freed while a step that uses it is running.
    """

    def __init__(self, pool: Pool, settings: WorkerSettings) -> None:
        self.pool = pool
        self.waiting: list[Sequence] = []
        self.running: list[Sequence] = []
        self.num_preemptions = 0
        self._step_tokens = settings.step_budget
        self._max_running = min(settings.max_running, settings.step_budget)
        self._reserve_to_end = settings.policy == "guaranteed-no-evict"
        self._has_state = not all(kind.divisible for kind in pool.kinds)
        self._num_steps = 0
        self._numbers = count()
        self._in_step: dict[Sequence, bool] = {}  # and whether each is still wanted

    @property
    def num_queued_tokens(self) -> int:
        """Tokens to compute before every sequence is generating."""
        return sum(sequence.num_uncomputed - 1 for sequence in self.running) + sum(
            len(sequence.token_ids) - sequence.num_expected for sequence in self.waiting
        )

    def add(self, sequence: Sequence) -> None:
        sequence.arrival = (self._num_steps, next(self._numbers))
        sequence.num_expected = sequence.num_at_source or longest_prefix(
            self.pool, sequence.chain, sequence.reuse_limit
        )
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        """End a sequence, and keep what it has computed for reuse."""
        if sequence in self._in_step:
            self._in_step[sequence] = False  # its blocks are being written
        elif sequence in self.running:
            self._stop_running(sequence)
        else:
            self.waiting.remove(sequence)

    def reset(self, tenant: bytes | None) -> None:
        self.pool.reset(tenant)
        for sequence in self.running + self.waiting:
            if tenant in (None, sequence.block_table.tenant):
                sequence.block_table.may_commit = False

    def pulled(self, sequence: Sequence) -> None:
        """The first of a sequence's missing blocks has been filled."""
        sequence.block_table.commit(*sequence.missing.pop(0))

    def pull_failed(self, sequence: Sequence) -> None:
        """The sequence starts over from what the cache has, which includes the blocks that did arrive."""
        self._stop_running(sequence)
        self.waiting.append(sequence)

    def schedule(self) -> Plan:
        plan = Plan(Step([], []), [], [])
        if self.waiting:
            self._admit(plan)
        self.running.sort(key=self._rank)
        ready = [sequence for sequence in self.running if not sequence.missing]
        # Whoever is one token from a draw gets that token. The others share the rest of the budget, in order.
        budget = self._step_tokens - sum(sequence.num_uncomputed == 1 for sequence in ready)
        for sequence in ready:
            num_tokens = sequence.num_uncomputed
            if num_tokens > 1:
                num_tokens = self._span_length(sequence, budget)
                budget -= num_tokens
            while num_tokens and not self._add_span(plan, sequence, num_tokens):
                victim = ready.pop()  # the last in rank, which the loop now never reaches
                self._stop_running(victim)
                self.waiting.append(victim)
                self.num_preemptions += 1
                if victim is sequence:
                    break
        self._in_step = dict.fromkeys(plan.sequences, True)
        return plan

    def schedule_ahead(self, plan: Plan) -> Plan | None:
        """While `plan` runs: the step after it, if all that this does is continue each of its sequences.

        The spans await their tokens. A sequence that stops meanwhile has its last token computed for nothing.
        """
        if (
            (self.waiting and len(self.running) < self._max_running)
            or self._has_state  # a state can be kept only while no step is changing it
            or len(plan.sequences) != len(self.running)
            or self.pool.num_available < len(self.running) * sum(kind.num_pages for kind in self.pool.kinds)
            or not all(self._in_step.values())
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
        wanted = self._in_step
        self._in_step = wanted if plan.is_followed else {}
        self._num_steps += 1
        drawn = []
        for sequence, span, result in zip(plan.sequences, plan.step.spans, results, strict=True):
            sequence.block_table.advance(span.start + len(span.token_ids), plan.is_followed)
            sequence.scores[span.start : span.start + len(result.scores)] = result.scores
            if result.token_id is not None:
                sequence.token_ids.append(result.token_id)
                if wanted[sequence]:
                    drawn.append((sequence, result))
            if not wanted[sequence] and not plan.is_followed:
                self._stop_running(sequence)
        return drawn

    def abandon(self, plan: Plan) -> None:
        """A step has failed. Nothing that it wrote is kept, and the caller removes its sequences."""
        wanted, self._in_step = self._in_step, {}
        for sequence in plan.sequences:
            sequence.block_table.may_commit = False
            if not wanted[sequence]:
                self._stop_running(sequence)

    def detach(self, sequence: Sequence) -> None:
        """End a sequence that has just drawn a token, and leave its holding to the caller, for a lease."""
        self.running.remove(sequence)
        sequence.block_table.commit_last()

    def find_leader(self, chain: Chain, num_cached: int, limit: int, among: list[Sequence]) -> Leader | None:
        """A sequence that is about to have more of a prompt than the cache has. Waiting for it computes that once."""
        size = chain.block_size
        first = num_cached // size + 1
        for other in among:
            if (other.missing or other.num_uncomputed > 1) and other.block_table.may_commit:
                num_shared = chain.shared_blocks(other.chain, first, limit // size) * size
                if num_shared and self.is_underway(leader := (other, num_shared)):
                    other.block_table.snapshots.add(num_shared)
                    return leader
        return None

    def is_underway(self, leader: Leader) -> bool:
        other, num_shared = leader
        is_behind = bool(other.missing) or other.block_table.num_computed < num_shared
        return is_behind and (other in self.running or other in self.waiting)

    def _rank(self, sequence: Sequence) -> tuple[float, tuple[int, int]]:
        is_overdue = self._num_steps - sequence.arrival[0] >= PATIENCE_STEPS
        return -inf if is_overdue else sequence.priority, sequence.arrival

    def _admit(self, plan: Plan) -> None:
        """Admit in order of rank. One that waits for a prefix may be passed; one that waits for room may not."""
        promised = sum(map(self._pages_to_come, self.running))
        for sequence in sorted(self.waiting, key=self._rank):
            if len(self.running) >= self._max_running:
                return
            if sequence.leader and sequence.leader[0] in self.running and self.is_underway(sequence.leader):
                continue
            num_tokens = sequence.num_local = longest_prefix(self.pool, sequence.chain, sequence.reuse_limit)
            sequence.leader = self.find_leader(sequence.chain, num_tokens, sequence.reuse_limit, self.running)
            if sequence.leader:
                sequence.num_expected = sequence.leader[1]
                continue
            num_tokens = max(num_tokens, min(sequence.num_at_source, sequence.reuse_limit))

            is_alone = self.pool.num_active == 0 and not self.running  # then it fits: start-up has checked that
            missing = sequence.block_table.resume(num_tokens)
            if missing is None:
                return
            sequence.missing = missing
            promised += self._pages_to_come(sequence)
            if promised > self.pool.num_available and not is_alone:
                sequence.block_table.release()
                sequence.missing = []
                return

            self.waiting.remove(sequence)
            self.running.append(sequence)
            sequence.num_cached_tokens = min(sequence.num_cached_tokens, num_tokens)
            plan.admitted.append(sequence)
            if self._has_state:
                # Later prompts will share this one's end, or branch off where it does.
                size, limit = sequence.chain.block_size, len(sequence.token_ids) - 1
                sequence.block_table.snapshots |= {
                    limit // size * size,
                    shared_blocks(self.pool, sequence.chain, limit) * size,
                }

    def _pages_to_come(self, sequence: Sequence) -> int:
        horizon = sequence.final_length - 1 if self._reserve_to_end else len(sequence.token_ids)
        # A block that is pulled is committed, so it has to be copied before it can be written.
        copies = sum(kind.num_pages for kind in self.pool.kinds) if sequence.missing else 0
        return sequence.block_table.pages_to_reach(horizon, self._step_tokens) + copies

    def _span_length(self, sequence: Sequence, budget: int) -> int:
        num_tokens = min(sequence.num_uncomputed, budget)
        if self._has_state:  # a state exists only where a span ends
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

    def _stop_running(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        if not sequence.missing:
            sequence.block_table.commit_last()
        sequence.block_table.release()
        sequence.missing, sequence.num_at_source = [], 0
