"""The mixers: attention, latent attention, and three recurrent layers.

Each begins with one joined projection, whose outputs it splits, and ends by adding a product to the residual stream.
"""

import torch
from msgspec import Struct
from torch import Tensor

from baton_worker.runner.decoder.indexers import GroupIndexer, TokenIndexer
from baton_worker.runner.decoder.interface import FactorFunction, Linear, OfBatch, Ops
from baton_worker.runner.decoder.specs import Convolution, Heads, Norm, Recurrence
from baton_worker.runner.kv.layout import StateSpec


class Attention(Struct, frozen=True, kw_only=True):
    projection: Linear  # It gives the query, the key, the value and, if there is one, the output gate.
    heads: Heads
    output: Linear
    has_output_gate: bool = False
    query_scale: OfBatch | None = None
    output_norm: Norm | None = None
    indexer: GroupIndexer | None = None

    def __call__(self, ops: Ops, source: Tensor) -> None:
        projected, kv_width = ops.project(source, self.projection), self.heads.num_kv_heads * self.heads.head_size
        width = (projected.shape[1] - 2 * kv_width) // (1 + self.has_output_gate)
        query, key, value, gate = projected.split([width, kv_width, kv_width, width * self.has_output_gate], dim=1)
        if self.query_scale:
            query = ops.multiply(query, ops.of_batch(self.query_scale, 1))
        if self.indexer:
            self.indexer(ops, source)
        attended = _attend(ops, query, key, value, self.heads)
        if self.has_output_gate:
            attended = ops.multiply(attended, gate, "sigmoid")
        ops.add_product(attended, self.output, self.output_norm)


class LatentAttention(Struct, frozen=True, kw_only=True):
    """DeepSeek's attention, in which all heads' keys and values are linear functions of one short latent vector.

    The cache holds only that vector, behind the part of the key that has a rotary embedding. The linear functions are
    applied to the query and to the result instead. So this is attention with one key head, whose value is the latent.
    """

    projection: Linear  # It gives the query, or its low-rank form, and then the key.
    query_norm: Norm | None  # This and `query_up` are set if the query has a low-rank form.
    query_up: Linear | None
    query_to_latent: Linear  # A matrix for each head. It leaves the rotary part in front as it is.
    latent_norm: Norm
    heads: Heads
    latent_to_value: Linear  # A matrix for each head.
    output: Linear
    query_scale: OfBatch | None = None
    indexer: TokenIndexer | None = None

    def __call__(self, ops: Ops, source: Tensor) -> None:
        projected, key_width = ops.project(source, self.projection), self.heads.head_size
        query, key = projected[:, :-key_width], projected[:, -key_width:]
        ops.normalize(key[:, -len(self.latent_norm.weight) :], self.latent_norm)
        if self.query_norm and self.query_up:
            ops.normalize(query, self.query_norm)
            if self.indexer:
                self.indexer(ops, source, query)
            query = ops.project(query, self.query_up)
        if self.query_scale:
            query = ops.multiply(query, ops.of_batch(self.query_scale, 1))
        attended = _attend(ops, ops.project_heads(query, self.query_to_latent), key, None, self.heads)
        ops.add_product(ops.project_heads(attended, self.latent_to_value), self.output)


def _attend(ops: Ops, query: Tensor, key: Tensor, value: Tensor | None, heads: Heads) -> Tensor:
    return (ops.attend_selected if heads.is_indexed else ops.attend)(query, key, value, heads)


class ShortConvolution(Struct, frozen=True):
    """LFM2's mixer: a convolution between two gates."""

    projection: Linear  # It gives the input gate, the output gate and the input.
    convolution: Convolution
    output: Linear

    def __call__(self, ops: Ops, source: Tensor) -> None:
        input_gate, output_gate, inputs = ops.project(source, self.projection).chunk(3, dim=1)
        convolved = ops.convolve(ops.multiply(inputs, input_gate), self.convolution)
        ops.add_product(ops.multiply(convolved, output_gate), self.output)

    def states(self) -> tuple[StateSpec, ...]:
        return (StateSpec(self.convolution.state_shape, torch.float32),)


class _Scanning(Struct, frozen=True, kw_only=True):
    """What the gated delta rule and Mamba-2 have in common."""

    # It gives the query, key and value, then the output gate, then each head's step and, if it has one, its strength.
    projection: Linear
    convolution: Convolution
    recurrence: Recurrence
    norm: Norm
    output: Linear

    def states(self) -> tuple[StateSpec, ...]:
        return tuple(StateSpec(each.state_shape, torch.float32) for each in (self.convolution, self.recurrence))

    def _scan(self, ops: Ops, source: Tensor) -> tuple[Tensor, Tensor]:
        """The result of the recurrence, and its output gate."""
        widths, num_heads = self.recurrence.input_widths, len(self.recurrence.decay_rate)
        ends = [sum(widths), sum(widths) + widths[-1], sum(widths) + widths[-1] + num_heads]
        inputs, gate, step, strength = ops.project(source, self.projection).tensor_split(ends, dim=1)
        inputs = ops.convolve(inputs, self.convolution)
        return ops.scan(inputs, step, strength if strength.shape[1] else None, self.recurrence), gate


class GatedDeltaRule(_Scanning, frozen=True, kw_only=True):
    gate_function: FactorFunction

    def __call__(self, ops: Ops, source: Tensor) -> None:
        result, gate = self._scan(ops, source)
        ops.normalize(result, self.norm)
        ops.add_product(ops.multiply(result, gate, self.gate_function), self.output)


class Mamba2(_Scanning, frozen=True, kw_only=True):
    def __call__(self, ops: Ops, source: Tensor) -> None:
        result = ops.multiply(*self._scan(ops, source), "silu")
        ops.normalize(result, self.norm)
        ops.add_product(result, self.output)


RecurrentMixer = ShortConvolution | GatedDeltaRule | Mamba2
Mixer = Attention | LatentAttention | RecurrentMixer
