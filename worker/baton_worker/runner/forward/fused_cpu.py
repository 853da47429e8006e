"""The fused forward path on a CPU. A whole step is one list of kernel ops, with no Python between the layers.

The residual stream and all sums are float32, even when the model is bfloat16.
"""

from collections.abc import Callable
from typing import Self

import numpy as np
import torch
from msgspec import Struct
from torch import Tensor
from transformers import PreTrainedModel

from baton_worker.kernels.cpu import ops
from baton_worker.kernels.cpu.attention import CpuAttention, attend_ops, plan_batch, with_partials, write_op
from baton_worker.kernels.cpu.linear import prefers_onednn
from baton_worker.kernels.cpu.matrix import Matrix
from baton_worker.kernels.cpu.ops import LANES
from baton_worker.kernels.cpu.program import Cell, Program, bundle_for, operand_dtype
from baton_worker.kernels.cpu.target import Bundle
from baton_worker.kernels.paged import PagedAttention
from baton_worker.runner.forward.batch import ForwardBatch
from baton_worker.runner.forward.decoder import (
    Decoder,
    DecoderLayer,
    Linear,
    Norm,
    NotFusableError,
    Sublayer,
    read_decoder,
)
from baton_worker.runner.kv.store import BlockStore


def fuse(model: PreTrainedModel, attention: type[PagedAttention], is_sharded: bool) -> "FusedForward":
    """The model on the fused CPU path. Raises `NotFusableError` if it cannot take that path."""
    decoder = read_decoder(model)
    down = decoder.layers[0].mlp.out_projection
    if is_sharded:
        raise NotFusableError("the fused CPU path does not support tensor parallelism")
    if attention is not CpuAttention:
        raise NotFusableError("the CPU attention kernel does not support this device, dtype or head size")
    if prefers_onednn(down.weight.dtype):
        raise NotFusableError("oneDNN multiplies bfloat16 faster on this processor")
    if not suits_kernels(down):
        raise NotFusableError(f"the widths of this model's MLP are not multiples of {LANES}")
    return FusedForward(decoder)


def suits_kernels(mlp_out: Linear) -> bool:
    """Whether the MLP's widths are multiples of the vector size, and oneDNN would not multiply it faster."""
    return all(size % LANES == 0 for size in mlp_out.weight.shape) and not prefers_onednn(mlp_out.weight.dtype)


class _PackedSublayer(Struct, frozen=True):
    input_norm: Norm
    in_projections: Matrix
    out_projection: Matrix
    output_norm: Norm | None

    @classmethod
    def pack(cls, sublayer: Sublayer, *, gated: bool) -> Self:
        return cls(
            sublayer.input_norm,
            pack_linears(*sublayer.in_projections, gated=gated),
            pack_linears(sublayer.out_projection),
            sublayer.output_norm,
        )


class _PackedLayer(Struct, frozen=True):
    attention: _PackedSublayer
    mlp: _PackedSublayer
    head_norms: tuple[Norm | None, Norm | None]
    rotary: str
    scale: float
    softcap: float | None

    @classmethod
    def pack(cls, layer: DecoderLayer) -> Self:
        sublayers = _PackedSublayer.pack(layer.attention, gated=False), _PackedSublayer.pack(layer.mlp, gated=True)
        return cls(*sublayers, (layer.query_norm, layer.key_norm), layer.rotary, layer.scale, layer.softcap)


def pack_linears(*linears: Linear, gated: bool = False) -> Matrix:
    """Merge linear layers that share an input into one matrix.

    With `gated`, they are an MLP's gate and up projections. Their strips then alternate, so that the kernel computes
    each gate next to the value that it multiplies.
    """

    def join(parts: list[Tensor]) -> Tensor:
        joined = torch.cat(parts) if len(parts) > 1 else parts[0]
        return joined.unflatten(0, (2, -1, LANES)).transpose(0, 1).flatten(0, 2) if gated else joined

    biases = [linear.weight.new_zeros(len(linear.weight)) if linear.bias is None else linear.bias for linear in linears]
    has_bias = any(linear.bias is not None for linear in linears)
    return Matrix.pack(join([linear.weight for linear in linears]), join(biases) if has_bias else None)


class _PackedDecoder(Struct, frozen=True):
    """A `Decoder` with its weights in the kernels' layout. transformers' copies of them can then be freed."""

    bundle: Bundle
    embedding: Matrix
    embedding_scale: float
    rotaries: dict[str, Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]]
    activation: tuple[float, float]
    layers: list[_PackedLayer]
    norm: Norm
    head: Matrix
    softcap: float | None

    @classmethod
    def pack(cls, decoder: Decoder) -> Self:
        head = pack_linears(decoder.head)
        return cls(
            bundle=bundle_for(decoder.embedding.dtype),
            embedding=head if decoder.embedding is decoder.head.weight else Matrix.pack(decoder.embedding, None),
            embedding_scale=decoder.embedding_scale,
            rotaries=decoder.rotaries,
            activation=decoder.activation,
            layers=[_PackedLayer.pack(layer) for layer in decoder.layers],
            norm=decoder.norm,
            head=head,
            softcap=decoder.softcap,
        )


class FusedForward:
    """This does not change transformers' model, so the general path can still use it if this one fails its check."""

    def __init__(self, decoder: Decoder) -> None:
        self._model = _PackedDecoder.pack(decoder)
        self._bound: _BoundProgram | None = None

    def __call__(self, batch: ForwardBatch) -> Tensor:
        token_ids, wanted = batch.token_ids.tolist(), batch.wanted.tolist()
        if not 0 <= min(token_ids) <= max(token_ids) < self._model.embedding.num_columns:
            raise IndexError(f"A token id is outside the embedding's {self._model.embedding.num_columns}.")
        if self._bound is None or self._bound.store is not batch.store or self._bound.capacity < len(token_ids):
            self._bound = _BoundProgram(self._model, batch.store, 1 << (len(token_ids) - 1).bit_length())
        rows = sorted(set(wanted))
        logits = self._bound.run(batch, token_ids, rows)
        if softcap := self._model.softcap:
            logits.div_(softcap).tanh_().mul_(softcap)
        return logits.contiguous() if rows == wanted else logits[np.searchsorted(rows, wanted)]


class _BoundProgram:
    """A model's ops, bound to one store and to buffers for up to `capacity` tokens."""

    def __init__(self, model: _PackedDecoder, store: BlockStore, capacity: int) -> None:
        def buffer(width: int, dtype: torch.dtype) -> Tensor:
            # Rows are padded, because rows that lie a power of two apart compete for the same set of the CPU's cache.
            return torch.empty(capacity, width + 2 * LANES, dtype=dtype)[:, :width]

        self.store = store
        self.capacity = capacity
        self._model = model
        attention, mlp, operands = model.layers[0].attention, model.layers[0].mlp, operand_dtype(model.bundle)
        self._token_ids = np.zeros(capacity, np.int32)
        self._hidden = buffer(attention.in_projections.depth, torch.float32)
        self._normed = buffer(attention.in_projections.depth, operands)
        self._update = buffer(attention.in_projections.depth, torch.float32)
        self._heads = buffer(attention.in_projections.num_columns, torch.float32)
        self._attended = buffer(attention.out_projection.depth, operands)
        self._gated = buffer(mlp.out_projection.depth, operands)
        origins = torch.zeros(1, capacity, dtype=torch.int64)
        self._angles = {name: torch.cat(rotary(self._hidden, origins), -1) for name, rotary in model.rotaries.items()}

        self._rows = Cell()
        columns = [(place.kind, place.column) for place in store.layout.attention]
        self._batches = {column: Cell() for column in columns}
        self._last_column = columns[-1]
        steps: list[ops.Op] = [
            model.embedding.look_up(self._rows, self._token_ids, model.embedding_scale, self._hidden)
        ]
        for layer, column, pages in zip(model.layers, columns, store.layer_pages, strict=True):
            steps += self._ops_until_kv_write(layer, self._batches[column], pages)
            self._num_ops_to_fill_cache = len(steps)
            steps += self._ops_after_kv_write(layer, self._batches[column], pages)
        steps.append(self._normalize(model.norm, self._hidden, ops.STORE, self._normed))
        steps.append(model.head.project(self._rows, self._normed, ops.STORE, model.head.new_result(1)))
        self._program = Program(model.bundle, steps)

    def run(self, batch: ForwardBatch, token_ids: list[int], rows: list[int]) -> Tensor:
        """Run the batch and return the logits of `rows`, which must be in ascending order."""
        num_tokens = len(token_ids)
        self._token_ids[:num_tokens] = token_ids
        self._rows.set(ops.Rows(num_tokens))
        for column in self._batches:
            self._plan(batch, column, None)
        for name, rotary in self._model.rotaries.items():
            torch.cat(rotary(self._hidden, batch.positions[None]), -1, out=self._angles[name][:, :num_tokens])
        logits = self._model.head.new_result(len(rows))
        self._program.point(-1, target=logits)
        if len(rows) == num_tokens:
            self._program.run()
            return logits

        # Every row must get its keys and values stored in the last layer. After that, we compute only the rows whose
        # logits are wanted.
        self._program.run(stop=self._num_ops_to_fill_cache)
        if rows:
            self._rows.set(ops.Rows(len(rows)))
            self._plan(batch, self._last_column, rows)
            self._hidden[: len(rows)] = self._hidden[rows]
            self._program.run(first=self._num_ops_to_fill_cache)
        return logits

    def _plan(self, batch: ForwardBatch, column: tuple[int, int], wanted: list[int] | None) -> None:
        pages = self.store.layer_pages[0]  # the pages of all layers have the same shape
        head_size = pages.shape[-1]
        planned = plan_batch(batch.spans[column], pages, wanted)
        self._batches[column].set(with_partials(planned, self._attended.shape[1] // head_size, head_size))

    def _split_heads(self, pages: Tensor) -> tuple[Tensor, ...]:
        width = pages.shape[2] * pages.shape[4]
        return self._heads.split_with_sizes([self._attended.shape[1], width, width], dim=1)

    def _ops_until_kv_write(self, layer: _PackedLayer, batch: Cell, pages: Tensor) -> list[ops.Op]:
        query, key, value = self._split_heads(pages)
        head_size, angles = pages.shape[-1], self._angles[layer.rotary]
        query_norm, key_norm = layer.head_norms
        rotate = ops.Rotate(
            rows=self._rows,
            heads=query,
            stride=query.stride(0),
            num_heads=query.shape[1] // head_size,
            num_kv_heads=key.shape[1] // head_size,
            head_size=head_size,
            query_weight=query_norm and query_norm.weight,
            key_weight=key_norm and key_norm.weight,
            epsilon=query_norm.epsilon if query_norm else 0.0,
            angles=angles,
            rotary_size=angles.shape[-1] // 2,
        )
        return [
            self._normalize(layer.attention.input_norm, self._hidden, ops.STORE, self._normed),
            layer.attention.in_projections.project(self._rows, self._normed, ops.STORE, self._heads),
            rotate,
            write_op(batch, pages, key, value),
        ]

    def _ops_after_kv_write(self, layer: _PackedLayer, batch: Cell, pages: Tensor) -> list[ops.Op]:
        query, _, _ = self._split_heads(pages)
        return [
            *attend_ops(batch, pages, query, layer.scale, layer.softcap, None, self._attended),
            *self._add_output(layer.attention, self._attended),
            self._normalize(layer.mlp.input_norm, self._hidden, ops.STORE, self._normed),
            layer.mlp.in_projections.project(self._rows, self._normed, ops.GATE, self._gated, self._model.activation),
            *self._add_output(layer.mlp, self._gated),
        ]

    def _add_output(self, sublayer: _PackedSublayer, source: Tensor) -> list[ops.Op]:
        if sublayer.output_norm is None:
            return [sublayer.out_projection.project(self._rows, source, ops.ADD, self._hidden)]
        return [
            sublayer.out_projection.project(self._rows, source, ops.STORE, self._update),
            self._normalize(sublayer.output_norm, self._update, ops.ADD, self._hidden),
        ]

    def _normalize(self, norm: Norm, source: Tensor, ending: int, target: Tensor) -> ops.Normalize:
        return ops.Normalize(
            self._rows,
            source,
            source.stride(0),
            source.shape[1],
            norm.weight,
            norm.epsilon,
            ending,
            target,
            target.stride(0),
        )
