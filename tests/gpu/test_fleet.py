"""Real routers and workers on a GPU's paths."""

import pytest
import torch

from tests import checkpoints
from tests.fleet import Fleet
from tests.fleets.calls import at_once, complete, prompt

FLAGS = {"dtype": "float32", "kv_cache_tokens": 2048, "block_size": 16, "max_running": 2}
if torch.cuda.device_count():
    FLAGS["prefix"] = ["env"]  # a process of its own from the start, since CUDA does not survive a fork


def serve(folder, tmp_path, context, generation):
    """Returns how many blocks came through shared memory, of how many."""
    prompts = [prompt(length, length) for length in (35, 5)]
    with Fleet(folder, tmp_path, **FLAGS) as fleet:
        fleet.redis.start()
        fleet.add_router()
        fleet.add_worker("context", **context)
        worker = fleet.add_worker("generation", **generation)
        fleet.wait()
        replies = at_once(lambda token_ids: complete(fleet.router, token_ids, 4), prompts)
        assert [reply.tokens for reply in replies] == [checkpoints.greedy(folder, ids, 4) for ids in prompts]
        assert worker.metric("baton_worker_failed_pulls_total") == 0
        return worker.metric("baton_worker_copied_blocks_total"), worker.metric("baton_worker_pulled_blocks_total")


@pytest.mark.slow
def test_a_hand_off_within_a_device(device, tmp_path):
    folder = checkpoints.build("llama", tmp_path / "model", num_hidden_layers=1, num_key_value_heads=1)
    assert serve(folder, tmp_path, {"device": device}, {"device": device}) == (4, 4)


@pytest.mark.parametrize(("one", "other"), [("cpu", "cuda:0"), ("cuda:0", "cpu")])
def test_a_hand_off_over_tcp_between_a_gpu_and_the_cpu(gpu, tiny_model, tmp_path, one, other):
    assert serve(tiny_model, tmp_path, {"device": one}, {"device": other}) == (0, 4)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="This needs two GPUs.")
def test_a_hand_off_between_gpus(gpu, tiny_model, tmp_path):
    assert serve(tiny_model, tmp_path, {"device": "cuda:0"}, {"device": "cuda:1"}) == (4, 4)


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="This needs two GPUs, or the interpreter.")
def test_two_ranks_take_the_fused_path_and_replay_graphs(device, tmp_path):
    folder = checkpoints.build("qwen2", tmp_path / "model", num_hidden_layers=1, num_attention_heads=2)
    with Fleet(folder, tmp_path, **FLAGS, device=device, tensor_parallel=2) as fleet:
        fleet.start(context=0)
        assert complete(fleet.router, prompt(20), 4).tokens == checkpoints.greedy(folder, prompt(20), 4)
        assert "replay graphs" in fleet.workers["generation-1"].log
        assert "Using the fused GPU forward path" in fleet.workers["generation-1"].log
