"""Recurrent states have one format for any number of ranks."""

import sys

import pytest

from tests.checkpoints import build, greedy
from tests.fleet import Fleet
from tests.fleets.test_tensor_parallel import FLAGS, PROMPTS, serve, start

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Tensor parallelism needs Linux.")


@pytest.mark.slow
def test_one_rank_hands_recurrent_states_to_two(tmp_path):
    folder = build("qwen3_next", tmp_path / "model")
    with Fleet(folder, tmp_path, **FLAGS) as fleet:
        _, generation = start(fleet, {}, {"tensor_parallel": 2})
        assert [reply.tokens for reply in serve(fleet, PROMPTS, 8)] == [greedy(folder, ids, 8) for ids in PROMPTS]
        assert generation.metric("baton_worker_pulled_blocks_total") > 0
        assert generation.metric("baton_worker_failed_pulls_total") == 0
