"""A decoder, and the walk over its layers."""

from collections.abc import Iterator
from itertools import chain

import torch
from msgspec import Struct
from torch import Tensor

from baton_worker.runner.decoder.feed_forwards import FeedForward
from baton_worker.runner.decoder.indexers import GroupIndexer
from baton_worker.runner.decoder.interface import Linear, Ops
from baton_worker.runner.decoder.mixers import Attention, LatentAttention, Mixer
from baton_worker.runner.decoder.specs import Convolution, Norm
from baton_worker.runner.decoder.streams import NGramMemory, StreamGate
from baton_worker.runner.kv.layout import AttentionLayer, RecurrentLayer, StateSpec

# How a part reads the residual stream: through a norm or, if there are several streams, through a gate.
ResidualNorm = Norm | StreamGate


class Layer(Struct, frozen=True):
    """The mixer passes information between tokens. The feed-forwards take each token alone, and add up."""

    mixer_norm: ResidualNorm
    mixer: Mixer
    feed_forward_norm: ResidualNorm
    feed_forwards: list[FeedForward]
    memory: NGramMemory | None = None  # It comes before the mixer.


class Decoder(Struct, frozen=True):
    embedding: Linear
    embedding_scale: float
    layers: list[Layer]
    norm: ResidualNorm
    head: Linear
    softcap: float | None  # The logits are squeezed into this range by a tanh.

    def __call__(self, ops: Ops) -> Tensor:
        ops.embed(self.embedding, self.embedding_scale)
        for layer in self.layers:
            if layer.memory:
                layer.memory(ops)
            if layer is self.layers[-1]:
                ops.enter_last_layer()
            layer.mixer(ops, _read(ops, layer.mixer_norm))
            normed = _read(ops, layer.feed_forward_norm)
            for feed_forward in layer.feed_forwards:
                feed_forward(ops, normed)
        return ops.logits(_read(ops, self.norm), self.head, self.softcap)

    def cached_layers(self) -> tuple[list[AttentionLayer], list[RecurrentLayer]]:
        """What the layers keep in the KV cache, as `KVLayout.plan` takes it."""
        cached = sorted(chain.from_iterable(map(_cached, self.layers)), key=lambda pair: pair[0])
        return (
            [each for _, each in cached if isinstance(each, AttentionLayer)],
            [each for _, each in cached if isinstance(each, RecurrentLayer)],
        )


def _read(ops: Ops, norm: ResidualNorm) -> Tensor:
    return ops.read(norm) if isinstance(norm, Norm) else norm(ops)


def _cached(layer: Layer) -> Iterator[tuple[int, AttentionLayer | RecurrentLayer]]:
    """Each thing that the layer caches, with its index among the model's attention layers or its recurrent layers."""
    if memory := layer.memory:
        yield memory.embedding.index, RecurrentLayer((memory.embedding.state(),))
        yield _of_convolution(memory.convolution)
    mixer = layer.mixer
    if not isinstance(mixer, Attention | LatentAttention):
        yield mixer.convolution.index, RecurrentLayer(mixer.states())
        return
    heads, indexer = mixer.heads, mixer.indexer
    shape = heads.num_kv_heads, heads.head_size, heads.window
    yield heads.index, AttentionLayer(*shape, has_values=heads.latent_size is None, is_chunked=heads.is_chunked)
    if indexer:
        yield indexer.index.index, AttentionLayer(1, indexer.index.head_size, None, has_values=False)
    if isinstance(indexer, GroupIndexer) and indexer.mean:
        yield _of_convolution(indexer.mean)


def _of_convolution(convolution: Convolution) -> tuple[int, RecurrentLayer]:
    return convolution.index, RecurrentLayer((StateSpec(convolution.state_shape, torch.float32),))
