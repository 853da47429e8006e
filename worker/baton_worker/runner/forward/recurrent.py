"""Runs transformers' recurrent layers on states that are stored in the pool.

A mixer is the module that takes the place of attention in a recurrent layer. It cannot tell the sequences of a packed
batch apart, so it is called once for each group of spans of equal length.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from baton_worker.runner import transformers_private
from baton_worker.runner.forward.batch import ForwardBatch
from baton_worker.runner.kv.layout import RecurrentLayer, StateSpec

Mixer = Callable[..., Tensor]


def resume(mixer: Mixer, layer: RecurrentLayer, hidden_states: Tensor, states: Sequence[Tensor]) -> Tensor:
    """Run a mixer on `[num_spans, length, hidden_size]`. It continues from `states` and updates them in place."""
    return mixer(hidden_states, cache=transformers_private.cache_with_states(layer, states))


def packed_mixer(mixer: Mixer, layer: RecurrentLayer, offset: int) -> Mixer:
    """Wrap `mixer` so that it takes a packed batch. The layer's states begin at byte `offset` of a block."""

    def forward(hidden_states: Tensor, *_: Any, packed_batch: ForwardBatch, **__: Any) -> Tensor:
        store, packed = packed_batch.store, hidden_states[0]
        output = torch.empty_like(packed)
        for group in packed_batch.state_groups:
            buffers = [store.read_states(group.blocks, at, state.num_bytes) for state, at in _placed(layer, offset)]
            states = [
                buffer.index_fill_(0, group.fresh, 0).view(state.dtype).unflatten(1, state.shape)
                for buffer, state in zip(buffers, layer.states, strict=True)
            ]
            output[group.rows] = resume(mixer, layer, packed[group.rows], states).to(output.dtype)
            for buffer, (_state, at) in zip(buffers, _placed(layer, offset), strict=True):
                store.write_states(group.blocks, at, buffer)
        return output[None]

    return forward


def _placed(layer: RecurrentLayer, offset: int) -> Iterator[tuple[StateSpec, int]]:
    for state in layer.states:
        yield state, offset
        offset += state.num_bytes
