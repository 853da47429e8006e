import random

import numpy as np
import pytest
import torch

from baton_shared.arithmetic import ceil_div
from baton_worker.kernels.cpu.attention import CpuAttention
from baton_worker.kernels.cpu.tiling import tile_batch
from baton_worker.kernels.paged import Spans


def exact_attention(query, key, value, window, scale, softcap, sinks):
    """The last `len(query)` tokens of one sequence, in float64."""
    group_size = query.shape[1] // key.shape[1]
    key, value = (heads.double().repeat_interleave(group_size, dim=1) for heads in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query.double(), key) * scale
    if softcap:
        scores = (scores / softcap).tanh() * softcap
    distances = torch.arange(len(key))[-len(query) :, None] - torch.arange(len(key))
    scores = scores.masked_fill((distances < 0) | (distances >= (window or len(key))), -torch.inf)
    sinks = torch.full((len(scores),), -torch.inf) if sinks is None else sinks
    weights = torch.cat([scores, sinks.double()[:, None, None].expand(-1, len(query), 1)], dim=-1).softmax(dim=-1)
    return torch.einsum("hqk,khd->qhd", weights[..., :-1], value)


def make_spans(tables, starts, ends, window):
    padded = np.zeros((len(tables), max(map(len, tables))), np.int32)
    for row, table in zip(padded, tables, strict=True):
        row[: len(table)] = table
    offsets = np.cumsum([0, *np.subtract(ends, starts)], dtype=np.int32)
    return Spans(offsets, np.array(starts, np.int32), padded, window)


@pytest.mark.parametrize("seed", range(40))
def test_random_batches_match_float64(dtype, seed):
    """Sequences branch off each other and share pages, in a pool of NaN. Page 0 stands for every stale one."""
    choose = random.Random(seed)
    torch.manual_seed(seed)
    block_size = choose.choice([16, 32, 48, 64, 144, 256])
    head_size = choose.choice([16, 48, 64, 80, 128, 512])
    num_kv_heads, group_size = choose.choice([(1, 1), (3, 3), (2, 4), (1, 7), (2, 1), (1, 50 if head_size < 64 else 2)])
    window = choose.choice([None, None, 1, 7, 100, 300])
    softcap, scale = choose.choice([None, None, 2.0, 50.0]), choose.choice([1, 3]) * head_size**-0.5
    sinks = torch.randn(num_kv_heads * group_size).to(dtype) * 3 if choose.random() < 0.3 else None
    pages = torch.full((400, 2, 2, num_kv_heads, block_size, head_size), torch.nan, dtype=dtype)[:, 1]
    free = choose.sample(range(1, 400), 399)

    contents, tables, starts, ends = [], [], [], []
    for index in range(choose.randrange(1, 8)):
        start = choose.choice([0, choose.randrange(40), choose.randrange(600), choose.randrange(300, 600)])
        end = start + choose.choice([1, 1, 1, 2, 9, 23, choose.randrange(24, 90)])
        content, table = torch.randn(2, end, num_kv_heads, head_size).to(dtype), []
        if index and choose.random() < 0.7:
            parent = choose.randrange(index)
            table = tables[parent][: min(start, starts[parent], choose.randrange(900)) // block_size]
            content[:, : len(table) * block_size] = contents[parent][:, : len(table) * block_size]
        table += [free.pop() for _ in range(len(table), ceil_div(end, block_size))]
        if start:
            CpuAttention.plan(make_spans([table], [0], [start], None), pages).write(pages, *content[:, :start])
        for column, item in zip((contents, tables, starts, ends), (content, table, start, end), strict=True):
            column.append(item)

    spans = make_spans(tables, starts, ends, window)
    for row, start in zip(spans.tables, starts, strict=True):
        row[: max(0, start - window + 1) // block_size if window else 0] = 0
    queries = [
        torch.randn(end - start, num_kv_heads * group_size, head_size).to(dtype)
        for start, end in zip(starts, ends, strict=True)
    ]
    plan = CpuAttention.plan(spans, pages)
    plan.write(pages, *torch.cat([content[:, start:] for content, start in zip(contents, starts, strict=True)], dim=1))
    actual = plan.attend(pages, torch.cat(queries).transpose(0, 1).contiguous().transpose(0, 1), scale, softcap, sinks)

    expected = [exact_attention(q, *kv, window, scale, softcap, sinks) for q, kv in zip(queries, contents, strict=True)]
    tolerance = 2e-5 if dtype == torch.float32 else 2**-7
    assert actual.dtype == dtype
    torch.testing.assert_close(actual.double(), torch.cat(expected), rtol=tolerance, atol=tolerance)


def test_pages_convert_to_and_from_the_plain_order(dtype):
    plain = torch.randn(2, 3, 32, 48).to(dtype)
    pages = torch.zeros(1, *plain.shape, dtype=dtype)
    CpuAttention.plan(make_spans([[0]], [0], [32], None), pages).write(pages, *plain.transpose(1, 2))
    assert torch.equal(CpuAttention.to_plain(pages[0]), plain)
    assert torch.equal(CpuAttention.from_plain(plain), pages[0])


def test_each_shared_block_is_read_once():
    tables = [[1, 2, 3, 4, 10], [1, 2, 3, 4, 11], [1, 2, 5, 6, 12], [7, 8, 13]]
    starts = [66, 70, 64, 40]
    batch = tile_batch(make_spans(tables, starts, np.add(starts, 1), None), 16, min_tiles=1)
    reads = [
        tables[batch.entries[first_entry]][key // 16]
        for first_entry, _, first_key, stop_key in np.reshape(batch.tiles, (-1, 4))
        for key in range(first_key, stop_key, 16)
    ]
    assert sorted(reads) == sorted({page for table in tables for page in table})


@pytest.mark.parametrize(("head_size", "page_dtype"), [(24, torch.float32), (656, torch.float32), (64, torch.float16)])
def test_pages_that_the_kernel_cannot_read_are_refused(head_size, page_dtype):
    with pytest.raises(ValueError, match="cannot read"):
        CpuAttention.plan(make_spans([[0]], [0], [1], None), torch.zeros(1, 2, 1, 16, head_size, dtype=page_dtype))
