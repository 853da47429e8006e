"""Two ranks on the CPU, over gloo, equal one."""

import sys

import psutil
import pytest

from tests.checkpoints import build, greedy
from tests.fleet import Fleet, eventually
from tests.fleets.calls import at_once, complete, prompt

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Tensor parallelism needs Linux.")

FLAGS = {"device": "cpu", "dtype": "float32", "kv_cache_tokens": 2048, "block_size": 16}
PROMPTS = [prompt(length, length) for length in (1, 16, 75)]


def start(fleet, context, generation):
    fleet.redis.start()
    fleet.add_router()
    workers = fleet.add_worker("context", **context), fleet.add_worker("generation", **generation)
    fleet.wait()
    return workers


def serve(fleet, prompts, num_tokens):
    return at_once(lambda token_ids: complete(fleet.router, token_ids, num_tokens), prompts)


def test_workers_of_different_sizes_exchange_blocks_and_end_with_their_ranks(tmp_path):
    folder = build("gemma2", tmp_path / "model", attention_bias=True)
    with Fleet(folder, tmp_path, **FLAGS) as fleet:
        context, generation = start(fleet, {}, {"tensor_parallel": 2})
        replies = serve(fleet, PROMPTS, 70)
        assert [reply.tokens for reply in replies] == [greedy(folder, token_ids, 70) for token_ids in PROMPTS]

        # The next turn's context worker fetches what the two ranks generated.
        history = PROMPTS[-1] + replies[-1].tokens + [5]
        assert complete(fleet.router, history, 8).tokens == greedy(folder, history, 8)
        for worker in (context, generation):
            assert worker.metric("baton_worker_pulled_blocks_total") > 0
            assert worker.metric("baton_worker_failed_pulls_total") == 0

        (rank,) = psutil.Process(generation.pid).children()
        rank.kill()
        assert eventually(lambda: generation.exit_code) == 1
        assert "Rank 1 has ended" in generation.log


@pytest.mark.slow
@pytest.mark.parametrize(("architecture", "size"), [("qwen3_next", 2), ("phi3", 1)])
def test_experts_states_and_joined_projections(tmp_path, architecture, size):
    folder = build(architecture, tmp_path / "model")
    with Fleet(folder, tmp_path, **FLAGS) as fleet:
        _, generation = start(fleet, {"tensor_parallel": size}, {"tensor_parallel": 2})
        assert [reply.tokens for reply in serve(fleet, PROMPTS, 8)] == [greedy(folder, ids, 8) for ids in PROMPTS]
        assert generation.metric("baton_worker_failed_pulls_total") == 0
        assert bool(generation.metric("baton_worker_copied_blocks_total")) == (size == 2)

        (rank,) = psutil.Process(generation.pid).children()
        generation.kill()
        eventually(lambda: not rank.is_running() or rank.status() == psutil.STATUS_ZOMBIE)


@pytest.mark.parametrize(("size", "cause"), [(3, "has a side of 64"), (4, "2 key heads")])
def test_a_size_that_does_not_divide_the_model_is_refused(tiny_model, tmp_path, size, cause):
    with Fleet(tiny_model, tmp_path, **FLAGS) as fleet:
        fleet.redis.start()
        worker = fleet.add_worker("generation", tensor_parallel=size)
        assert eventually(lambda: worker.exit_code) == 1
        assert cause in worker.log
