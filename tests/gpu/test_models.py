"""Whole models on the Triton kernels and graphs, against transformers."""

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from baton_worker.engine.step import Step
from baton_worker.kernels.cuda.attention import TritonAttention
from baton_worker.kernels.cuda.recurrence import TritonRecurrence
from baton_worker.runner.backends.reference import TorchForward
from baton_worker.runner.decoder.families import FAMILIES
from baton_worker.runner.forward import cuda_graphs
from baton_worker.runner.forward.cuda_graphs import GraphedForward
from baton_worker.runner.forward.fused_parts import FusedFeedForward, FusedMixer
from baton_worker.runner.forward.general import GeneralForward
from tests import checkpoints
from tests.steps import Pool, Sequence, expected_scores, load, random_tokens

pytestmark = pytest.mark.filterwarnings("ignore:All-NaN")  # the interpreter's, in the start-up check
slow = pytest.mark.slow
SMALL = {"num_key_value_heads": 1, "num_attention_heads": 2}  # the interpreter's time grows with the heads

TWO_LAYERS = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
DELTA = SMALL | TWO_LAYERS | {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
MAMBA = SMALL | TWO_LAYERS | {"mamba_n_heads": 2, "mamba_expand": 1, "num_local_experts": 2}
CONVOLUTION = SMALL | {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]}
ONE_WINDOW = SMALL | {"num_hidden_layers": 1, "layer_types": ["sliding_attention"]}
ONE_LATENT = {"num_hidden_layers": 1, "first_k_dense_replace": 0}


@pytest.mark.parametrize(
    ("architecture", "changes", "path"),
    [
        pytest.param("qwen3", SMALL, TorchForward, id="qwen3"),
        pytest.param("gemma2", SMALL, TorchForward, id="gemma2", marks=slow),
        pytest.param("gpt_oss", ONE_WINDOW, TorchForward, id="gpt_oss", marks=slow),
        pytest.param("deepseek_v3", ONE_LATENT, TorchForward, id="deepseek_v3", marks=slow),
        pytest.param("qwen3_5_text", DELTA, TorchForward, id="qwen3_5_text", marks=slow),
        pytest.param("granitemoehybrid", MAMBA, GeneralForward, id="granitemoehybrid", marks=slow),
    ],
)
def test_prompts_and_then_single_tokens_score_as_in_transformers(
    device, tmp_path, monkeypatch, architecture, changes, path
):
    monkeypatch.setattr(cuda_graphs, "_SIZES", (4,))
    if path is GeneralForward:
        monkeypatch.delitem(FAMILIES, architecture)
    folder = checkpoints.build(architecture, tmp_path, **changes)
    runner = load(folder, device=str(device), max_running=4, step_tokens=64)
    assert isinstance(runner._forward, GraphedForward)
    assert isinstance(runner._forward._forward, path)
    if path is GeneralForward:
        assert {FusedFeedForward, FusedMixer} <= set(map(type, runner._forward._forward._model.modules()))

    pool = Pool(runner)
    sequences = [Sequence(pool, random_tokens(length + 4, length)) for length in (47, 1, 6)]
    scores = [[] for _ in sequences]
    # Three sequences fill a graph for four, and cross a block's end and a window's in it.
    for counts in [(47, 1, 6), (1, 1, 1), (1, 1, 1), (1, 1, 1)]:
        spans = [sequence.advance(count) for sequence, count in zip(sequences, counts, strict=True)]
        for own, result in zip(scores, runner.run(Step([], spans)), strict=True):
            own += [score.chosen for score in result.scores]
    for sequence, own in zip(sequences, scores, strict=True):
        np.testing.assert_allclose(own, expected_scores(folder, sequence.token_ids), atol=2e-4)


@slow
def test_half_precision_experts_pass_the_check_of_the_decoder_in_float32(device, tmp_path):
    folder = checkpoints.build("gpt_oss", tmp_path, **ONE_WINDOW, num_local_experts=2)
    runner = load(folder, device=str(device), dtype="float16", max_running=1)
    assert isinstance(runner._forward._forward, TorchForward)


@slow
def test_graphs_that_replay_a_stale_plan_are_not_used(device, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(TritonAttention, "refill", lambda *_: None)
    folder = checkpoints.build("llama", tmp_path, **SMALL, num_hidden_layers=1)
    assert isinstance(load(folder, device=str(device), max_running=2)._forward, TorchForward)
    assert "batches of [1, 2] do not reproduce" in caplog.text


@slow
def test_graphs_whose_padding_advances_a_state_again_are_not_used(device, tmp_path, monkeypatch, caplog):
    if device.type == "cuda":
        pytest.skip("On a GPU the rows run side by side, and may all read the state before one of them writes it.")
    refill = TritonRecurrence.refill
    monkeypatch.setattr(TritonRecurrence, "refill", lambda plan, spans, _: refill(plan, spans, len(spans.starts)))
    folder = checkpoints.build("lfm2", tmp_path, **CONVOLUTION)
    assert isinstance(load(folder, device=str(device), max_running=2)._forward, TorchForward)
    assert "batches of [2] do not reproduce" in caplog.text


@pytest.mark.parametrize(
    "architecture", ["llama", "gemma3_text", "qwen3_moe", "gpt_oss", "deepseek_v3", "qwen3_next", "granitemoehybrid"]
)
def test_bfloat16_passes_the_start_up_check_and_replays_graphs(gpu, tmp_path, architecture):
    runner = load(checkpoints.build(architecture, tmp_path), device=str(gpu), dtype="bfloat16", max_running=4)
    assert isinstance(runner._forward, GraphedForward)


def test_a_step_that_runs_out_of_memory_leaves_the_runner_working(gpu, tiny_model, monkeypatch):
    runner, token_ids = load(tiny_model, device=str(gpu), max_running=1), random_tokens(30)
    with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError):
        patch.setattr(runner, "_kernels", replace(runner._kernels, pick=lambda *_: torch.empty(1 << 42, device=gpu)))
        runner.run(Step([], [Sequence(Pool(runner), token_ids).draw()]))
    (result,) = runner.run(Step([], [Sequence(Pool(runner), token_ids).draw()]))
    assert [result.token_id] == checkpoints.greedy(tiny_model, token_ids, 1)
