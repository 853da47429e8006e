"""Picks tokens like the reference `pick`, but makes the noise and finds the winner in one kernel."""

from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from baton_shared.arithmetic import ceil_div
from baton_worker.kernels.cuda.source import sampling as source
from baton_worker.kernels.reference import sampling as reference

_COLUMNS = 4096


def _draw(scores: Tensor, floors: Tensor, keys: NDArray[np.uint64]) -> Tensor:
    num_rows, vocab_size = scores.shape
    grid = num_rows, ceil_div(vocab_size, _COLUMNS)
    best_scores, best_ids = scores.new_empty(grid), scores.new_empty(grid, dtype=torch.int64)
    halves = torch.from_numpy(keys.view(np.int32)).to(scores.device)
    source.draw[grid](scores, floors, halves, best_scores, best_ids, vocab_size, _COLUMNS, num_warps=8)
    return best_ids.gather(1, best_scores.argmax(dim=1, keepdim=True))[:, 0]


pick = partial(reference.pick, draw=_draw)
