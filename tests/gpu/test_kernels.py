"""The Triton kernels against the reference, in float64."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from baton_worker.kernels.cuda import rowwise, sampling
from baton_worker.kernels.cuda.attention import TritonAttention
from baton_worker.kernels.paged import Spans
from baton_worker.kernels.reference import sampling as reference
from baton_worker.kernels.reference.attention import ReferenceAttention
from baton_worker.runner.loading import kernel_check

slow = pytest.mark.slow


def normal(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def assert_close(actual, exact):
    tolerance = 2e-5 + 4 * torch.finfo(actual.dtype).eps
    torch.testing.assert_close(actual.cpu().double(), exact, atol=tolerance, rtol=tolerance)


def rms_norm(rows, weight):
    return functional.rms_norm(rows.double(), weight.shape, weight.double(), 1e-5)


@pytest.mark.parametrize("num_programs", [1, 12], ids=["whole", "split"])
@pytest.mark.parametrize(
    ("num_kv_heads", "group", "head_size", "block_size", "window", "softcap", "has_sinks"),
    [
        pytest.param(1, 4, 128, 64, None, None, False, id="llama"),
        pytest.param(2, 3, 80, 48, 40, 3.0, True, id="everything"),
        pytest.param(2, 1, 256, 16, 17, 5.0, False, id="gemma", marks=slow),
        pytest.param(1, 20, 64, 128, None, None, True, id="wide group", marks=slow),
    ],
)
def test_attention(device, dtype, num_programs, num_kv_heads, group, head_size, block_size, window, softcap, has_sinks):
    starts, lengths = [0, 150, 59, 0], [1, 1, 11, 3]
    tables = np.random.default_rng(0).permutation(40).astype(np.int32).reshape(4, 10)
    # Two layers to a page, of which the second is used. All that no token may see is NaN.
    pool = torch.full((40, 2, 2, num_kv_heads, block_size, head_size), torch.nan, dtype=dtype)
    for table, start in zip(tables, starts, strict=True):
        for at in range(max(0, start - window + 1) if window else 0, start):
            stored = torch.randn(2, num_kv_heads, head_size, generator=torch.Generator().manual_seed(start + at))
            pool[table[at // block_size], 1, :, :, at % block_size] = stored
    spans = Spans(np.cumsum([0, *lengths], dtype=np.int32), np.array(starts, np.int32), tables, window)
    key, value = normal(2, 16, num_kv_heads, head_size, dtype=dtype)
    query, sinks = 2 * normal(16, num_kv_heads * group, head_size, dtype=dtype), 3 * normal(num_kv_heads * group)

    def attend(plan, pages, convert):
        plan.write(pages, convert(key), convert(value))
        return plan.attend(pages, convert(query), head_size**-0.5, softcap, convert(sinks) if has_sinks else None)

    exact, pages = pool.double()[:, 1], pool.to(device)[:, 1]
    assert_close(
        attend(TritonAttention(spans, pages, num_programs), pages, lambda tensor: tensor.to(device)),
        attend(ReferenceAttention.plan(spans, exact), exact, torch.Tensor.double),
    )


def test_the_start_up_check_finds_attention_that_passes_its_window(device, monkeypatch):
    variant = kernel_check.Variant((2, 1, 64, 16), torch.float32, num_heads=1, scale=0.25, window=100)
    assert kernel_check.attends_right(variant, device)
    monkeypatch.setattr(TritonAttention, "window", property(lambda _: 101, lambda *_: None), raising=False)
    assert not kernel_check.attends_right(variant, device)


@pytest.mark.parametrize("normalizes_update", [False, True])
def test_add_and_normalize(device, dtype, normalizes_update):
    hidden, update, (weight, update_weight) = normal(3, 100), normal(1, 3, 100, dtype=dtype)[0], normal(2, 100)
    total = hidden + (rms_norm(update, update_weight) if normalizes_update else update.double())
    hidden, update_weight = hidden.to(device), update_weight.to(device) if normalizes_update else None
    normed = rowwise.add_and_normalize(hidden, update.to(device), update_weight, weight.to(device), 1e-5, dtype)
    assert_close(hidden, total)
    assert_close(normed, rms_norm(total, weight))


@pytest.mark.parametrize(("rotary_size", "has_norms"), [(24, True), (12, False)])
def test_rotate_and_write(device, dtype, rotary_size, has_norms):
    heads, angles, weights = normal(2, 12, 24, dtype=dtype), normal(9, 2 * rotary_size), normal(2, 24)
    positions, slots = torch.tensor([8, 3]), torch.tensor([[2, 15], [0, 1]], dtype=torch.int32)

    def rotated(rows, weight):
        rows = rms_norm(rows, weight) if has_norms else rows.double()
        first, second, rest = rows.split([rotary_size // 2, rotary_size // 2, 24 - rotary_size], dim=-1)
        cosines, sines = angles[positions, None].chunk(2, dim=-1)
        return torch.cat([torch.cat([first, second], -1) * cosines + torch.cat([-second, first], -1) * sines, rest], -1)

    query, key, value = heads.split([6, 3, 3], dim=1)
    exact = torch.zeros(3, 2, 3, 16, 24, dtype=torch.float64)
    exact[slots[:, 0], :, :, slots[:, 1]] = torch.stack([rotated(key, weights[1]), value], dim=1)
    pages = torch.zeros_like(exact, dtype=dtype, device=device)
    inputs = (tensor.to(device) for tensor in (heads.flatten(1), positions, angles))
    norms = tuple(weights.to(device)) if has_norms else (None, None)
    assert_close(rowwise.rotate_and_write(*inputs, norms, 1e-5, slots.to(device), pages), rotated(query, weights[0]))
    assert_close(pages, exact)


@pytest.mark.filterwarnings("ignore:overflow encountered in exp")  # the interpreter's; infinity is right there
def test_gate(device, dtype):
    both = 3 * normal(2, 2 * 2100, dtype=dtype)
    gates, values = both.double().chunk(2, dim=1)
    assert_close(rowwise.gate(both.to(device), (1.0, 0.0)), functional.silu(gates) * values)
    gelu = (8 / np.pi) ** 0.5
    assert_close(
        rowwise.gate(both.to(device), (gelu, 0.044715 * gelu)), functional.gelu(gates, approximate="tanh") * values
    )


@pytest.mark.parametrize("spread", [0, 3], ids=["noise alone", "with logits"])
def test_tokens_are_picked_as_on_the_cpu(device, spread):
    random, num_rows, vocab_size = np.random.default_rng(0), 32, 9000
    picks = reference.Picks(
        temperature=random.choice(np.float32([0, 0.5, 1, 2]), num_rows),
        top_k=random.choice(np.int32([5, vocab_size]), num_rows),
        top_p=random.choice(np.float32([0.8, 1]), num_rows),
        min_p=random.choice(np.float32([0, 0.1]), num_rows),
        keys=random.integers(2**64, size=num_rows, dtype=np.uint64),
    )
    logits = spread * normal(num_rows, vocab_size)
    assert sampling.pick(logits.to(device), picks) == reference.pick(logits, picks)
