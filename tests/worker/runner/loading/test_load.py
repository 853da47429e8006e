"""What start-up refuses, and how it knows a checkpoint."""

import json
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.models.llama import modeling_llama

from baton_shared.checkpoint import Checkpoint
from baton_shared.errors import StartupError
from baton_worker.runner.backends.cpu import RecordedForward
from baton_worker.runner.decoder.families import FAMILIES
from baton_worker.runner.loading import paths, weights
from tests import checkpoints
from tests.checkpoints import COMMON, DENSE
from tests.steps import load

DTYPES = ["float32", "bfloat16"]


@pytest.fixture
def llama(tmp_path):
    return checkpoints.build("llama", tmp_path / "llama")


def refusal(folder, **settings):
    with pytest.raises(StartupError) as caught:
        load(folder, **settings)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"model_type": "gpt_oss", "quantization_config": {"quant_method": "mxfp4"}}, "quantized (mxfp4)"),
        ({"model_type": "gemma3", "text_config": {"quantization_config": {"quant_method": "awq"}}}, "quantized (awq)"),
        ({"model_type": "llama", "quantization_config": {"load_in_4bit": True}}, "quantized (bitsandbytes)"),
        ({"model_type": "llama", "quantization": {"bits": 4, "group_size": 64}}, "quantized (4-bit)"),
        ({"model_type": "homemade", "auto_map": {"AutoConfig": "code.Config"}}, "own code is never run"),
        ({}, "transformers does not define it"),
        ({"model_type": "t5"}, "not a decoder-only"),
        ({"model_type": "bloom"}, "AttentionInterface"),
        ({"model_type": "smollm3", "num_hidden_layers": 1, "layer_types": ["chunked_attention"]}, "chunked_attention"),
        ({"model_type": "paligemma"}, "multimodal"),
        ({"model_type": "llama", "hidden_size": "wide"}, "hidden_size"),
    ],
)
def test_a_config_is_refused_before_any_download(config, named, tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text(json.dumps(config))
    monkeypatch.setattr(Checkpoint, "download_weights", lambda _: pytest.fail("The weights were fetched."))
    assert named in refusal(tmp_path)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("architecture", "config"),
    [
        ("mamba", {"vocab_size": 320, "hidden_size": 64, "num_hidden_layers": 2}),
        ("jamba", DENSE | {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 2}),
    ],
)
def test_a_recurrent_model_that_cannot_resume_is_refused_naming_those_that_can(architecture, config, dtype, tmp_path):
    message = refusal(checkpoints.build(architecture, tmp_path, **config), dtype=dtype)
    assert "cannot resume from a saved state" in message
    assert all(family in message for family in ("LFM2", "Granite 4", "Qwen3-Next", "Qwen3.5"))


@pytest.mark.parametrize(
    ("architecture", "config", "cause"),
    [
        ("opt", COMMON | {"ffn_dim": 96, "word_embed_proj_dim": 64}, "positions from its cache's length"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "neither causal nor a sliding window"),
        ("stablelm", DENSE, "failed the start-up check"),
    ],
)
def test_a_model_that_the_packed_path_would_get_wrong_is_refused(architecture, config, cause, tmp_path):
    assert cause in refusal(checkpoints.build(architecture, tmp_path, **config))


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_faint_leak_between_packed_sequences_is_found(llama, dtype, monkeypatch):
    def leaky(self, hidden_states):
        return hidden_states + 1e-6 * torch.nn.functional.pad(hidden_states, (0, 0, 1, -1))

    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", leaky)
    monkeypatch.delitem(FAMILIES, "llama")  # the fused kernels would not run the leaky code
    monkeypatch.setattr(paths, "fuse_feed_forwards", lambda *_, **__: None)
    assert "leak" in refusal(llama, dtype=dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "fault",
    [
        pytest.param(lambda batch: batch.positions.clamp_(max=2048), id="far positions"),
        pytest.param(lambda batch: batch.store.pool.zero_(), id="resuming"),
    ],
)
def test_a_forward_path_with_a_fault_is_refused(llama, fault, dtype, monkeypatch):
    for path in (RecordedForward, paths.GeneralForward):
        monkeypatch.setattr(
            path, "__call__", lambda self, batch, run=path.__call__: (fault(batch), run(self, batch))[1]
        )
    assert "differ from its own forward pass" in refusal(llama, dtype=dtype)


def test_longrope_is_served_up_to_where_it_would_void_the_cache(tmp_path, caplog):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    checkpoints.build("phi3", tmp_path, rope_parameters=rope, original_max_position_embeddings=512)
    assert load(tmp_path).max_model_len == 512
    assert "Past 512 tokens" in caplog.text
    assert "Lower --max-model-len to 512" in refusal(tmp_path, max_model_len=513)


def test_pickled_weights_are_never_read(llama):
    torch.save(load_file(llama / "model.safetensors"), llama / "pytorch_model.bin")
    (llama / "model.safetensors").unlink()
    assert "no model.safetensors" in refusal(llama)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda tensor: {}, "do not match config.json: lm_head.weight"),
        (lambda tensor: {"lm_head.weight": tensor[1:]}, "do not match config.json: lm_head.weight"),
        (lambda tensor: {"lm_head.weight": tensor.to(torch.float8_e4m3fn)}, "quantized (F8_E4M3)"),
    ],
)
def test_weights_that_belie_their_config_are_refused(llama, change, named):
    tensors = {name: tensor.clone() for name, tensor in load_file(llama / "model.safetensors").items()}
    replacement = change(tensors.pop("lm_head.weight"))
    save_file(tensors | replacement, llama / "model.safetensors")
    assert named in refusal(llama)


def test_a_cut_off_file_is_refused(llama):
    os.truncate(llama / "model.safetensors", 100_000)
    assert "damaged" in refusal(llama)


@pytest.mark.parametrize("device", ["cuda:99", "meta", "toaster"])
def test_an_unusable_device_is_an_error(llama, device):
    assert "--device cpu" in refusal(llama, device=device)


def test_shards_load_and_a_missing_one_is_refused(llama, tmp_path):
    checkpoints.model(llama).save_pretrained(tmp_path, max_shard_size="200KB")
    assert load(tmp_path).vocab_size == checkpoints.VOCAB_SIZE
    weights.weight_files(tmp_path)[1].unlink()
    assert "damaged" in refusal(tmp_path)


def test_the_fingerprint_follows_every_bit_of_the_weights_and_nothing_else(llama, tmp_path):
    copy = shutil.copytree(llama, tmp_path / "copy")
    original = load(llama).weights
    assert load(copy).weights == load(llama).weights == original

    path = copy / "model.safetensors"
    before, data = path.stat(), bytearray(path.read_bytes())
    data[len(data) // 8 * 4] ^= 1
    path.write_bytes(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert load(copy).weights != original


def test_the_fingerprint_needs_no_cache_folder(tmp_path, monkeypatch):
    from baton_worker.runner.loading.weights import fingerprint

    (weights := tmp_path / "model.safetensors").write_bytes(b"weights")
    cached = fingerprint([weights])
    monkeypatch.setenv("XDG_CACHE_HOME", str(weights))  # a file, so no folder can be made in it
    assert fingerprint([weights]) == cached
