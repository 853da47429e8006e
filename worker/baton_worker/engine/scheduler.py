"""Decides what each step computes, and which sequences are preempted when the pool runs out.

This is plain code, with no tensors, no clock and no I/O.
"""

from collections.abc import Collection

from msgspec import Struct

from baton_worker.cache.pool import Pool
from baton_worker.cache.prefixes import longest_prefix
from baton_worker.engine.queues import Queues, TenantQueue
from baton_worker.engine.sequence import Sequence, SequenceStatus
from baton_worker.engine.starter import Starter
from baton_worker.engine.step import Result, Span, Step
from baton_worker.settings import WorkerSettings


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
        self._queues = Queues(pool, settings.policy == "guaranteed-no-evict", settings.step_budget)
        self.starter = Starter(pool, self._queues, settings)
        self.waiting: Collection[Sequence] = self._queues.waiting
        self.running = self._queues.running  # All that hold blocks: pulling, running or stopping.
        self._step_tokens = settings.step_budget
        self._in_step: set[Sequence] = set()  # Those whose blocks a step may be writing now.

    @property
    def num_preemptions(self) -> int:
        return self._queues.num_preemptions

    @property
    def num_queued_tokens(self) -> int:
        """Tokens to compute before every sequence is generating."""
        return sum(sequence.num_uncomputed - 1 for sequence in self.running) + self._queues.num_waiting_tokens

    @property
    def num_context_tokens(self) -> int:
        """The total length of the running sequences."""
        return sum(sequence.num_tokens for sequence in self.running)

    @property
    def num_pages_wanted(self) -> int:
        """The pages that the waiting sequences need in order to run."""
        return self._queues.num_pages_wanted

    def add(self, first: Sequence, *others: Sequence) -> None:
        """Add the choices of one request. The others will find the prompt's full blocks where the first puts them."""
        first.num_expected = first.num_at_source or longest_prefix(self.pool, first.chain, first.reuse_limit)
        self._queues.add(first)
        size = first.chain.block_size
        for sequence in others:
            sequence.num_borrowed = (sequence.num_prompt_tokens - 1) // size * size
            sequence.num_expected = max(sequence.num_at_source, sequence.num_borrowed)
            self._queues.add(sequence)
        self._queues.has_changed = True

    def remove(self, sequence: Sequence) -> None:
        """End a sequence, and keep what it has computed for reuse."""
        if sequence in self._in_step:
            sequence.status = SequenceStatus.STOPPING
        else:
            self._queues.finish(sequence)

    def reset(self, tenant: bytes | None) -> None:
        self.pool.reset(tenant)
        for sequence in [*self.running, *self.waiting]:
            if tenant in (None, sequence.tenant):
                sequence.block_table.may_commit = False

    def pulled(self, sequence: Sequence) -> None:
        """The first of a sequence's missing blocks has been filled."""
        sequence.block_table.commit(*sequence.missing.pop(0))
        if not sequence.missing:
            sequence.status = SequenceStatus.RUNNING
            self._queues.has_changed = True

    def pull_failed(self, sequence: Sequence) -> None:
        """The sequence starts over from what the cache has, which includes the blocks that did arrive."""
        self._queues.send_back(sequence)

    def schedule(self) -> Plan:
        self._queues.recall_followers()
        plan = Plan(Step([], []), [], self.starter.run_round() if self.starter.is_due else [])
        # If the pool runs out, the last of these makes room: the last in rank, of the tenant that uses most of it.
        num_steps = self._queues.num_steps
        tenants = sorted(self._queues.tenants.values(), key=lambda tenant: tenant.preemption_order(num_steps))
        ready = [one for tenant in tenants for one in tenant.running if one.status is SequenceStatus.RUNNING]
        prompt_spans = self._share_step_tokens(ready)
        for sequence in ready:
            num_tokens = prompt_spans.get(sequence, 0 if sequence.awaits_mask else 1)
            while num_tokens and not self._add_span(plan, sequence, num_tokens):
                victim = ready.pop()  # The loop never reaches it.
                self._queues.preempt(victim)
                if victim is sequence:
                    break
        self._in_step = set(plan.sequences)
        return plan

    def schedule_ahead(self, plan: Plan) -> Plan | None:
        """Schedule the step after `plan` while `plan` is still running, so that the model never waits for Python.

        That is possible only if the next step would just give each of the same sequences one more token. Otherwise this
        returns None. The tokens themselves are not known yet: `Step.continue_from` fills them in. If one of them turns
        out to end its sequence, that token is computed too, and so a recurrent state is cached with the stop token in
        it. The next turn of a chat repeats that token.
        """
        if (
            self.starter.is_due
            or self._queues.followers  # This step completes the prompts that they wait for.
            or len(plan.sequences) != len(self.running)
            or self.pool.num_available < len(self.running) * self.pool.pages_per_row
            or any(sequence.status is SequenceStatus.STOPPING for sequence in plan.sequences)
            or not all(span.draw for span in plan.step.spans)
            or not all(sequence.can_run_ahead for sequence in plan.sequences)
            # A recurrent state can be cached only while no step is changing it.
            or (self.pool.has_state and any(one.num_tokens in one.block_table.snapshots for one in plan.sequences))
        ):
            return None
        plan.is_followed = True
        ahead = Plan(Step([], []), plan.sequences, [])
        for sequence in plan.sequences:
            start = sequence.num_tokens
            tables = sequence.block_table.prepare(start, start + 1, ahead.step.copies)
            assert tables is not None
            ahead.step.spans.append(Span([0], start, tables, sequence.draw(start + 1)))
        return ahead

    def record(self, plan: Plan, results: list[Result]) -> list[tuple[Sequence, Result]]:
        """Take in a step's results. Returns the sequences that have a new token."""
        if not plan.is_followed:
            self._in_step = set()
        self._queues.num_steps += 1
        drawn = []
        for sequence, span, result in zip(plan.sequences, plan.step.spans, results, strict=True):
            sequence.block_table.advance(span.start + len(span.token_ids), plan.is_followed)
            if result.scores:
                sequence.scores[span.start : span.start + len(result.scores)] = result.scores
            if result.token_id is not None:
                sequence.append(result.token_id)
                if sequence.status is SequenceStatus.RUNNING:
                    drawn.append((sequence, result))
            if sequence.status is SequenceStatus.STOPPING and not plan.is_followed:
                self._queues.finish(sequence)
        return drawn

    def abandon(self, plan: Plan) -> None:
        """A step has failed. Nothing that it wrote is kept, and the caller removes its sequences."""
        self._in_step = set()
        for sequence in plan.sequences:
            sequence.block_table.may_commit = False
            if sequence.status is SequenceStatus.STOPPING:
                self._queues.finish(sequence)

    def detach(self, sequence: Sequence) -> None:
        """End a sequence that has just drawn a token, and leave its blocks to the caller, for a lease."""
        self._queues.finish(sequence, keeps_blocks=True)
        sequence.block_table.commit_last()

    def _share_step_tokens(self, ready: list[Sequence]) -> dict[Sequence, int]:
        """How many tokens each sequence that is reading its prompt computes in this step.

        Each sequence that is generating gets its one token first. Tenants split the rest evenly, and what one does not
        need goes to the others. A tenant's part goes to its prompts in order of rank.
        """
        prompts: dict[TenantQueue, list[Sequence]] = {}
        budget = self._step_tokens - len(ready)
        for sequence in ready:
            if sequence.num_tokens - sequence.block_table.num_computed > 1:
                prompts.setdefault(self._queues.tenants[sequence.tenant], []).append(sequence)
                budget += 1

        def demand(tenant: TenantQueue) -> float:
            return sum(self._span_length(sequence, budget) for sequence in prompts[tenant]) / tenant.share.weight

        lengths = {}
        weight_left = sum(tenant.share.weight for tenant in prompts)
        for tenant in sorted(prompts, key=demand):
            part = min(budget, max(1, round(budget * tenant.share.weight / weight_left)))
            weight_left -= tenant.share.weight
            for sequence in prompts[tenant]:
                lengths[sequence] = num_tokens = self._span_length(sequence, part)
                part -= num_tokens
                budget -= num_tokens
        return lengths

    def _span_length(self, sequence: Sequence, budget: int) -> int:
        # The last token draws the next, so it sits out until the mask is ready.
        num_tokens = min(sequence.num_uncomputed - sequence.awaits_mask, budget)
        if self.pool.has_state:  # A recurrent state exists only where a span ends, so spans end at the snapshots.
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
        if end == sequence.num_tokens:
            span.draw = sequence.draw(end)
        if sequence.sampling.score_prompt:
            span.targets, span.num_logprobs = sequence.targets(start, end), sequence.sampling.num_logprobs or 0
        plan.step.spans.append(span)
        plan.sequences.append(sequence)
        return True
