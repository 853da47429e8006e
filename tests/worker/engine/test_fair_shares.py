"""How tenants share a worker's places, step tokens, pool and cache, and what priority orders."""

import pytest

from baton_worker.engine.queues import PATIENCE_STEPS
from baton_worker.engine.sequence import SequenceStatus
from tests.worker.engine.test_scheduler import Bench, text
from tests.worker.engine.toy_model import BLOCK, KINDS

A, B, C = ({"tenant": name, "root": name * 32} for name in (b"a", b"b", b"c"))
FULL = KINDS["full"]


def run(bench, num_steps):
    for _ in range(num_steps):
        bench.step()


def places(bench):
    tenants = [sequence.block_table.tenant for sequence in bench.scheduler.running]
    return [tenants.count(name) for name in (b"a", b"b", b"c")]


def test_a_tenant_gets_a_place_at_once_when_another_holds_them_all():
    bench = Bench(FULL, max_running=8)
    for seed in range(8):
        bench.add(text(3, seed), 100, **A)
    run(bench, 5)
    short = bench.add(text(3), 5, **B)
    run(bench, 5)
    assert bench.finished == [short]
    assert bench.scheduler.num_preemptions == 1
    bench.finish()


def test_places_are_split_evenly_and_then_stay_put():
    bench = Bench(FULL, max_running=8)
    for tenant, count in ((A, 20), (B, 20), (C, 1)):
        for seed in range(count):
            bench.add(text(3, seed), 60, **tenant)
        run(bench, 4)
    num_preemptions = bench.scheduler.num_preemptions
    run(bench, 30)
    assert sorted(places(bench)) == [1, 3, 4]
    assert bench.scheduler.num_preemptions == num_preemptions


def test_a_weight_scales_a_tenants_places():
    bench = Bench(FULL, max_running=8)
    bench.pool.shares[b"b"].weight = 3
    for tenant in (A, B):
        for seed in range(20):
            bench.add(text(3, seed), 60, **tenant)
        run(bench, 4)
    assert places(bench) == [2, 6, 0]


def test_without_preemption_the_next_free_place_goes_to_the_tenant_with_fewest():
    bench = Bench(FULL, max_running=2, policy="guaranteed-no-evict")
    for seed in range(10):
        bench.add(text(3, seed), 5 + 10 * seed, **A)
    bench.step()
    bench.add(text(3), 20, **B)
    run(bench, 5)
    assert (places(bench), bench.scheduler.num_preemptions) == ([1, 1, 0], 0)


def test_tenants_take_turns_when_they_outnumber_the_places():
    bench = Bench(FULL, max_running=1)
    for tenant in (A, B, C):
        for seed in range(3):
            bench.add(text(3, seed), 2, **tenant)
    run(bench, 18)
    assert b"".join(sequence.block_table.tenant for sequence in bench.finished) == b"abcabcabc"


def test_prompts_of_different_tenants_split_a_steps_tokens():
    bench = Bench(FULL)
    sequences = [bench.add(text(200, seed), **A) for seed in range(3)]
    sequences += [bench.add(text(200), **B), bench.add(text(2), **C)]
    bench.scheduler.schedule()
    assert [sequence.status for sequence in sequences] == [SequenceStatus.RUNNING] * 5
    plan = bench.scheduler.schedule()
    lengths = {sequence: len(span.token_ids) for sequence, span in zip(plan.sequences, plan.step.spans, strict=True)}
    assert [lengths.get(sequence, 0) for sequence in sequences] == [7, 0, 0, 7, 2]


def test_a_tenant_gets_its_share_of_a_pool_that_another_has_filled():
    bench = Bench(FULL, num_pages=100, step_tokens=512)
    for seed in range(8):
        bench.add(text(45, seed), 30, **A)
    bench.step()
    late = bench.add(text(100), 3, **B)
    run(bench, 3)
    assert bench.finished == [late]
    bench.finish()


def test_a_full_pool_preempts_the_tenant_that_holds_most_of_it():
    bench = Bench(FULL, num_pages=100, step_tokens=512)
    for seed in range(8):
        bench.add(text(40, seed), 100, **A)
    stream = bench.add(text(4), 100, **B)
    assert all(stream in bench.step().sequences for _ in range(100))
    assert bench.scheduler.num_preemptions
    bench.finish()


def test_a_prompt_that_waits_for_room_does_not_hold_up_another_tenant():
    bench = Bench(FULL, num_pages=100, step_tokens=512)
    bench.add(text(100), 100, **A)
    bench.add(text(350, 1), **A)
    bench.step()
    short = bench.add(text(8), **B)
    bench.step()
    assert bench.finished == [short]


def test_a_prompt_beyond_its_tenants_share_gets_in_beside_endless_traffic():
    bench = Bench(FULL, num_pages=100)
    for step in range(PATIENCE_STEPS + 200):
        bench.add(text(8, step), 10, **B)
        if step == 20:
            large = bench.add(text(340), **A)
        bench.step()
    assert large in bench.finished


def test_a_flood_of_prompts_evicts_its_own_tenants_cache():
    bench = Bench(FULL, num_pages=100)
    bench.serve(text(120), **B)
    for seed in range(20):
        bench.serve(text(80, seed), **A)
    assert bench.cached(text(120), **B) == 120


def test_a_tenant_that_has_left_gives_up_its_cache_in_the_end():
    bench = Bench(FULL, num_pages=20)
    bench.serve(text(24), **B)
    for seed in range(60):
        bench.serve(text(40, seed), **A)
    assert bench.cached(text(24), **B) == 0


def test_priority_does_not_pass_another_tenant():
    bench = Bench(FULL, max_running=1)
    modest = bench.add(text(5), **B)
    for seed in range(5):
        bench.add(text(5, seed), priority=-1000, **A)
    bench.step()
    assert bench.finished == [modest]


def test_priority_orders_a_backlog_of_any_age():
    bench = Bench(FULL, max_running=1)
    for seed in range(PATIENCE_STEPS + 50):
        bench.add(text(3, seed))
    run(bench, PATIENCE_STEPS + 10)
    urgent = bench.add(text(3), priority=-1)
    bench.step()
    assert bench.finished[-1] is urgent


def test_urgent_prompts_do_not_take_every_step_from_one_that_is_running():
    bench = Bench(FULL)
    patient = bench.add(text(40), priority=1)
    for seed in range(PATIENCE_STEPS + 20):
        bench.add(text(16, seed + 1))
        bench.step()
    assert patient in bench.finished


@pytest.mark.parametrize("policy", ["max-utilization", "guaranteed-no-evict"])
def test_a_prompt_that_waits_for_room_costs_a_step_nothing(policy, monkeypatch):
    bench = Bench(FULL, num_pages=200, step_tokens=512, policy=policy)
    bench.serve(text(400))
    bench.add(text(200, 1), 60)
    bench.add(text(700))
    bench.step()
    lookups, find = [], bench.pool.trees[0].find
    monkeypatch.setattr(bench.pool.trees[0], "find", lambda path: lookups.append(path) or find(path))
    run(bench, 40)
    assert len(lookups) == 40 // BLOCK  # one for each block that the stream commits
    assert bench.scheduler.schedule_ahead(bench.scheduler.schedule())
