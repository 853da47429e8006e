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


@pytest.mark.parametrize("num_programs", [1, 24], ids=["whole", "split"])
@pytest.mark.parametrize(
    ("num_heads", "front", "value_size"), [(3, 8, 40), pytest.param(128, 64, 512, id="DeepSeek", marks=slow)]
)
def test_latent_attention(device, dtype, num_programs, num_heads, front, value_size):
    size = front + value_size
    spans = Spans(np.int32([0, 1, 3]), np.int32([20, 0]), np.int32([[2, 0], [1, 1]]), None)
    pool = torch.full((3, 1, 1, 16, size), torch.nan, dtype=dtype)
    pool[2], pool[0, :, :, :4] = normal(16, size), normal(4, size)
    key, query = normal(3, 1, size, dtype=dtype), 2 * normal(3, num_heads, size, dtype=dtype)

    def attend(plan, pages, convert):
        plan.write(pages, convert(key), None)
        return plan.attend(pages, convert(query), size**-0.5, None, None, value_size)

    exact, pages = pool.double(), pool.to(device)
    assert_close(
        attend(TritonAttention(spans, pages, num_programs), pages, lambda tensor: tensor.to(device)),
        attend(ReferenceAttention.plan(spans, exact), exact, torch.Tensor.double),
    )


@slow
def test_chunked_attention_passes_the_start_up_check_and_a_sliding_window_does_not(device, monkeypatch):
    variant = kernel_check.Variant((2, 1, 16, 16), torch.float32, num_heads=1, scale=0.25, window=40, is_chunked=True)
    assert kernel_check.attends_right(variant, device)
    monkeypatch.setattr(TritonAttention, "is_chunked", property(lambda _: False, lambda *_: None), raising=False)
    assert not kernel_check.attends_right(variant, device)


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


@pytest.mark.parametrize(
    ("head_size", "num_angles", "has_norms", "has_values"),
    [(24, 12, True, True), (24, 6, False, True), (24, 0, True, True), (576, 32, False, False)],
)
def test_rotate_and_write(device, dtype, head_size, num_angles, has_norms, has_values):
    heads, angles, weights = normal(3, 12, head_size, dtype=dtype), normal(9, 2 * num_angles), normal(2, head_size)
    # The last token is padding, which has the slot of the one before it.
    positions, slots = torch.tensor([8, 3, 3]), torch.tensor([[2, 15, 1], [0, 1, 1], [0, 1, 0]], dtype=torch.int32)

    def rotated(rows, weight):
        rows = rms_norm(rows, weight) if has_norms else rows.double()
        first, second, rest = rows.tensor_split([num_angles, 2 * num_angles], dim=-1)
        cosines, sines = angles[positions, None].tensor_split(2, dim=-1)
        return torch.cat([first * cosines - second * sines, second * cosines + first * sines, rest], -1)

    query, key, value = heads.split([6, 3, 3], dim=1)
    exact = torch.zeros(3, 1 + has_values, 3, 16, head_size, dtype=torch.float64)
    stored = torch.stack([rotated(key, weights[1]), value], dim=1)
    exact[slots[:2, 0], :, :, slots[:2, 1]] = stored[:2, : 1 + has_values]
    pages = torch.zeros_like(exact, dtype=dtype, device=device)
    queries, keys, values = (each.flatten(1) for each in heads.to(device).split([6, 3, 3], dim=1))
    query_norm, key_norm = ((weight, 1e-5) if has_norms else None for weight in weights.to(device))
    rotary = (positions.to(device), angles.to(device)) if num_angles else None
    inputs = queries, keys, values if has_values else None, slots.to(device), pages
    result = rowwise.rotate_and_write(*inputs, rotary=rotary, query_norm=query_norm, key_norm=key_norm)
    assert_close(result, rotated(query, weights[0]))
    assert_close(pages, exact)


def test_gate(device, dtype):
    both = 3 * normal(2, 2 * 2100, dtype=dtype)
    gates, ups = both.double().chunk(2, dim=1)
    gelu, clamped = (8 / np.pi) ** 0.5, gates.clamp(max=2)
    for constants, exact in [
        (rowwise.Gate(), functional.silu(gates) * ups),
        (rowwise.Gate(gelu, 0.044715 * gelu), functional.gelu(gates, approximate="tanh") * ups),
        (rowwise.Gate(1.702, 0.0, 2.0, 1.0), clamped * (1.702 * clamped).sigmoid() * (ups.clamp(-2, 2) + 1)),
    ]:
        assert_close(rowwise.gate(both.to(device), constants), exact)


def test_multiply_by_one_factor_for_each_token(device, dtype):
    both = normal(3, 2101, dtype=dtype)
    rows, factor = both.to(device).split(2100, dim=1)
    assert_close(rowwise.multiply(rows, factor, "sigmoid"), both.double()[:, :-1] * both.double()[:, -1:].sigmoid())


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
