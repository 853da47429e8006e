"""A decoder, and the walk over its layers."""

from msgspec import Struct
from torch import Tensor

from baton_worker.runner.decoder.feed_forwards import FeedForward
from baton_worker.runner.decoder.interface import Linear, Ops
from baton_worker.runner.decoder.mixers import Attention, LatentAttention, Mixer
from baton_worker.runner.decoder.specs import Norm
from baton_worker.runner.kv.layout import AttentionLayer, RecurrentLayer


class Layer(Struct, frozen=True):
    """The mixer passes information between tokens. The feed-forwards take each token alone, and add up."""

    mixer_norm: Norm
    mixer: Mixer
    feed_forward_norm: Norm
    feed_forwards: list[FeedForward]


class Decoder(Struct, frozen=True):
    embedding: Linear
    embedding_scale: float
    layers: list[Layer]
    norm: Norm
    head: Linear
    softcap: float | None  # The logits are squeezed into this range by a tanh.

    def __call__(self, ops: Ops) -> Tensor:
        ops.embed(self.embedding, self.embedding_scale)
        for layer in self.layers:
            if layer is self.layers[-1]:
                ops.enter_last_layer()
            layer.mixer(ops, ops.read(layer.mixer_norm))
            normed = ops.read(layer.feed_forward_norm)
            for feed_forward in layer.feed_forwards:
                feed_forward(ops, normed)
        return ops.logits(self.norm, self.head, self.softcap)

    def cached_layers(self) -> tuple[list[AttentionLayer], list[RecurrentLayer]]:
        """What the mixers keep in the KV cache, as `KVLayout.plan` takes it."""
        attention, recurrent = [], []
        for mixer in (layer.mixer for layer in self.layers):
            if isinstance(mixer, Attention | LatentAttention):
                heads = mixer.heads
                has_values = heads.latent_size is None
                attention.append(
                    AttentionLayer(
                        heads.num_kv_heads,
                        heads.head_size,
                        heads.window,
                        has_values=has_values,
                        is_chunked=heads.is_chunked,
                    )
                )
            else:
                recurrent.append(RecurrentLayer(mixer.states()))
        return attention, recurrent
