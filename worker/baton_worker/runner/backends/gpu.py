"""The decoder's ops on a GPU: torch's matrix products, with one Triton kernel between each two of them."""

from typing import cast

import torch
from torch import Tensor

from baton_worker.kernels.cuda import rowwise
from baton_worker.kernels.cuda.attention import TritonAttention
from baton_worker.runner.backends.reference import TorchBackend, TorchOps
from baton_worker.runner.decoder.interface import Linear, NotFusableError, Weights
from baton_worker.runner.decoder.specs import Activation, Convolution, Heads, Norm, OfPositions, Recurrence
from baton_worker.runner.forward.batch import ForwardBatch


class GpuBackend(TorchBackend):
    def __init__(self, dtype: torch.dtype, num_positions: int, *, is_sharded: bool) -> None:
        super().__init__(dtype, is_sharded=is_sharded)
        self._num_positions = num_positions
        self._tables: dict[OfPositions, Tensor] = {}

    def linear(self, *parts: Weights, gated: bool = False) -> Linear:
        if parts[0].weight.ndim > 2:
            raise NotFusableError("the GPU has no kernels for experts or latent attention")
        return super().linear(*parts, gated=gated)

    def check_recurrent(self, convolution: Convolution, recurrence: Recurrence | None) -> None:
        raise NotFusableError("the GPU has no kernels for recurrent layers")

    def ops(self, batch: ForwardBatch) -> "GpuOps":
        return GpuOps(self, batch)

    def table(self, function: OfPositions, device: torch.device) -> Tensor:
        """The function at every position. Some rotary embeddings read positions on the host, which a graph cannot."""
        if function not in self._tables:
            self._tables[function] = function(torch.arange(self._num_positions, device=device))
        return self._tables[function]


class GpuOps(TorchOps):
    _backend: GpuBackend

    def _add_and_normalize(self, update: Tensor | None, update_norm: Norm | None, norm: Norm) -> Tensor:
        # One epsilon serves both norms, because in every family that has both they are the same.
        update_weight = update_norm.weight if update_norm else None
        return rowwise.add_and_normalize(
            self._residual, update, update_weight, norm.weight, norm.epsilon, self._backend.dtype
        )

    def _gate(self, both: Tensor, activation: Activation) -> Tensor:
        return rowwise.gate(both, (activation.linear, activation.cubic))

    def _evaluate(self, function: OfPositions) -> Tensor:
        return self._backend.table(function, self._batch.positions.device)[self._batch.positions]

    def _rotate_and_write(self, query: Tensor, key: Tensor, value: Tensor | None, heads: Heads) -> Tensor:
        assert heads.rotary and value is not None
        _, pages, plan = self._batch.paged_layer(heads.index)
        cos, sin = self._backend.table(heads.rotary, pages.device).chunk(2, dim=1)
        query_norm, key_norm = heads.query_norm, heads.key_norm
        return rowwise.rotate_and_write(
            torch.cat([query, key, value], dim=1),
            self._batch.positions,
            torch.cat([cos, cos, sin, sin], dim=1),
            (query_norm.weight, key_norm.weight) if query_norm and key_norm else (None, None),
            query_norm.epsilon if query_norm else 0.0,
            cast(TritonAttention, plan).slots,
            pages,
        )
