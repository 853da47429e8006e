"""The fused forward path: a common decoder on the CPU kernels, with no Python between its layers.

The residual stream and all sums are float32 in either dtype.
"""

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
from baton_worker.kernels.paged import PagedAttention
from baton_worker.runner.batch import Batch
from baton_worker.runner.decoder import Decoder, Half, Layer, Linear, Norm, read_decoder
from baton_worker.runner.store import BlockStore


def fuse(model: PreTrainedModel, attention: type[PagedAttention]) -> "FusedForward | None":
    """The fused path, if the model is a common decoder that the kernels suit."""
    if attention is not CpuAttention or prefers_onednn(model.dtype) or not (decoder := read_decoder(model)):
        return None
    has_whole_vectors = all(size % LANES == 0 for size in decoder.layers[0].mlp.out.weight.shape)
    return FusedForward(decoder) if has_whole_vectors else None


class _Half(Struct, frozen=True):
    before: Norm
    into: Matrix
    out: Matrix
    after: Norm | None

    @classmethod
    def pack(cls, half: Half, *, gated: bool) -> Self:
        return cls(half.before, _pack(*half.into, gated=gated), _pack(half.out), half.after)


class _Layer(Struct, frozen=True):
    attention: _Half
    mlp: _Half
    head_norms: tuple[Norm | None, Norm | None]
    rotary: str
    scale: float
    softcap: float | None

    @classmethod
    def pack(cls, layer: Layer) -> Self:
        halves = _Half.pack(layer.attention, gated=False), _Half.pack(layer.mlp, gated=True)
        return cls(*halves, (layer.query_norm, layer.key_norm), layer.rotary, layer.scale, layer.softcap)


def _pack(*linears: Linear, gated: bool = False) -> Matrix:
    def join(parts: list[Tensor]) -> Tensor:
        joined = torch.cat(parts) if len(parts) > 1 else parts[0]
        return joined.unflatten(0, (2, -1, LANES)).transpose(0, 1).flatten(0, 2) if gated else joined

    biases = [linear.weight.new_zeros(len(linear.weight)) if linear.bias is None else linear.bias for linear in linears]
    has_bias = any(linear.bias is not None for linear in linears)
    return Matrix.pack(join([linear.weight for linear in linears]), join(biases) if has_bias else None)


class FusedForward:
    """Leaves the model as it was, and keeps none of its weights alive."""

    def __init__(self, decoder: Decoder) -> None:
        self.bundle = bundle_for(decoder.embedding.dtype)
        self.layers = [_Layer.pack(layer) for layer in decoder.layers]
        self.norm = decoder.norm
        self.activation = decoder.activation
        self.rotaries = decoder.rotaries
        self._head = _pack(decoder.head)
        is_tied = decoder.embedding is decoder.head.weight
        self._embedding = self._head if is_tied else Matrix.pack(decoder.embedding, None)
        self._embedding_scale = decoder.embedding_scale
        self._softcap = decoder.softcap
        self._stage: _Stage | None = None

    def __call__(self, batch: Batch) -> Tensor:
        num_tokens = len(batch.token_ids)
        stage = self._stage
        if stage is None or stage.store is not batch.store or len(stage.hidden) < num_tokens:
            stage = self._stage = _Stage(self, batch.store, 1 << (num_tokens - 1).bit_length())
        stage.rows.set(ops.Rows(num_tokens))
        for column in stage.batches:
            stage.plan(batch, column, None)
        for name, rotary in self.rotaries.items():
            torch.cat(rotary(stage.hidden, batch.positions[None]), dim=-1, out=stage.angles[name][:, :num_tokens])
        embed = self._embedding.look_up(stage.rows, batch.token_ids, self._embedding_scale, stage.hidden)
        Program(self.bundle, [embed]).run()
        stage.body.run()

        # All that remains of the last layer matters only to the rows whose logits are wanted.
        wanted = batch.wanted.numpy()
        if not len(wanted):
            return torch.empty(0, self._head.num_columns, dtype=torch.float32)
        is_ascending = len(wanted) == 1 or (wanted[:-1] < wanted[1:]).all()
        rows, order = (wanted, None) if is_ascending else np.unique(wanted, return_inverse=True)
        if len(rows) < num_tokens:
            stage.rows.set(ops.Rows(len(rows)))
            stage.plan(batch, stage.last_column, rows)
            stage.hidden[: len(rows)] = stage.hidden[rows]
        stage.tail.run()
        logits = self._head.multiply(self.bundle, stage.normed[: len(rows)])
        if self._softcap:
            logits.div_(self._softcap).tanh_().mul_(self._softcap)
        return logits if order is None else logits[order]


class _Stage:
    """A model's ops, bound to one store and to buffers for up to `capacity` tokens."""

    def __init__(self, model: FusedForward, store: BlockStore, capacity: int) -> None:
        def buffer(width: int, dtype: torch.dtype) -> Tensor:
            # Rows a power of two apart would compete for one set of the cache.
            return torch.empty(capacity, width + 2 * LANES, dtype=dtype)[:, :width]

        self.store = store
        self._activation = model.activation
        first, operands = model.layers[0], operand_dtype(model.bundle)
        self.hidden = buffer(first.attention.into.depth, torch.float32)
        self.normed = buffer(first.attention.into.depth, operands)
        self._update = buffer(first.attention.into.depth, torch.float32)
        self._heads = buffer(first.attention.into.num_columns, torch.float32)
        self._attended = buffer(first.attention.out.depth, operands)
        self._gated = buffer(first.mlp.out.depth, operands)
        origins = torch.zeros(1, capacity, dtype=torch.int64)
        self.angles = {name: torch.cat(rotary(self.hidden, origins), dim=-1) for name, rotary in model.rotaries.items()}

        self.rows = Cell()
        columns = [(place.kind, place.column) for place in store.layout.attention]
        self.batches = {column: Cell() for column in columns}
        self.last_column = columns[-1]
        body: list[ops.Op] = []
        tail: list[ops.Op] = []
        for layer, column, pages in zip(model.layers, columns, store.layer_pages, strict=True):
            body += tail + self._up_to_cache(layer, self.batches[column], pages)
            tail = self._from_cache(layer, self.batches[column], pages)
        self.body = Program(model.bundle, body)
        self.tail = Program(model.bundle, [*tail, self._normalize(model.norm, self.hidden, ops.STORE, self.normed)])

    def plan(self, batch: Batch, column: tuple[int, int], wanted: np.ndarray | None) -> None:
        pages = self.store.layer_pages[0]  # all layers' have one shape
        head_size = pages.shape[-1]
        planned = plan_batch(batch.spans[column], pages, wanted)
        self.batches[column].set(with_partials(planned, self._attended.shape[1] // head_size, head_size))

    def _split_heads(self, pages: Tensor) -> tuple[Tensor, ...]:
        width = pages.shape[2] * pages.shape[4]
        return self._heads.split_with_sizes([self._attended.shape[1], width, width], dim=1)

    def _up_to_cache(self, layer: _Layer, batch: Cell, pages: Tensor) -> list[ops.Op]:
        query, key, value = self._split_heads(pages)
        head_size, angles = pages.shape[-1], self.angles[layer.rotary]
        query_norm, key_norm = layer.head_norms
        rotate = ops.Rotate(
            rows=self.rows,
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
            self._normalize(layer.attention.before, self.hidden, ops.STORE, self.normed),
            layer.attention.into.project(self.rows, self.normed, ops.STORE, self._heads),
            rotate,
            write_op(batch, pages, key, value),
        ]

    def _from_cache(self, layer: _Layer, batch: Cell, pages: Tensor) -> list[ops.Op]:
        query, _, _ = self._split_heads(pages)
        return [
            *attend_ops(batch, pages, query, layer.scale, layer.softcap, None, self._attended),
            *self._add_output(layer.attention, self._attended),
            self._normalize(layer.mlp.before, self.hidden, ops.STORE, self.normed),
            layer.mlp.into.project(self.rows, self.normed, ops.GATE, self._gated, self._activation),
            *self._add_output(layer.mlp, self._gated),
        ]

    def _add_output(self, half: _Half, source: Tensor) -> list[ops.Op]:
        if half.after is None:
            return [half.out.project(self.rows, source, ops.ADD, self.hidden)]
        return [
            half.out.project(self.rows, source, ops.STORE, self._update),
            self._normalize(half.after, self._update, ops.ADD, self.hidden),
        ]

    def _normalize(self, norm: Norm, source: Tensor, ending: int, target: Tensor) -> ops.Normalize:
        return ops.Normalize(
            self.rows,
            source,
            source.stride(0),
            source.shape[1],
            norm.weight,
            norm.epsilon,
            ending,
            target,
            target.stride(0),
        )
