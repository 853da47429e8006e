"""Runs transformers' recurrent layers on states that are stored in the pool.

A mixer is the module that takes the place of attention in a recurrent layer. It cannot tell the sequences of a packed
batch apart, so it is called once for each group of spans of equal length.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from baton_worker.runner import transformers_private
from baton_worker.runner.forward.batch import ForwardBatch
from baton_worker.runner.kv.layout import RecurrentLayer

Mixer = Callable[..., Tensor]


def resume(mixer: Mixer, layer: RecurrentLayer, hidden_states: Tensor, states: Sequence[Tensor]) -> Tensor:
    """Run a mixer on `[num_spans, length, hidden_size]`. It continues from `states` and updates them in place."""
    return mixer(hidden_states, cache=transformers_private.cache_with_states(layer, states))


def packed_mixer(mixer: Mixer, layer: RecurrentLayer, index: int) -> Mixer:
    """A replacement for `mixer` that takes a packed batch. `index` is its place among the model's recurrent layers."""

    def forward(hidden_states: Tensor, *_: Any, packed_batch: ForwardBatch, **__: Any) -> Tensor:
        packed = hidden_states[0]
        output = torch.empty_like(packed)
        for rows, states in packed_batch.recurrent_states(index):
            output[rows] = resume(mixer, layer, packed[rows], states).to(output.dtype)
        return output[None]

    return forward
