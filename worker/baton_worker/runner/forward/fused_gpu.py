"""The fused forward path on a GPU. torch does the matrix products, and Triton kernels do the work between them.

The residual stream is float32, whatever the model's dtype.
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
from baton_worker.runner.forward.decoder import Decoder, Linear, Norm, NotFusableError, Sublayer, read_decoder


def fuse(model: PreTrainedModel, num_positions: int, is_sharded: bool) -> "GpuFusedForward":
    """The model on the fused GPU path. Raises `NotFusableError` if it cannot take that path."""
    decoder = read_decoder(model)
    if is_sharded and len(decoder.layers[0].attention.in_projections) == 1:
        raise NotFusableError("tensor parallelism does not divide this model's merged QKV projection by heads")
    return GpuFusedForward(decoder, num_positions, is_sharded)


class _MergedLinear(Struct, frozen=True):
    weight: Tensor
    bias: Tensor | None

    @classmethod
    def of(cls, linears: list[Linear]) -> Self:
        """Merge linear layers that share an input into one.

        The model's own weights become views of the merged weight. The model therefore still works, and no weight is
        held twice.
        """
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
        self._merged = [
            (_MergedLinear.of(layer.attention.in_projections), _MergedLinear.of(layer.mlp.in_projections))
            for layer in decoder.layers
        ]
        self._next_norms = [*(layer.attention.input_norm for layer in decoder.layers[1:]), decoder.norm]
        # The angles of all positions are computed in advance. Some of transformers' rotary embeddings read their
        # positions on the host, which a CUDA graph cannot do.
        positions = torch.arange(num_positions, device=decoder.embedding.device)[None]
        self._angles = {
            name: torch.cat(rotary(decoder.norm.weight, positions), dim=-1)[0]
            for name, rotary in decoder.rotaries.items()
        }

    def __call__(self, batch: ForwardBatch) -> Tensor:
        decoder = self._decoder
        hidden = decoder.embedding[batch.token_ids].float() * decoder.embedding_scale
        first = decoder.layers[0].attention.input_norm
        normed = rowwise.add_and_normalize(hidden, None, None, first.weight, first.epsilon, decoder.embedding.dtype)
        for layer, (qkv, gate_up), next_norm, (_, pages, plan) in zip(
            decoder.layers, self._merged, self._next_norms, batch.paged_layers(), strict=True
        ):
            query_norm, key_norm = layer.query_norm, layer.key_norm
            query = rowwise.rotate_and_write(
                qkv(normed),
                batch.positions,
                self._angles[layer.rotary],
                (query_norm.weight, key_norm.weight) if query_norm and key_norm else (None, None),
                query_norm.epsilon if query_norm else 0.0,
                cast(TritonAttention, plan).slots,
                pages,
            )
            attended = plan.attend(pages, query, layer.scale, layer.softcap, None).flatten(1)
            normed = self._add(hidden, layer.attention, attended, layer.mlp.input_norm)
            normed = self._add(hidden, layer.mlp, rowwise.gate(gate_up(normed), decoder.activation), next_norm)
        logits = linear(normed[batch.wanted], decoder.head.weight, decoder.head.bias)
        return (logits.float() / decoder.softcap).tanh_().mul_(decoder.softcap) if decoder.softcap else logits

    def _add(self, hidden: Tensor, sublayer: Sublayer, mixed: Tensor, norm: Norm) -> Tensor:
        """Add a sublayer's output to `hidden`, and return the sum normalized by `norm`, for the next sublayer.

        The kernel takes one epsilon for both norms. In every listed family, all norms have the same epsilon.
        """
        update = linear(mixed, sublayer.out_projection.weight, sublayer.out_projection.bias)
        if self._is_sharded:
            distributed.all_reduce(update)
        after = sublayer.output_norm.weight if sublayer.output_norm else None
        return rowwise.add_and_normalize(hidden, update, after, norm.weight, norm.epsilon, update.dtype)
