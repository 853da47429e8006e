"""Puts the decoder's parts in the place of those modules of a general-path model that it can read."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from torch import Tensor, nn

from baton_worker.runner.decoder.interface import Backend, CompiledPart, NotFusableError
from baton_worker.runner.decoder.readers.feed_forwards import read_experts, read_mlp
from baton_worker.runner.decoder.readers.recurrent import read_recurrent
from baton_worker.runner.forward.batch import ForwardBatch
from baton_worker.runner.kv.layout import RecurrentLayer


class FusedFeedForward(nn.Module):
    """Stands in for an MLP, or for a stack of experts, which is also given each token's choices and their weights."""

    def __init__(self, run: CompiledPart) -> None:
        super().__init__()
        self._run = run

    def forward(self, hidden_states: Tensor, *routing: Tensor) -> Tensor:
        return self._run(None, hidden_states.flatten(0, -2), *routing).view_as(hidden_states)


class FusedMixer(nn.Module):
    def __init__(self, run: CompiledPart) -> None:
        super().__init__()
        self._run = run

    def forward(self, hidden_states: Tensor, *_: Any, packed_batch: ForwardBatch, **__: Any) -> Tensor:
        return self._run(packed_batch, hidden_states[0])[None]


def fuse_feed_forwards(parent: nn.Module, backend: Backend, *, with_mlps: bool) -> None:
    for name, child in parent.named_children():
        for read in (read_experts, read_mlp) if with_mlps else (read_experts,):
            with suppress(NotFusableError):
                setattr(parent, name, FusedFeedForward(backend.compile_part(read(child, backend))))
                break
        else:
            fuse_feed_forwards(child, backend, with_mlps=with_mlps)


def fuse_mixers(model: nn.Module, layers: Sequence[RecurrentLayer], backend: Backend) -> list[RecurrentLayer]:
    """Replace all of the traced recurrent mixers, or none. Returns the layers as they then are."""
    names = [layer.module for layer in layers if layer.module]
    try:
        mixers = [read_recurrent(model.get_submodule(name), index, backend) for index, name in enumerate(names)]
    except NotFusableError:
        return list(layers)
    for name, mixer in zip(names, mixers, strict=True):
        model.set_submodule(name, FusedMixer(backend.compile_part(mixer)))
    return [RecurrentLayer(mixer.states()) for mixer in mixers]
