"""The CPU kernels for chunked and indexed attention and for residual streams, against the reference in float64."""

import copy

import pytest
import torch
from msgspec import structs

from baton_worker.kernels.cpu import target
from baton_worker.kernels.cpu.attention import CpuAttention
from baton_worker.kernels.reference.attention import ReferenceAttention
from baton_worker.runner.backends.cpu import CpuBackend
from baton_worker.runner.backends.reference import TorchBackend
from baton_worker.runner.decoder.feed_forwards import InputWeightedExperts
from baton_worker.runner.decoder.indexers import GroupIndexer, TokenIndexer
from baton_worker.runner.decoder.mixers import Attention
from baton_worker.runner.decoder.read import read_decoder
from baton_worker.runner.decoder.specs import Heads, Index, Routing
from baton_worker.runner.forward.batch import ForwardBatch
from baton_worker.runner.kv.layout import KVLayout
from baton_worker.runner.kv.store import BlockStore
from tests import checkpoints, steps
from tests.worker.kernels.shapes import SHAPES
from tests.worker.runner.backends.parts import HIDDEN, Maker, run_steps

# Spans that end before the budget, cross it and begin past it, and single tokens, whose keys the threads share.
STEPS = [(1, 2, 0), (230, 1, 0), (1, 137, 5), (1, 1, 1), (420, 0, 0), (1, 0, 0), (0, 1, 0)]


def rotary(positions):
    angles = positions[:, None] * 0.8 ** torch.arange(8, device=positions.device)
    return torch.cat([angles.cos(), angles.sin()], dim=1)


def index(make, **fields):
    return Index(index=1, head_size=32, key_norm=make.norm(32), query_rotary=rotary, key_rotary=rotary, **fields)


def attention(make, indexer=None, **fields):
    heads = Heads(index=0, num_kv_heads=2, head_size=48, scale=0.3, rotary=rotary, is_indexed=bool(indexer), **fields)
    return Attention(
        projection=make.linear(10 * 48, HIDDEN), heads=heads, output=make.linear(HIDDEN, 6 * 48), indexer=indexer
    )


def of_tokens(make, spread, budget):
    mixer, num_heads = make.latent(3, 80, 16), 40
    indexer = TokenIndexer(
        make.linear(32 + num_heads, HIDDEN),
        make.linear(num_heads * 32, 32, spread=spread),
        index(make, budget=budget, key_bias=make.normal(32, spread=0.3)),
    )
    return structs.replace(mixer, heads=structs.replace(mixer.heads, is_indexed=True), indexer=indexer)


def of_groups(make, spread, num_heads, mean, **fields):
    projection = make.linear((num_heads + 1) * 32, HIDDEN, spread=spread)
    return attention(make, GroupIndexer(projection, mean, index(make, query_norm=make.norm(32), **fields)))


# With a spread of 0 all of an index's scores tie, so that rounding cannot change its selection.
PARTS = {
    "tokens": lambda make, spread: of_tokens(make, spread, 101),
    "tokens for several passes": lambda make, spread: of_tokens(make, spread, 600),
    "mean keys": lambda make, spread: of_groups(
        make, spread, 4, make.convolution(32, 3, has_silu=False), budget=99, group_size=3
    ),
    "best keys": lambda make, spread: of_groups(
        make, spread, 2, None, budget=80, group_size=20, num_recent=21, is_per_head=True
    ),
    "chunks": lambda make, spread: attention(make, window=50, is_chunked=True),
    "weighted inputs": lambda make, spread: InputWeightedExperts(
        *structs.astuple(make.experts(6, Routing(2, is_sigmoid=True, normalizes=False)))
    ),
}


def row_errors(name, dtype, spread):
    results = []
    for backend, kernel, each in (
        (CpuBackend(dtype), CpuAttention, dtype),
        (TorchBackend(torch.float64), ReferenceAttention, torch.float64),
    ):
        make = Maker(backend)
        results.append(run_steps(PARTS[name](make, spread), make, each, kernel, STEPS))
    return (results[0] - results[1]).norm(dim=1) / results[1].norm(dim=1)


@pytest.mark.parametrize("num_threads", [1, 3])
@pytest.mark.parametrize("name", PARTS)
def test_float32_equals_the_reference(name, num_threads):
    before = torch.get_num_threads()
    torch.set_num_threads(num_threads)
    try:
        assert row_errors(name, torch.float32, spread=1.0).max() < 2e-5
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("name", PARTS)
def test_bfloat16_differs_only_by_rounding_and_near_ties(name, shape, monkeypatch):
    monkeypatch.setattr(target, "host", lambda: SHAPES[shape])
    assert row_errors(name, torch.bfloat16, spread=0.0).max() < 0.03
    assert row_errors(name, torch.bfloat16, spread=1.0).quantile(0.75) < 0.03


def test_residual_streams_and_their_memory_equal_the_reference(tmp_path):
    folder, token_ids = checkpoints.build("qwen4_moe_text", tmp_path), steps.random_tokens(90)
    wanted, runner = [3, 50, 89], steps.load(folder)
    span = steps.Sequence(steps.Pool(runner), token_ids).advance(len(token_ids))
    logits = runner._forward(ForwardBatch.pack([span], wanted, runner.store))

    backend = TorchBackend(torch.float64)
    with torch.no_grad():
        decoder = read_decoder(copy.deepcopy(checkpoints.model(folder)).double(), backend, checkpoints.MAX_POSITIONS)
        layout = KVLayout.plan(*decoder.cached_layers(), steps.BLOCK_SIZE, torch.float64)
        pages = torch.arange(6 * sum(widths := [kind.num_pages for kind in layout.kinds]), dtype=torch.int32)
        span.tables = [table.numpy() for table in pages.view(6, -1).split(widths, dim=1)]
        store = BlockStore.allocate(layout, len(pages), torch.device("cpu"), ReferenceAttention)
        exact = backend.compile(decoder)(ForwardBatch.pack([span], wanted, store))
    assert ((logits - exact).norm(dim=1) / exact.norm(dim=1)).max() < 2e-5
