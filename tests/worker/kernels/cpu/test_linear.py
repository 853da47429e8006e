import random

import pytest
import torch

from baton_worker.kernels.cpu import linear
from baton_worker.kernels.cpu.linear import PackedLinear
from baton_worker.kernels.cpu.matrix import Matrix


def assert_matches_float64(dtype, shape, columns, with_bias, weight_dtype):
    weight = torch.randn(columns, shape[-1]).to(weight_dtype).to(dtype)
    bias = torch.randn(columns).to(dtype) if with_bias else None
    source = torch.randn(shape).to(dtype)
    actual = PackedLinear(weight, bias)(source)
    expected = torch.nn.functional.linear(source.double(), weight.double(), bias.double() if with_bias else None)
    assert actual.dtype == dtype
    # Sums are float32 in both dtypes, so bfloat16 adds only the rounding of the result.
    rtol = 2**-8 if dtype == torch.bfloat16 else 0
    torch.testing.assert_close(actual.double(), expected, rtol=rtol, atol=5e-6 * shape[-1] ** 0.5)


@pytest.mark.parametrize("seed", range(4))
def test_random_shapes_match_float64(dtype, seed):
    choose = random.Random(seed)
    torch.manual_seed(seed)
    for rows in [*range(1, 15), 131, 133, choose.randrange(200, 400)]:
        depth = choose.choice([1, 2, 15, 64, 321, 576, choose.randrange(700, 1700)])
        columns = choose.choice([1, 16, 17, 80, 200, choose.randrange(300, 1800)])
        weight_dtype = choose.choice([torch.float32, torch.bfloat16])
        assert_matches_float64(dtype, (rows, depth), columns, choose.random() < 0.5, weight_dtype)


@pytest.mark.parametrize("shape", [(0, 40), (1, 0, 40), (2, 3, 40), (40,)])
def test_any_leading_dimensions(dtype, shape):
    assert_matches_float64(dtype, shape, 24, True, dtype)


def test_strided_source_and_weight(dtype):
    weight, source = torch.randn(48, 32).to(dtype).T, torch.randn(5, 96).to(dtype)[:, ::2]
    assert torch.equal(PackedLinear(weight, None)(source), PackedLinear(weight.contiguous(), None)(source.contiguous()))


def test_a_row_does_not_depend_on_its_batch(dtype):
    layer, source = PackedLinear(torch.randn(200, 900).to(dtype), None), torch.randn(150, 900).to(dtype)
    source[1] = torch.nan
    together = layer(source)
    for rows in (slice(0, 1), slice(2, 4), slice(7, 24)):
        assert torch.equal(layer(source[rows]), together[rows])


def test_weights_are_narrowed_only_without_loss():
    weight = torch.randn(32, 32).bfloat16().float()
    assert Matrix.pack(weight, None).strips.dtype == torch.bfloat16
    weight[-1, -1] = 1 + 2**-20
    assert Matrix.pack(weight, None).strips.dtype == torch.float32


def test_a_source_of_the_wrong_width_is_refused():
    with pytest.raises(ValueError, match="takes 32 features"):
        PackedLinear(torch.randn(16, 32), None)(torch.randn(4, 16))


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
@pytest.mark.parametrize("shape", [(0, 70), (1, 70), (2, 33, 70)])
def test_the_onednn_product_matches_float64(monkeypatch, shape):
    monkeypatch.setattr(linear, "prefers_onednn", lambda dtype: True)
    assert_matches_float64(torch.float32, shape, 50, True, torch.float32)
