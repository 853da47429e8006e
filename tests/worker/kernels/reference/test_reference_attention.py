import random

import numpy as np
import pytest
import torch

from baton_worker.kernels.paged import Spans
from baton_worker.kernels.reference.attention import ReferenceAttention

BLOCK_SIZE, KV_HEADS, HEADS, HEAD_SIZE = 16, 2, 6, 8
SCALE = 0.4


def attend_one(query, keys, values, softcap, sinks):
    """The definition, for one token: `query` is `[heads, head_size]`, and the others hold only what it sees."""
    keys, values = (tensor.repeat_interleave(HEADS // KV_HEADS, dim=1) for tensor in (keys, values))
    scores = (keys * query).sum(dim=-1) * SCALE
    weights = (softcap * (scores / softcap).tanh() if softcap else scores).exp()
    total = weights.sum(dim=0) + (0 if sinks is None else sinks.exp())
    return ((weights / total)[..., None] * values).sum(dim=0)


@pytest.mark.parametrize("window", [None, 1, 21])
@pytest.mark.parametrize(("softcap", "has_sinks"), [(None, False), (1.5, False), (None, True), (1.5, True)])
def test_equals_the_definition_and_reads_no_stale_memory(window, softcap, has_sinks):
    torch.manual_seed(0)
    starts, lengths = np.array([0, 70, 16, 5, 0, 47], np.int32), np.array([1, 1, 1, 300, 17, 17], np.int32)
    tables = np.array(random.Random(0).sample(range(1, 121), 120), np.int32).reshape(6, 20)
    pages = torch.full((121, 2, KV_HEADS, BLOCK_SIZE, HEAD_SIZE), torch.nan, dtype=torch.float64)
    keys, values = torch.randn(2, 6, 305, KV_HEADS, HEAD_SIZE, dtype=torch.float64)
    queries = torch.randn(6, 305, HEADS, HEAD_SIZE, dtype=torch.float64)
    sinks = torch.randn(HEADS, dtype=torch.float64) if has_sinks else None

    def oldest(position):
        return max(0, position - window + 1) if window else 0

    for span, start in enumerate(starts):
        tables[span, : oldest(start) // BLOCK_SIZE] = 0
        for position in range(oldest(start), start):
            page = pages[tables[span, position // BLOCK_SIZE]]
            page[:, :, position % BLOCK_SIZE] = torch.stack([keys[span, position], values[span, position]])
    tokens = [(span, start + i) for span, start in enumerate(starts.tolist()) for i in range(lengths[span])]
    packed = tuple(torch.tensor(tokens).T)

    plan = ReferenceAttention.plan(Spans(np.int32([0, *lengths.cumsum()]), starts, tables, window), pages)
    plan.write(pages, keys[packed], values[packed])
    actual = plan.attend(pages, queries[packed], SCALE, softcap, sinks)

    seen = [(span, slice(oldest(position), position + 1)) for span, position in tokens]
    expected = [
        attend_one(queries[token], keys[at], values[at], softcap, sinks) for token, at in zip(tokens, seen, strict=True)
    ]
    torch.testing.assert_close(actual, torch.stack(expected))
