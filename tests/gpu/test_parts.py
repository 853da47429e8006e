"""The GPU's experts, recurrent layers and latent attention, against the reference in float64."""

import pytest
import torch

from baton_worker.kernels.cuda.attention import TritonAttention
from baton_worker.kernels.reference.attention import ReferenceAttention
from baton_worker.runner.backends.gpu import GpuBackend
from baton_worker.runner.backends.reference import TorchBackend
from baton_worker.runner.decoder.feed_forwards import Experts
from baton_worker.runner.decoder.interface import Weights
from baton_worker.runner.decoder.specs import Activation
from tests.worker.runner.backends.parts import FEED_FORWARDS, HIDDEN, MIXERS, Maker, run_steps

pytestmark = pytest.mark.slow

NAMES = ["softmax", "not normalized", "groups", "clamped", "short convolution", "gated delta rule", "Mamba-2", "latent"]
# Spans shorter than a convolution, longer than a chunk, and of one token; and a sequence that starts late.
STEPS = [(2, 0), (35, 1), (1, 2)]
TOLERANCES = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 0.03}


def backends(dtype):
    return GpuBackend(dtype, 64, is_sharded=False), TorchBackend(torch.float64)


def row_errors(actual, exact):
    return (actual.cpu() - exact).norm(dim=1) / exact.norm(dim=1)


@pytest.mark.parametrize("name", NAMES)
def test_a_part_equals_the_reference(device, dtype, name):
    if device.type == "cpu" and dtype != torch.float32 and name not in ("clamped", "gated delta rule"):
        pytest.skip("The interpreter is slow, and two parts are enough to show that half precision works.")
    build, (backend, reference) = (FEED_FORWARDS | MIXERS)[name], backends(dtype)
    steps = STEPS if name in MIXERS else [(3,), (17,)]
    make, make_exact = Maker(backend, device), Maker(reference)
    errors = row_errors(
        run_steps(build(make), make, dtype, TritonAttention, steps),
        run_steps(build(make_exact), make_exact, torch.float64, ReferenceAttention, steps),
    )
    # In half precision, rounding may send a token to another expert.
    assert (errors.max() if name in MIXERS or dtype == torch.float32 else errors.quantile(0.8)) < TOLERANCES[dtype]


def test_transposed_and_alternating_experts_are_read_in_place_however_many_tokens_choose_them(device):
    """1,040 pairs take two rounds of the sort. Two experts get several tiles, and the one between them gets none."""
    results = []
    for backend, place in zip(backends(torch.float32), (device, "cpu"), strict=True):
        make = Maker(backend, place)
        stored, bias = make.normal(3, HIDDEN, 32, spread=0.2), make.normal(3, 32)
        gate_up = backend.linear(*(Weights(stored.mT[:, i::2], bias[:, i::2]) for i in (0, 1)), gated=True)
        if isinstance(backend, GpuBackend):
            assert gate_up.whole.weight.data_ptr() == stored.data_ptr()
        down = backend.linear(Weights(make.normal(3, 16, HIDDEN).mT, make.normal(3, HIDDEN)))
        run = backend.compile_part(Experts(gate_up, down, Activation(1.702, 0.0, 1.5, 1.0)))
        choices = 2 * make.normal(520, 2).argsort(dim=1)
        results.append(run(None, make.normal(520, HIDDEN).to(backend.dtype), choices, make.normal(520, 2)))
    assert row_errors(*results).max() < 2e-5


@pytest.mark.filterwarnings("ignore:All-NaN", "ignore:invalid value")  # the interpreter's
@pytest.mark.parametrize("name", ["groups", "clamped"])
def test_a_row_of_nan_reaches_no_other_row(device, name):
    make = Maker(backends(torch.float32)[0], device)
    run, source = make.backend.compile_part(FEED_FORWARDS[name](make)), make.normal(2, HIDDEN)
    clean = run(None, source)
    source[0] = torch.nan
    spoiled = run(None, source)
    assert spoiled[0].isnan().all()
    assert torch.equal(spoiled[1], clean[1])
