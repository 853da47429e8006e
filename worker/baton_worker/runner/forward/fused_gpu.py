"""The fused forward path on a GPU: torch's matrix products, with one Triton kernel between each two of them.

The residual stream is float32 in any dtype.
"""

from typing import Self, cast

import torch
from msgspec import Struct
from torch import Tensor, distributed
from torch.nn.functional import linear
from transformers import PreTrainedModel

from baton_worker.kernels.cuda import rowwise
from baton_worker.kernels.cuda.attention import TritonAttention
from baton_worker.runner.forward.batch import ForwardBatch
from baton_worker.runner.forward.decoder import Decoder, Half, Linear, Norm, read_decoder


def fuse(model: PreTrainedModel, num_positions: int, is_sharded: bool) -> "GpuFusedForward | None":
    """The fused path, if the model is a common decoder."""
    decoder = read_decoder(model)
    # A projection that the checkpoint has joined already is not sharded along its heads.
    if decoder is None or (is_sharded and len(decoder.layers[0].attention.into) == 1):
        return None
    return GpuFusedForward(decoder, num_positions, is_sharded)


class _Joined(Struct, frozen=True):
    weight: Tensor
    bias: Tensor | None

    @classmethod
    def of(cls, linears: list[Linear]) -> Self:
        """The model's own weights become views of the result, so that it still works and takes no more memory."""
        weight = torch.cat([part.weight for part in linears])
        for part, view in zip(linears, weight.split([len(part.weight) for part in linears]), strict=True):
            part.weight.data = view
        biases = [part.bias for part in linears if part.bias is not None]
        return cls(weight, torch.cat(biases) if biases else None)

    def __call__(self, source: Tensor) -> Tensor:
        return linear(source, self.weight, self.bias)


class GpuFusedForward:
    def __init__(self, decoder: Decoder, num_positions: int, is_sharded: bool) -> None:
        self._decoder = decoder
        self._is_sharded = is_sharded
        self._joined = [(_Joined.of(layer.attention.into), _Joined.of(layer.mlp.into)) for layer in decoder.layers]
        self._next_norms = [*(layer.attention.before for layer in decoder.layers[1:]), decoder.norm]
        # A table, because some of transformers' rotary embeddings read their positions on the host.
        positions = torch.arange(num_positions, device=decoder.embedding.device)[None]
        self._angles = {
            name: torch.cat(rotary(decoder.norm.weight, positions), dim=-1)[0]
            for name, rotary in decoder.rotaries.items()
        }

    def __call__(self, batch: ForwardBatch) -> Tensor:
        decoder = self._decoder
        hidden = decoder.embedding[batch.token_ids].float() * decoder.embedding_scale
        first = decoder.layers[0].attention.before
        normed = rowwise.add_and_normalize(hidden, None, None, first.weight, first.epsilon, decoder.embedding.dtype)
        for layer, (into_attention, into_mlp), next_norm, (_, pages, plan) in zip(
            decoder.layers, self._joined, self._next_norms, batch.paged_layers(), strict=True
        ):
            query_norm, key_norm = layer.query_norm, layer.key_norm
            query = rowwise.rotate_and_write(
                into_attention(normed),
                batch.positions,
                self._angles[layer.rotary],
                (query_norm.weight, key_norm.weight) if query_norm and key_norm else (None, None),
                query_norm.epsilon if query_norm else 0.0,
                cast(TritonAttention, plan).slots,
                pages,
            )
            attended = plan.attend(pages, query, layer.scale, layer.softcap, None).flatten(1)
            normed = self._add(hidden, layer.attention, attended, layer.mlp.before)
            normed = self._add(hidden, layer.mlp, rowwise.gate(into_mlp(normed), decoder.activation), next_norm)
        logits = linear(normed[batch.wanted], decoder.head.weight, decoder.head.bias)
        return (logits.float() / decoder.softcap).tanh_().mul_(decoder.softcap) if decoder.softcap else logits

    def _add(self, hidden: Tensor, half: Half, mixed: Tensor, norm: Norm) -> Tensor:
        """End one half of a layer, and give the next its input. A known family's norms all have one epsilon."""
        update = linear(mixed, half.out.weight, half.out.bias)
        if self._is_sharded:
            distributed.all_reduce(update)
        after = half.after.weight if half.after else None
        return rowwise.add_and_normalize(hidden, update, after, norm.weight, norm.epsilon, update.dtype)
