"""Chunked and indexed attention on the GPU's path, against transformers."""

import numpy as np
import pytest

from baton_worker.engine.step import Step
from baton_worker.runner.backends.gpu import GpuBackend
from baton_worker.runner.forward import cuda_graphs
from tests import checkpoints
from tests.steps import Pool, Sequence, expected_scores, load, random_tokens

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:All-NaN")]

# The interpreter's time grows with the layers, heads and experts.
FEW_HEADS = {"num_key_value_heads": 1, "num_attention_heads": 2}
CHANGES = {
    "llama4_text": FEW_HEADS
    | {"num_hidden_layers": 2, "no_rope_layers": [1, 0], "moe_layers": [0], "num_local_experts": 2},
    "glm_moe_dsa": {"num_hidden_layers": 2, "indexer_types": ["full", "shared"], "first_k_dense_replace": 2},
    "qwen4_moe_text": FEW_HEADS
    | {"num_hidden_layers": 2, "layer_types": ["linear_attention", "indexed_attention"], "ple_layer_ids": [1]}
    | {"linear_num_key_heads": 1, "linear_num_value_heads": 1, "num_experts": 2, "hc_count": 2},
    "minimax_m3_vl_text": {"num_hidden_layers": 1, "layer_types": ["indexed_attention"], "mlp_layer_types": ["dense"]},
}


@pytest.mark.parametrize("architecture", CHANGES)
def test_prompts_and_then_single_tokens_score_as_in_transformers(device, tmp_path, monkeypatch, architecture):
    monkeypatch.setattr(cuda_graphs, "_SIZES", (2,))
    folder = checkpoints.build(architecture, tmp_path, **CHANGES[architecture])
    runner = load(folder, device=str(device), max_running=2, step_tokens=128)
    is_graphed = isinstance(runner._forward, cuda_graphs.GraphedForward)
    assert is_graphed == (architecture == "llama4_text")
    assert isinstance((runner._forward._forward if is_graphed else runner._forward)._backend, GpuBackend)

    pool = Pool(runner)
    sequences = [Sequence(pool, random_tokens(length + 3, length)) for length in (79, 2)]
    scores = [[] for _ in sequences]
    for counts in [(79, 2), (1, 1), (1, 1)]:
        spans = [sequence.advance(count) for sequence, count in zip(sequences, counts, strict=True)]
        for own, result in zip(scores, runner.run(Step([], spans)), strict=True):
            own += [score.chosen for score in result.scores]
    for sequence, own in zip(sequences, scores, strict=True):
        np.testing.assert_allclose(own, expected_scores(folder, sequence.token_ids), atol=2e-4)
