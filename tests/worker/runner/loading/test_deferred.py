"""Weights stay in their files until they are used, and are then what transformers would have loaded."""

import pytest
import torch

from baton_shared.checkpoint import Checkpoint
from baton_worker.runner.loading import deferred, weights
from baton_worker.runner.loading.config import servable_config
from baton_worker.runner.loading.deferred import DeferredTensor, PlannedTensor, computed
from tests import checkpoints


def load_model(folder, dtype, device="cpu"):
    checkpoint = Checkpoint.open(str(folder))
    files, config = weights.weight_files(folder), servable_config(checkpoint)
    return weights.load_model(checkpoint, files, config, dtype, torch.device(device))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ["mixtral", "deepseek_v3", "gpt_oss", "lfm2"])
def test_no_matrix_is_computed_while_loading_and_each_equals_that_of_transformers(name, dtype, tmp_path, monkeypatch):
    folder = checkpoints.build(name, tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(deferred, "_copy", lambda *_: pytest.fail("A matrix was computed."))
        model = load_model(folder, dtype)
    expected = type(model).from_pretrained(folder, dtype=dtype).state_dict()
    for key, parameter in model.named_parameters():
        assert isinstance(parameter, DeferredTensor) == (parameter.ndim > 1)
        torch.testing.assert_close(computed(parameter), expected[key], rtol=0, atol=0)
        torch.testing.assert_close(parameter[-1], expected[key][-1], rtol=0, atol=0)


def test_weights_go_straight_to_their_device_and_stay_tied(tmp_path):
    model = load_model(checkpoints.build("qwen3_moe", tmp_path, tie_word_embeddings=True), torch.bfloat16, "meta")
    deferred.compute_weights(model)
    assert {(type(each), each.device.type) for each in model.state_dict().values()} == {(torch.Tensor, "meta")}
    assert model.lm_head.weight is model.model.embed_tokens.weight


def test_conversions_give_what_they_give_on_ordinary_tensors():
    def convert(parts):
        gate, up = torch.stack([part.bfloat16() for part in parts[:3]]), torch.stack(parts[3:]).bfloat16()
        return torch.cat([gate, up], dim=1).transpose(1, 2).contiguous().float()

    parts = list(torch.randn(6, 4, 5, generator=torch.Generator().manual_seed(0)))
    planned = convert([PlannedTensor.of(part) for part in parts])
    assert isinstance(planned, PlannedTensor)
    assert torch.equal(computed(planned), convert(parts))
    assert torch.equal(planned[1], convert(parts)[1])
    with pytest.raises(RuntimeError, match="must match"):
        torch.stack([PlannedTensor.of(parts[0]), PlannedTensor.of(parts[1][:1])])


@pytest.mark.parametrize("axis", [0, 1])
def test_rows_are_looked_up_without_computing_the_table(axis, monkeypatch):
    parts, rows = list(torch.randn(3, 4, 5, generator=torch.Generator().manual_seed(0))), torch.tensor([[3, 0], [1, 3]])
    table = DeferredTensor.of(torch.cat([PlannedTensor.of(part) for part in parts], axis), torch.float64)
    monkeypatch.setattr(deferred, "_copy", lambda *_: pytest.fail("The table was computed."))
    rows *= len(table) // 4
    expected = torch.cat(parts, axis).double()[rows]
    assert torch.equal(table[rows], expected)
    assert torch.equal(torch.nn.functional.embedding(rows, table), expected)
