"""Finds how much memory is left for the pool. On a GPU, we measure that while the largest possible step runs."""

from collections.abc import Callable

import numpy as np
import torch
from msgspec import Struct

from baton_shared.arithmetic import ceil_div
from baton_shared.sampling import Sampling
from baton_worker.cache.capacity import host_memory
from baton_worker.cache.kinds import LayerKind
from baton_worker.engine.step import Draw, Span, Step
from baton_worker.runner.model_runner import SCORED_ROWS

_COSTLIEST_SAMPLING = Sampling(max_tokens=1, temperature=1.0, top_p=0.5, num_logprobs=20)


class Memory(Struct):
    """In bytes."""

    total: int
    available: int
    own: int  # what this process takes without a pool


def largest_step(kinds: tuple[LayerKind, ...], num_tokens: int, num_sequences: int, num_positions: int) -> Step:
    """A step with the most tokens, draws and scored tokens that one forward pass can have.

    All its blocks point to the pool's first pages, so it runs on a very small pool.
    """
    spans = []
    for number in reversed(range(min(num_sequences, num_tokens))):
        length = min(num_tokens - number, num_positions)
        num_tokens -= length
        tables = [
            np.tile(np.arange(kind.num_pages, dtype=np.int32), (ceil_div(length, kind.block_size), 1)) for kind in kinds
        ]
        spans.append(Span([0] * length, 0, tables, Draw(_COSTLIEST_SAMPLING, 0, length, [0] * length, length)))
    spans[0].targets = spans[0].token_ids[:SCORED_ROWS]
    return Step([], spans)


def memory_of_gpu(device: torch.device, action: Callable[[], object]) -> Memory:
    """The GPU's memory at the moment when `action` uses the most."""
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats(device)
    action()
    peak = torch.cuda.max_memory_reserved(device)
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    return Memory(total, free - (peak - torch.cuda.memory_reserved(device)), peak)


def memory_of_host(weight_bytes: int, num_ranks: int) -> Memory:
    total, available = host_memory()
    return Memory(total // num_ranks, available // num_ranks, weight_bytes)
