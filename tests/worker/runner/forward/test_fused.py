import importlib
import logging
import re
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from transformers.activations import ACT2FN
from transformers.models.llama.modeling_llama import LlamaMLP

from baton_worker.kernels.cpu import target
from baton_worker.runner.backends import cpu
from baton_worker.runner.backends.cpu import CpuBackend, RecordedForward
from baton_worker.runner.backends.reference import TorchForward
from baton_worker.runner.decoder import read
from baton_worker.runner.decoder.families import FAMILIES, MLP_FAMILIES
from baton_worker.runner.decoder.interface import NotFusableError
from baton_worker.runner.decoder.readers.feed_forwards import read_mlp
from baton_worker.runner.decoder.specs import Norm
from baton_worker.runner.forward.batch import ForwardBatch
from baton_worker.runner.forward.fused_parts import FusedFeedForward, FusedMixer
from baton_worker.runner.forward.general import GeneralForward
from baton_worker.runner.loading import paths
from baton_worker.runner.loading.config import UnservableError
from tests import checkpoints, steps
from tests.worker.kernels.shapes import SHAPES
from tests.worker.runner.loading.test_text_models import CONFIGS as MULTIMODAL

PARTIAL_ROTARY = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.75}}
# transformers has no causal class for these families, so they are built inside a multimodal model.
WRAPPED_FAMILIES = {"qwen3_vl": "qwen3_vl_text", "qwen3_vl_moe": "qwen3_vl_moe_text", "mistral3": "mistral4"}
DECODERS = {
    "llama": ("llama", {}),
    "tied, biased, deep": (
        "llama",
        {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True, "hidden_size": 784, "head_dim": 64},
    ),
    "odd sizes": ("llama", {"vocab_size": 333, "intermediate_size": 1136, "head_dim": 48, "num_key_value_heads": 1}),
    "one layer": ("llama", {"num_hidden_layers": 1}),
    "qwen2": ("qwen2", {}),
    **{name: (name, checkpoints.DENSE) for name in ("exaone", "internlm3", "iquestcoder")},
    "qwen3": ("qwen3", {}),
    "mistral": ("mistral", {}),
    "phi3": ("phi3", {"head_dim": 64} | PARTIAL_ROTARY),
    "gemma2": ("gemma2", {}),
    "gemma3": ("gemma3_text", {}),
    "gemma3, capped": ("gemma3_text", {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 2.0}),
    **{name: (name, {}) for name in ("ministral3", "qwen3_moe", "mixtral", "gpt_oss", "glm4_moe")},
    **{name: (name, {}) for name in ("deepseek_v3", "qwen3_next", "qwen3_5_text", "lfm2", "granitemoehybrid")},
    "llama4": ("llama4_text", {}),
    "llama4, one expert a token, chunks of whole blocks": (
        "llama4_text",
        {"num_experts_per_tok": 1, "use_qk_norm": False, "attention_chunk_size": 32, "attention_bias": True},
    ),
    **{name: (name, {}) for name in ("deepseek_v32", "glm_moe_dsa", "qwen4_text", "qwen4_moe_text")},
    "an index with more heads than one pass takes": ("deepseek_v32", {"index_n_heads": 64, "index_topk": 131}),
    "minimax": ("minimax_m3_vl_text", {}),
    "two local blocks": ("minimax_m3_vl_text", {"index_local_blocks": 2, "index_block_size": 7}),
    "only local blocks": ("minimax_m3_vl_text", {"index_local_blocks": 3, "index_topk_blocks": 3}),
    "groups that cross blocks": ("qwen4_text", {"indexer_budget": 33, "indexer_compress_ratio": 3, "hc_count": 3}),
    "groups of one token": ("qwen4_text", {"indexer_compress_ratio": 1}),
    "n-grams in the first layer": (
        "qwen4_moe_text",
        {"ple_layer_ids": [1, 3], "eos_token_id": steps.random_tokens(9)[8]},
    ),
    **{name: (name, MULTIMODAL[name]) for name in WRAPPED_FAMILIES},
    "qwen2, windowed": ("qwen2", {"use_sliding_window": True, "sliding_window": 40, "max_window_layers": 1}),
    "experts that are not normalized": ("qwen3_moe", {"norm_topk_prob": False, "mlp_only_layers": [0]}),
    "full-rank query": ("deepseek_v3", {"q_lora_rank": None, "rope_interleave": False}),
    "glm4_moe_lite": ("glm4_moe_lite", checkpoints.LATENT),
    "qwen3_5_moe_text": ("qwen3_5_moe_text", checkpoints.CONFIGS["qwen3_5_moe"]["text_config"]),
    "lfm2_moe": ("lfm2_moe", checkpoints.CONFIGS["lfm2"] | checkpoints.EXPERTS | {"num_dense_layers": 1}),
    "granite with rotary embedding": (
        "granitemoehybrid",
        {"position_embedding_type": "rope", "num_local_experts": 0, "mamba_n_groups": 2},
    ),
}
RECURRENT_MIXERS_ELSEWHERE = {
    "mamba2": checkpoints.COMMON | {"num_heads": 8, "head_dim": 16, "state_size": 16, "n_groups": 2, "chunk_size": 32},
    "bamba": checkpoints.DENSE
    | {"mamba_n_heads": 8, "mamba_d_state": 16, "mamba_chunk_size": 32, "attn_layer_indices": [1]},
    "nemotron_h": checkpoints.DENSE
    | {
        "hybrid_override_pattern": "M*",
        "mamba_num_heads": 8,
        "mamba_head_dim": 16,
        "ssm_state_size": 16,
        "n_groups": 2,
    },
}


def logits_in_pieces(runner, token_ids, piece):
    sequence = steps.Sequence(steps.Pool(runner), token_ids)
    pieces = []
    while count := min(piece, len(token_ids) - sequence.num_computed):
        pieces.append(runner._forward(ForwardBatch.pack([sequence.advance(count)], range(count), runner.store)))
    return torch.cat(pieces).float()


def relative_error(logits, exact):
    return float(((logits - exact).std(dim=-1) / exact.std(dim=-1)).mean())


@pytest.mark.parametrize("name", DECODERS)
def test_listed_families_are_fused_and_give_transformers_logits(tmp_path, name):
    architecture, changes = DECODERS[name]
    folder = checkpoints.build(architecture, tmp_path, **changes)
    runner, token_ids = steps.load(folder, threads=2), steps.random_tokens(200)
    assert isinstance(runner._forward, RecordedForward)
    exact = checkpoints.logits(folder, token_ids)
    for piece in (1, 150):
        assert relative_error(logits_in_pieces(runner, token_ids, piece), exact) < 1e-4


ONLY_FUSED = [name for name, (each, _) in DECODERS.items() if each in FAMILIES and not FAMILIES[each].has_general_path]


@pytest.mark.parametrize("name", ONLY_FUSED)
def test_a_family_without_a_general_path_runs_on_plain_torch_where_the_kernels_refuse(tmp_path, monkeypatch, name):
    monkeypatch.setattr(cpu, "LANES", 1000)  # No width is a multiple of this.
    architecture, changes = DECODERS[name]
    folder, token_ids = checkpoints.build(architecture, tmp_path, **changes), steps.random_tokens(200)
    runner = steps.load(folder)
    assert isinstance(runner._forward, TorchForward)
    assert relative_error(logits_in_pieces(runner, token_ids, 67), checkpoints.logits(folder, token_ids)) < 1e-4


@pytest.mark.parametrize("architecture", ["llama4_text", "glm_moe_dsa", "qwen4_moe_text", "minimax_m3_vl_text"])
def test_a_family_without_a_general_path_is_served_in_float16_and_where_onednn_is_faster(
    tmp_path, monkeypatch, architecture
):
    monkeypatch.setattr(paths, "prefers_onednn", lambda dtype: True)
    folder, token_ids = checkpoints.build(architecture, tmp_path), steps.random_tokens(100)
    assert isinstance(steps.load(folder, dtype="bfloat16")._forward, RecordedForward)
    (scores,) = steps.score_together(steps.load(folder, dtype="float16"), [token_ids])
    assert np.median(np.abs(scores - steps.expected_scores(folder, token_ids))) < 0.02


def test_an_index_that_no_backend_computes_is_refused(tmp_path):
    with pytest.raises(UnservableError, match="index_local_blocks is not between 1 and"):
        steps.load(checkpoints.build("minimax_m3_vl_text", tmp_path, index_local_blocks=0))


def test_every_listed_family_is_compared_with_transformers():
    assert {WRAPPED_FAMILIES.get(architecture, architecture) for architecture, _ in DECODERS.values()} == set(FAMILIES)


@pytest.mark.slow
def test_every_listed_mlp_gives_the_output_of_transformers_class():
    root = Path(transformers.__file__).parent / "models"
    classes = [
        getattr(importlib.import_module(f"transformers.models.{path.parent.name}.{path.stem}"), name)
        for path in sorted(root.glob("*/modeling_*.py"))
        for name in re.findall(r"^class (\w+MLP)\(", path.read_text(), re.MULTILINE)
        if name in MLP_FAMILIES
    ]
    assert {each.__name__ for each in classes} == set(MLP_FAMILIES)
    torch.manual_seed(0)
    backend = CpuBackend(torch.float32)
    for mlp_class in classes:
        # Each constructor wants a config of its own, so the module is put together from what the table says it has.
        family, module = MLP_FAMILIES[mlp_class.__name__], mlp_class.__new__(mlp_class)
        torch.nn.Module.__init__(module)
        for name in family.gate_up_projections:
            setattr(module, name, torch.nn.Linear(32, 96 // len(family.gate_up_projections)))
        setattr(module, family.down_projection, torch.nn.Linear(48, 32))
        if family.activation:
            setattr(module, family.activation, ACT2FN["silu"])
        module.swiglu_alpha, module.swiglu_limit = 1.702, 7.0
        hidden = 10 * torch.randn(1, 5, 32)
        fused = FusedFeedForward(backend.compile_part(read_mlp(module.requires_grad_(False), backend)))
        assert torch.allclose(fused(hidden), module(hidden), rtol=1e-4, atol=1e-4), mlp_class


@pytest.mark.parametrize(
    ("architecture", "changes", "message"),
    [
        ("llama", {}, "fused CPU forward path"),
        ("gpt2", {}, "general forward path, because there is no fused path for gpt2 models"),
        ("llama", {"hidden_act": "relu"}, "general forward path, because the fused kernels do not have the activation"),
        ("llama", {"head_dim": 24}, "general forward path, because the CPU attention kernel does not support"),
        (
            "llama",
            {"intermediate_size": 40},
            "general forward path, because the CPU kernels take widths that are multiples",
        ),
    ],
)
def test_the_log_names_the_forward_path_and_the_reason(tmp_path, caplog, architecture, changes, message):
    with caplog.at_level(logging.INFO):
        steps.load(checkpoints.build(architecture, tmp_path, **changes))
    (line,) = [line for line in caplog.messages if "forward path" in line]
    assert line.startswith(f"Using the {message}")


@pytest.mark.parametrize("architecture", ["lfm2", "granitemoehybrid", "qwen3_next", "qwen3_5_text", "gpt_oss"])
def test_the_general_path_has_the_same_kernels_for_mlps_experts_and_mixers(tmp_path, monkeypatch, architecture):
    monkeypatch.delitem(FAMILIES, architecture)
    folder, token_ids = checkpoints.build(architecture, tmp_path), steps.random_tokens(100)
    runner = steps.load(folder, threads=2)
    modules = [type(module) for module in runner._forward._model.modules()]
    assert FusedFeedForward in modules
    assert modules.count(FusedMixer) == len(runner.store.layout.recurrent)
    assert not [each for each in modules if each.__name__.endswith("Experts")]
    assert relative_error(logits_in_pieces(runner, token_ids, 70), checkpoints.logits(folder, token_ids)) < 1e-4


@pytest.mark.parametrize("architecture", RECURRENT_MIXERS_ELSEWHERE)
def test_other_models_with_a_listed_mixer_give_transformers_logits(tmp_path, architecture):
    folder = checkpoints.build(architecture, tmp_path, **RECURRENT_MIXERS_ELSEWHERE[architecture])
    runner, token_ids = steps.load(folder), steps.random_tokens(100)
    assert any(isinstance(module, FusedMixer) for module in runner._forward._model.modules())
    assert relative_error(logits_in_pieces(runner, token_ids, 70), checkpoints.logits(folder, token_ids)) < 1e-4


def test_latent_attention_is_cached_in_its_latent_form(tmp_path):
    runner, config = steps.load(checkpoints.build("deepseek_v3", tmp_path)), checkpoints.LATENT
    per_token_and_layer = runner.block_bytes(0) / 4 / runner.kinds[0].block_size / config["num_hidden_layers"]
    assert per_token_and_layer == config["kv_lora_rank"] + config["qk_rope_head_dim"]


def test_an_mlp_with_other_code_or_another_activation_is_left_alone():
    class Clamped(LlamaMLP):
        def forward(self, x):
            return self.down_proj(self.act_fn(self.gate_proj(x).clamp(max=1000)) * self.up_proj(x))

    sizes = {"hidden_size": 32, "intermediate_size": 32}
    backend = CpuBackend(torch.float32)
    assert read_mlp(LlamaMLP(transformers.LlamaConfig(**sizes)), backend)
    for module in (
        Clamped(transformers.LlamaConfig(**sizes)),
        LlamaMLP(transformers.LlamaConfig(**sizes, hidden_act="relu")),
    ):
        with pytest.raises(NotFusableError):
            read_mlp(module, backend)


@pytest.mark.parametrize("wanted", [[], [39], [0, 17, 39], [39, 3, 4, 39], list(range(40))[::-1]])
def test_any_rows_may_be_wanted(tiny_model, wanted):
    runner, token_ids = steps.load(tiny_model), steps.random_tokens(41)
    sequence, exact = steps.Sequence(steps.Pool(runner), token_ids), checkpoints.logits(tiny_model, token_ids)
    for count, rows, expected in ((40, wanted, exact[wanted]), (1, [0], exact[40:])):
        logits = runner._forward(ForwardBatch.pack([sequence.advance(count)], rows, runner.store))
        torch.testing.assert_close(logits, expected, rtol=1e-4, atol=1e-4)


def test_a_token_outside_the_embedding_is_refused(tiny_model):
    runner = steps.load(tiny_model)
    with pytest.raises(IndexError, match="outside the embedding"):
        logits_in_pieces(runner, [5, checkpoints.VOCAB_SIZE], 2)


@pytest.mark.parametrize(
    ("architecture", "changes"),
    [
        ("granite", {"residual_multiplier": 0.99}),
        ("smollm3", {}),
        ("cohere", {}),
        ("gemma", {}),
        ("helium", {}),
        ("olmo2", {}),
        ("llama", {"hidden_act": "relu"}),
    ],
)
def test_lookalikes_are_not_taken_for_the_common_decoder(architecture, changes):
    config = transformers.AutoConfig.for_model(architecture, **checkpoints.DENSE | changes)
    with pytest.raises(NotFusableError):
        read.read_decoder(transformers.AutoModelForCausalLM.from_config(config), CpuBackend(torch.float32), 4096)


def test_a_fused_path_that_fails_the_check_gives_way(tiny_model, monkeypatch, caplog):
    monkeypatch.setattr(read, "read_norm", lambda module, family: Norm(2 * module.weight, 1e-6))
    with caplog.at_level(logging.WARNING):
        runner, token_ids = steps.load(tiny_model), steps.random_tokens(30)
    assert isinstance(runner._forward, GeneralForward)
    assert "general forward path, which is slower, because the fused CPU path failed" in caplog.text
    (scores,) = steps.score_together(runner, [token_ids])
    np.testing.assert_allclose(scores, steps.expected_scores(tiny_model, token_ids), atol=1e-3)


def assert_bfloat16_is_as_close_as_transformers(folder, token_ids):
    """Both sides start from the same bfloat16 weights, so that only arithmetic differs."""
    runner = steps.load(folder, dtype="bfloat16")
    assert isinstance(runner._forward, RecordedForward)
    models = [transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16) for _ in range(2)]
    with torch.no_grad():
        theirs, exact = (model(torch.tensor([token_ids])).logits[0].float() for model in (models[0], models[1].float()))
    ours = logits_in_pieces(runner, token_ids, 47)
    assert 0 < relative_error(ours, exact) <= relative_error(theirs, exact)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("architecture", ["llama", "qwen3", "gemma3_text", "qwen3_5_text", "deepseek_v3"])
def test_bfloat16_is_as_close_to_float32_as_transformers_own(tmp_path, monkeypatch, architecture, shape):
    monkeypatch.setattr(target, "host", lambda: SHAPES[shape])
    assert_bfloat16_is_as_close_as_transformers(checkpoints.build(architecture, tmp_path), steps.random_tokens(200))


@pytest.mark.slow
@pytest.mark.parametrize("shape", SHAPES)
def test_bfloat16_is_as_close_on_a_trained_model(monkeypatch, shape):
    monkeypatch.setattr(target, "host", lambda: SHAPES[shape])
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    text = "A router places each request on the worker that holds most of its prompt, unless that worker is busy. "
    text += "The context worker reads the prompt, and the generation worker writes the answer, one token at a time."
    assert_bfloat16_is_as_close_as_transformers(name, transformers.AutoTokenizer.from_pretrained(name).encode(text))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_kernels_and_transformers_keep_a_convolution_of_two_taps_in_blocks_of_unequal_size(
    tmp_path, monkeypatch, dtype
):
    """Workers whose blocks are equally large exchange them, and these two lay the state out differently."""
    folder, token_ids = checkpoints.build("lfm2", tmp_path, conv_L_cache=2), steps.random_tokens(100)
    with_kernels = steps.load(folder, dtype=dtype)
    monkeypatch.setattr(cpu, "LANES", 1000)  # No width is a multiple of this.
    without = steps.load(folder, dtype=dtype)
    assert [any(layer.module for layer, _ in each.store.layout.recurrent) for each in (with_kernels, without)] == [0, 1]
    assert with_kernels.block_bytes(1) != without.block_bytes(1)
    error = relative_error(logits_in_pieces(with_kernels, token_ids, 7), checkpoints.logits(folder, token_ids))
    assert error < (1e-4 if dtype == "float32" else 0.1)
