"""The CPU kernels for experts, recurrent layers and latent attention, against the reference in float64."""

import pytest
import torch

from baton_worker.kernels.cpu import target
from baton_worker.kernels.cpu.attention import CpuAttention
from baton_worker.kernels.reference.attention import ReferenceAttention
from baton_worker.runner.backends.cpu import CpuBackend
from baton_worker.runner.backends.reference import TorchBackend
from tests.worker.kernels.shapes import SHAPES
from tests.worker.runner.backends.parts import FEED_FORWARDS, HIDDEN, MIXERS, Maker, run_steps

PARTS = FEED_FORWARDS | MIXERS
# Spans shorter than a convolution, longer than a band of rows, and of one token; and a sequence that starts late.
STEPS = [(1, 2, 0), (230, 1, 0), (1, 37, 5), (1, 1, 1), (0, 1, 0)]


def row_errors(name, dtype):
    results = []
    for backend, attention, each in (
        (CpuBackend(dtype), CpuAttention, dtype),
        (TorchBackend(torch.float64), ReferenceAttention, torch.float64),
    ):
        make = Maker(backend)
        results.append(run_steps(PARTS[name](make), make, each, attention, STEPS))
    return (results[0] - results[1]).norm(dim=1) / results[1].norm(dim=1)


@pytest.mark.parametrize("num_threads", [1, 3])
@pytest.mark.parametrize("name", PARTS)
def test_float32_equals_the_reference(name, num_threads):
    before = torch.get_num_threads()
    torch.set_num_threads(num_threads)
    try:
        assert row_errors(name, torch.float32).max() < 2e-5
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("name", PARTS)
def test_bfloat16_differs_only_by_rounding(name, shape, monkeypatch):
    monkeypatch.setattr(target, "host", lambda: SHAPES[shape])
    assert row_errors(name, torch.bfloat16).max() < 0.03


@pytest.mark.parametrize("name", FEED_FORWARDS)
def test_a_row_of_nan_reaches_no_other_row(name):
    make = Maker(CpuBackend(torch.float32))
    run, source = make.backend.compile_part(FEED_FORWARDS[name](make)), make.normal(9, HIDDEN)
    clean = run(None, source)
    source[4] = torch.nan
    spoiled = run(None, source)
    assert spoiled[4].isnan().all()
    assert torch.equal(spoiled[[0, 1, 2, 3, 5, 6, 7, 8]], clean[[0, 1, 2, 3, 5, 6, 7, 8]])
