import asyncio
import json

import pytest

from baton_shared import clock
from benchmarks.harness.client import BenchmarkError
from benchmarks.simulation.event_loop import run_in_virtual_time
from benchmarks.simulation.fleet import VirtualFleet
from benchmarks.simulation.trace import Arrival, read_trace

# Five conversations of three turns. Each turn adds 512 tokens.
LINES = [
    json.dumps(
        {
            "timestamp": 5000 * turn + 700 * chat,
            "input_length": 512 * (turn + 2),
            "output_length": 5,
            "hash_ids": [10 * chat + part for part in range(turn + 2)],
        }
    )
    for turn in range(3)
    for chat in range(5)
]


@pytest.fixture
def trace(tmp_path):
    (tmp_path / "trace").write_text("\ufeff" + "\r\n\r\n".join(LINES), encoding="utf-8")
    return read_trace(tmp_path / "trace")


@pytest.mark.parametrize("num_context", [0, 3])
def test_placement_reuses_all_that_one_cache_would_and_round_robin_nothing(trace, num_context):
    reports = [
        VirtualFleet({"context": num_context, "generation": 3}, 100_000, policy).replay(trace)
        for policy in ("baton", "affinity-only", "round-robin")
    ]
    assert [report.reused_share for report in reports] == [(2 + 3) / (2 + 3 + 4)] * 2 + [0]
    assert reports[0].first_token_mean_s < reports[2].first_token_mean_s


def test_an_idle_worker_takes_the_arithmetic_of_the_prompt_to_give_its_first_token():
    report = VirtualFleet({"generation": 1}, 10_000, "baton").replay([Arrival(0, 2048, 3, [1, 2, 3, 4])])
    flop = 2048 * 14e9 + 2048 * 1024 * 4 * 32 * 4096
    assert report.first_token_mean_s == pytest.approx(flop / 550e12)


def test_a_hand_off_moves_the_prompt_at_the_rate_of_the_link_and_leaves_nothing_held():
    fleet = VirtualFleet({"context": 1, "generation": 1}, 10_000, "baton", link_bytes_per_second=1e9)
    fleet.replay([Arrival(0, 512, 3, [1])])
    assert [worker.model.num_computed for worker in fleet.workers] == [512, 2]
    assert fleet.workers[1].link.fetch_rate == pytest.approx(1e9 / 131_072)
    for worker in fleet.workers:
        assert not (worker.engine.requests or worker.engine.leases or worker.engine.scheduler.pool.num_active)


def test_a_burst_that_overfills_the_caches_is_served_and_gives_the_same_figures_again():
    burst = [Arrival(0, 1500, 548, [0, number % 7 + 1, number + 10]) for number in range(12)]
    first, second = (VirtualFleet({"context": 2, "generation": 2}, 2048, "baton").replay(burst) for _ in range(2))
    assert first == second
    assert first.requests == 12


def test_a_request_that_a_worker_refuses_fails_the_replay():
    with pytest.raises(BenchmarkError, match="A request failed"):
        VirtualFleet({"generation": 1}, 256, "baton").replay([Arrival(0, 512, 3, [1])])


def test_timeouts_and_measurements_follow_the_virtual_clock():
    async def main():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(asyncio.sleep(7200), 3600)
        return clock.now()

    real = clock.now
    assert run_in_virtual_time(main()) == 3600
    assert clock.now is real


def test_a_bad_line_is_named(tmp_path):
    (tmp_path / "trace").write_text(LINES[0] + "\n" + LINES[1].replace("1024", "9999"))
    with pytest.raises(BenchmarkError, match="line 2: hash_ids"):
        read_trace(tmp_path / "trace")
