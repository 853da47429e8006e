"""Runs transformers' recurrent mixers, which cannot tell packed sequences apart, on states that live in the pool."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, LinearAttentionLayer

from baton_worker.runner.forward.batch import ForwardBatch
from baton_worker.runner.kv.layout import RecurrentLayer, State

Mixer = Callable[..., Tensor]


def resume(mixer: Mixer, layer: RecurrentLayer, hidden_states: Tensor, states: Sequence[Tensor]) -> Tensor:
    """Run a mixer on `[num_spans, length, hidden_size]`, going on from `states`, which it updates in place."""
    cached = LinearAttentionLayer(number_of_states=max(state.index for state in layer.states) + 1)
    for state, tensor in zip(layer.states, states, strict=True):
        getattr(cached, state.field)[state.index] = tensor
        getattr(cached, f"is_{state.field}_initialized")[state.index] = True
        cached.has_previous_state[state.index] = True
        if state.field == "conv_states":
            cached.conv_kernel_size[state.index] = state.shape[-1]
    return mixer(hidden_states, cache=Cache(layers=[cached] * (layer.cache_index + 1)))


def packed_mixer(mixer: Mixer, layer: RecurrentLayer, offset: int) -> Mixer:
    """A replacement for `mixer` that takes a packed batch. `offset` is that of the layer's states in a block."""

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


def _placed(layer: RecurrentLayer, offset: int) -> Iterator[tuple[State, int]]:
    for state in layer.states:
        yield state, offset
        offset += state.num_bytes
