"""Picks the same tokens as the reference `pick`, but without sorting the vocabulary."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from baton_worker.kernels.cpu import ops, target
from baton_worker.kernels.cpu.library import entry_point
from baton_worker.kernels.cpu.program import Program
from baton_worker.kernels.reference.sampling import Picks


def load() -> None:
    """Compile or load the kernel now, rather than in the first step."""
    entry_point(_bundle())


def pick(logits: Tensor, picks: Picks) -> list[int]:
    """A token for each row of float32 `[num_rows, vocab_size]`, which is overwritten."""
    num_rows, vocab_size = logits.shape
    if vocab_size % ops.LANES:
        logits = pad(logits, (0, -vocab_size % ops.LANES), value=-torch.inf)
    token_ids = np.empty(num_rows, np.int32)
    op = ops.Pick(
        num_rows=num_rows,
        logits=logits.float().contiguous(),
        weights=torch.empty(logits.shape, dtype=torch.float32),
        vocab_size=logits.shape[1],
        temperature=np.ascontiguousarray(picks.temperature, np.float32),
        top_k=np.where(picks.top_k < vocab_size, picks.top_k, 0).astype(np.int32),
        top_p=np.ascontiguousarray(picks.top_p, np.float32),
        min_p=np.ascontiguousarray(picks.min_p, np.float32),
        keys=np.ascontiguousarray(picks.keys, "<u8"),
        token_ids=token_ids,
    )
    Program(_bundle(), [op]).run()
    return token_ids.tolist()


def _bundle() -> target.Bundle:
    return target.Bundle(target.host(), "sampling")
