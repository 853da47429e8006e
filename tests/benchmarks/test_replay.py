import json

import pytest

from benchmarks.harness.client import BenchmarkError
from benchmarks.simulation.fleet import VirtualFleet
from benchmarks.simulation.trace import read_trace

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


def test_a_bad_line_is_named(tmp_path):
    (tmp_path / "trace").write_text(LINES[0] + "\n" + LINES[1].replace("1024", "9999"))
    with pytest.raises(BenchmarkError, match="line 2: hash_ids"):
        read_trace(tmp_path / "trace")
