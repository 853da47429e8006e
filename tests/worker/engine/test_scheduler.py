"""Reuse, eviction and order, on the real scheduler and cache."""

import random

import pytest

from baton_worker.cache.pool import Pool
from baton_worker.cache.prefixes import longest_prefix
from baton_worker.engine.queues import PATIENCE_STEPS
from baton_worker.engine.scheduler import Scheduler
from tests.worker.engine.toy_model import BLOCK, KINDS, WINDOWED, ToyRunner, expected, new_sequence, settings

every_kind = pytest.mark.parametrize("kinds", KINDS.values(), ids=KINDS)


def text(length, seed=0):
    return random.Random(seed).choices(range(50), k=length)


class Bench:
    def __init__(self, kinds, num_pages=2000, **changes):
        self.kinds = kinds
        self.pool = Pool(kinds, num_pages)
        self.runner = ToyRunner(kinds, num_pages)
        self.scheduler = Scheduler(self.pool, settings(**changes))
        self.finished = []

    def add(self, prompt, max_tokens=1, **start):
        sequence = new_sequence(self.pool, prompt, max_tokens, **start)
        self.scheduler.add(sequence)
        return sequence

    def step(self):
        plan = self.scheduler.schedule()
        for sequence, _ in self.scheduler.record(plan, self.runner.run(plan.step)):
            if sequence.finish_reason():
                self.scheduler.remove(sequence)
                self.finished.append(sequence)
        return plan

    def finish(self):
        while self.scheduler.running or self.scheduler.waiting:
            self.step()
        for sequence in self.finished:
            prompt, output = (
                sequence.token_ids[: sequence.num_prompt_tokens],
                sequence.token_ids[sequence.num_prompt_tokens :],
            )
            assert list(output) == expected(self.kinds, prompt, len(output))
        self.finished.clear()

    def serve(self, prompt, max_tokens=1, **start):
        sequence = self.add(prompt, max_tokens, **start)
        self.finish()
        return sequence

    def cached(self, prompt, **start):
        return longest_prefix(self.pool, new_sequence(self.pool, prompt, **start).chain, len(prompt))


@every_kind
def test_the_next_turn_reuses_the_whole_conversation(kinds):
    bench = Bench(kinds)
    turn = bench.serve(text(41), 10)
    assert turn.num_cached_tokens == 0
    assert bench.serve([*turn.token_ids, *text(9, 1)], 3).num_cached_tokens == 41 + 10 - 1


@every_kind
def test_a_repeated_prompt_is_computed_again_only_in_its_last_block(kinds):
    bench = Bench(kinds)
    bench.serve(text(43), 5)
    can_divide = all(kind.divisible for kind in kinds)
    assert bench.serve(text(43), 5).num_cached_tokens == (42 if can_divide else 40)


def test_a_partly_matching_block_is_copied_and_its_original_stays_usable():
    bench = Bench(KINDS["full"])
    bench.serve(text(24))
    assert bench.serve([*text(24)[:22], 49 - text(24)[22], 7], 9).num_cached_tokens == 22
    assert bench.serve([*text(24), 1], 4).num_cached_tokens == 24


def test_another_root_shares_nothing():
    bench = Bench(KINDS["full"])
    bench.serve(text(40))
    assert bench.serve(text(40), root=b"x" * 32).num_cached_tokens == 0


def test_eviction_takes_the_least_recently_used_leaves_first():
    bench = Bench(KINDS["full"], num_pages=21)
    old, recent = text(40, 1), text(40, 2)
    bench.serve(old)
    bench.serve(recent)
    bench.serve(text(16, 3))
    assert (bench.cached(old), bench.cached(recent)) == (28, 40)


def test_a_sequence_commits_below_an_ancestor_that_was_evicted():
    bench = Bench((WINDOWED,), num_pages=2 * WINDOWED.peak_blocks(1000, 16))
    sequence = bench.serve(text(30), 70)
    assert bench.cached(text(30)[:8]) == 0
    assert bench.serve([*sequence.token_ids, 1], 5).num_cached_tokens == 99


@every_kind
def test_sequences_that_run_through_a_reset_finish_right_and_commit_nothing(kinds):
    bench = Bench(kinds, max_running=2)
    bench.serve(text(30))
    for seed in range(3):
        bench.add(text(30) + text(20, seed), 12)
    bench.step()
    bench.scheduler.reset(None)
    bench.finish()
    assert bench.pool.counts().free == bench.pool.num_pages


def test_a_tenants_reset_leaves_the_others_blocks():
    bench = Bench(KINDS["everything"])
    for name in (b"a", b"b"):
        bench.serve(text(40), root=name * 32, tenant=name)
    bench.scheduler.reset(b"a")
    assert (bench.cached(text(40), root=b"a" * 32), bench.cached(text(40), root=b"b" * 32)) == (0, 40)


def test_several_windows_survive_preemption_with_a_duplicate_prompt_in_flight():
    kinds = KINDS["several windows"]
    bench = Bench(kinds, num_pages=sum(kind.num_pages * kind.peak_blocks(130, 16) for kind in kinds))
    for seed in (0, 0, 1, 1):
        bench.add(text(25, seed), 100)
    bench.finish()
    assert bench.scheduler.num_preemptions


@pytest.mark.parametrize("num_shared", [400, 1500])
def test_a_recurrent_model_resumes_from_where_prompts_were_seen_to_branch(num_shared):
    bench = Bench(KINDS["hybrid"], step_tokens=512)
    reused = [bench.serve([*text(num_shared), ending, *text(30, ending)]).num_cached_tokens for ending in range(3)]
    assert reused == [0, 0, num_shared]


def test_a_hit_counts_only_where_every_kind_can_resume():
    kinds, prompt = KINDS["several windows"], text(32)
    roomy, tight = Bench(kinds), Bench(kinds, num_pages=22, step_tokens=4)
    for bench in (roomy, tight):
        bench.serve(prompt)
    assert len(tight.pool.trees[0].blocks) == 32 // BLOCK  # full attention has it all, and the windows have moved on
    assert roomy.serve(prompt[:16], 4).num_cached_tokens == 15
    assert tight.serve(prompt[:16], 4).num_cached_tokens == 0


@pytest.mark.parametrize("length", range(21, 21 + BLOCK))
def test_a_prompt_past_the_window_may_end_anywhere_in_a_block(length):
    bench = Bench(KINDS["several windows"])
    bench.serve(text(length), 2)
    assert bench.serve(text(length), 12).num_cached_tokens == length - 1


def test_a_windowed_sequence_stops_growing_at_its_window():
    bench = Bench((WINDOWED,))
    bench.add(text(5), 200)
    active = [bench.step() and bench.pool.num_active for _ in range(199)]
    assert max(active) == max(active[:20]) <= WINDOWED.num_pages * (WINDOWED.window // BLOCK + 2)


@every_kind
def test_concurrent_prompts_compute_their_shared_prefix_once(kinds):
    bench = Bench(kinds)
    for ending in range(8):
        bench.add([*text(100), ending, *text(9, ending)])
    bench.finish()
    assert bench.runner.num_computed == 100 + 8 * 10


def test_a_long_prompt_does_not_hold_up_a_sequence_that_is_generating():
    bench = Bench(KINDS["full"])
    stream = bench.add(text(3), 30)
    bench.step()
    bench.add(text(200, 1), priority=-1)
    for _ in range(10):
        plan = bench.step()
        assert stream in plan.sequences
        assert sum(len(span.token_ids) for span in plan.step.spans) == 16


def test_a_lower_priority_number_goes_first():
    bench = Bench(KINDS["full"], max_running=1)
    sequences = [bench.add(text(5, priority), 2, priority=priority) for priority in (3, -2, 0)]
    for _ in range(6):
        bench.step()
    assert bench.finished == [sequences[1], sequences[2], sequences[0]]


def test_a_stream_of_urgent_requests_starves_nobody():
    bench = Bench(KINDS["full"], max_running=1)
    patient = bench.add(text(5), priority=10**9)
    for seed in range(PATIENCE_STEPS + 10):
        bench.add(text(5, seed))
        bench.step()
    assert patient in bench.finished


def test_a_step_that_runs_ahead_keeps_the_block_that_a_twin_replaces():
    bench = Bench(KINDS["full"])
    twins = [bench.add(text(3), 12) for _ in range(2)]
    plan = bench.scheduler.schedule()
    while plan:
        ahead = bench.scheduler.schedule_ahead(plan)
        read = {page for span in ahead.step.spans for page in span.tables[0].flat} if ahead else set()
        results = bench.runner.run(plan.step)
        bench.scheduler.record(plan, results)
        assert read.isdisjoint(bench.pool._free)
        if plan := ahead:
            plan.step.continue_from(results)
    assert [list(twin.token_ids[3:]) for twin in twins] == [expected(KINDS["full"], text(3), 12)] * 2
    assert twins[0].block_table.block(0, 1) is twins[1].block_table.block(0, 1)


@pytest.mark.parametrize("length", range(21, 21 + BLOCK))
def test_a_recurrent_model_runs_ahead_and_keeps_its_state_where_it_stops(length):
    bench = Bench(KINDS["hybrid"], step_tokens=64)
    turn = [*text(length), *expected(bench.kinds, text(length), 6)]
    sequence = bench.add(text(length), 100)
    num_ahead = 0
    while bench.scheduler.running or bench.scheduler.waiting:
        plan = bench.scheduler.schedule()
        while plan:
            ahead = bench.scheduler.schedule_ahead(plan)
            results = bench.runner.run(plan.step)
            if bench.scheduler.record(plan, results) and len(sequence.token_ids) == len(turn):
                bench.scheduler.remove(sequence)  # as for a stop token
            if plan := ahead:
                num_ahead += 1
                plan.step.continue_from(results)
    assert num_ahead == 6
    assert bench.serve([*turn, 1, 2], 3).num_cached_tokens == len(turn)
    assert bench.serve(text(length), 3).num_cached_tokens == 20


def test_a_failed_step_leaves_nothing_in_the_cache():
    bench = Bench(KINDS["hybrid"])
    sequence = bench.add(text(3), 5)
    bench.step()
    bench.scheduler.abandon(bench.scheduler.schedule())
    bench.scheduler.remove(sequence)
    assert bench.pool.counts().free == bench.pool.num_pages
