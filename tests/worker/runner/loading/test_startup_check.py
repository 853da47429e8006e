"""The start-up check tells rounding from a wrong model."""

import functools
import logging

import pytest
import torch
from msgspec import structs

from baton_shared.errors import StartupError
from baton_worker.runner.backends.cpu import CpuBackend, RecordedForward
from baton_worker.runner.backends.reference import TorchBackend
from baton_worker.runner.decoder.families import FAMILIES
from baton_worker.runner.decoder.read import read_decoder
from baton_worker.runner.loading import paths, reference
from baton_worker.runner.loading.decoder_check import verify_decoder
from baton_worker.runner.loading.startup_check import StartupCheck
from tests import checkpoints
from tests.checkpoints import MAX_POSITIONS
from tests.steps import BLOCK_SIZE, load

FAR_WINDOW = 1000  # No sequence of the check is this long.


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return functools.cache(lambda name, **changes: checkpoints.build(name, tmp_path_factory.mktemp(name), **changes))


def own_model(folder, dtype):
    return type(checkpoints.model(folder)).from_pretrained(folder, dtype=dtype, attn_implementation="eager")


def rope_base(model):
    """A base of 11,000 for 10,000."""
    rotary = model.model.rotary_emb
    rotary.inv_freq = rotary.inv_freq * 1.1 ** -torch.linspace(0, 1, len(rotary.inv_freq) + 1)[:-1]


def dropped_bias(model):
    model.model.layers[1].self_attn.k_proj.bias = None


def dropped_attention_cap(model):
    model.model.layers[2].self_attn.attn_logit_softcapping = None


def dropped_logit_cap(model):
    model.config.final_logit_softcapping = None


def dropped_window(model):
    model.config.layer_types[1] = "full_attention"


def longer_window(model):
    model.config.sliding_window += 1


def swapped_experts(model):
    down = model.model.layers[1].mlp.experts.down_proj
    down[[0, 1]] = down[[1, 0]]


FAULTS = [
    (rope_base, "llama", {}),
    (dropped_bias, "qwen2", {}),
    (dropped_attention_cap, "gemma2", {}),
    (dropped_logit_cap, "gemma2", {}),
    (dropped_window, "gpt_oss", {"sliding_window": FAR_WINDOW}),
    (longer_window, "mistral", {"sliding_window": FAR_WINDOW}),
    (swapped_experts, "qwen3_moe", {"num_experts": 16}),
]


@pytest.mark.parametrize("make_backend", [CpuBackend, TorchBackend])
@pytest.mark.parametrize(("plant", "name", "changes"), FAULTS)
@torch.no_grad()
def test_a_decoder_that_was_read_wrong_is_refused_in_bfloat16(plant, name, changes, make_backend, folders):
    model = own_model(folders(name, **changes), torch.bfloat16)
    check, backend = StartupCheck(model, BLOCK_SIZE, MAX_POSITIONS), make_backend(torch.bfloat16)
    verify_decoder(check, read_decoder(model, backend, MAX_POSITIONS), backend)
    plant(model)
    with pytest.raises(StartupError, match=r"differ from its own forward pass|its mask says"):
        verify_decoder(check, read_decoder(model, backend, MAX_POSITIONS), backend)


def test_a_worker_does_not_serve_a_decoder_that_was_read_wrong(folders, monkeypatch, caplog):
    monkeypatch.setattr(paths, "prefers_onednn", lambda _: False)
    monkeypatch.setitem(FAMILIES, "gemma2", structs.replace(FAMILIES["gemma2"], has_logit_softcap=False))
    load(folders("gemma2"), dtype="bfloat16")
    assert "failed its check" in caplog.text


def test_kernels_that_are_a_tenth_off_only_in_bfloat16_are_refused(folders, monkeypatch):
    def noisy(self, batch, run):
        logits = run(self, batch).float()
        is_narrow = batch.store.layout.dtype == torch.bfloat16
        return logits + is_narrow * 0.1 * logits.roll(1, dims=1)

    for path in (RecordedForward, paths.GeneralForward):
        monkeypatch.setattr(path, "__call__", functools.partialmethod(noisy, run=path.__call__))
    with pytest.raises(StartupError, match="differ from its own forward pass"):
        load(folders("llama"), dtype="bfloat16")


@pytest.mark.parametrize(
    ("name", "seed"),
    [
        pytest.param(name, seed, marks=pytest.mark.slow if seed or name not in ("gpt_oss", "deepseek_v3") else ())
        for name in checkpoints.ARCHITECTURES
        for seed in range(3)
    ],
)
def test_a_right_model_passes_in_bfloat16(name, seed, tmp_path, caplog):
    load(checkpoints.build(name, tmp_path, seed), dtype="bfloat16")
    assert "failed its check" not in caplog.text


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_model_whose_routing_is_decided_by_rounding_passes(dtype, tmp_path, caplog):
    model = own_model(checkpoints.build("qwen3_moe", tmp_path, num_experts_per_tok=1), torch.float32)
    router = model.model.layers[1].mlp.gate.weight.data
    router[1] = router[0]
    model.save_pretrained(tmp_path / "tied")
    with caplog.at_level(logging.INFO):
        load(tmp_path / "tied", dtype=dtype)
    assert "failed its check" not in caplog.text

    token_ids = torch.arange(3, 39).view(4, 9)
    with torch.no_grad():
        ties = reference.run(model, torch.float32, token_ids, torch.arange(9).expand(4, 9), 9).follows_tie
        logits = model(token_ids, output_router_logits=True).router_logits[1]
    assert torch.equal(ties, (logits.argmax(dim=1) < 2).view(4, 9).cumsum(dim=1) > 0)
    assert ties.any()
