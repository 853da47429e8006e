"""What is decided about a GPU before, or without, running on one."""

import pytest
import torch

from baton_shared.checkpoint import Checkpoint
from baton_shared.errors import StartupError
from baton_worker.engine.step import Step
from baton_worker.gpus import is_gpu
from baton_worker.runner.device import hardware, survey
from baton_worker.runner.device.memory import largest_step
from baton_worker.settings import WorkerSettings
from tests import checkpoints
from tests.steps import Pool, Sequence, load, random_tokens


def test_a_gpu_is_visible_unless_it_is_hidden(tmp_path, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    (tmp_path / "nvidiactl").touch()
    assert not is_gpu("auto", tmp_path)
    (tmp_path / "nvidia3").touch()
    assert is_gpu("auto", tmp_path)
    assert not is_gpu("cpu", tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert not is_gpu("auto", tmp_path)


@pytest.mark.skipif(torch.cuda.device_count() > 0, reason="This torch can use a GPU.")
def test_a_gpu_that_torch_cannot_use_is_an_error(monkeypatch):
    monkeypatch.setattr(hardware, "is_gpu", lambda _: True)
    with pytest.raises(StartupError, match=r"'cuda' cannot be used.*--device cpu"):
        hardware.choose_device("auto")


def test_steps_are_larger_on_a_gpu_unless_set():
    def budget(**given):
        return WorkerSettings(model="m", **given).step_budget

    assert budget(device="cpu") < budget(device="cuda:1") < budget(device="cuda", role="context")
    assert budget(device="cuda", step_tokens=7) == 7


@pytest.mark.parametrize(("architecture", "num_positions"), [("llama", 4096), ("lfm2", 200)])
def test_the_step_that_memory_is_measured_under_is_the_largest_and_runs(tmp_path, architecture, num_positions):
    runner = load(checkpoints.build(architecture, tmp_path))
    step = largest_step(runner.kinds, 300, 8, num_positions)
    assert sum(len(span.token_ids) for span in step.spans) == 300
    results = runner.run(step)
    assert [result.token_id is not None for result in results] == [True] * 8
    assert len(results[0].scores) == 128


def test_the_size_of_the_weights_is_known_from_the_config(tiny_model):
    expected = sum(parameter.nbytes for parameter in checkpoints.model(tiny_model).parameters())
    assert survey.weight_bytes(Checkpoint.open(str(tiny_model)), "float32") == expected


def test_a_bare_config_is_served_with_the_same_random_weights_each_time(tmp_path):
    folder = checkpoints.build("llama", tmp_path)
    real = load(folder)
    (folder / "model.safetensors").unlink()
    runners = [load(folder, random_weights=True) for _ in range(2)]
    assert runners[0].weights == runners[1].weights != real.weights
    first, second = (each.run(Step([], [Sequence(Pool(each), random_tokens(9)).advance(9)])) for each in runners)
    assert first == second
