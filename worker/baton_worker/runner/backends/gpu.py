"""The decoder's ops on a GPU: torch's dense matrix products, and Triton kernels for everything else.

No op waits for the GPU, so a CUDA graph can capture a whole step.
"""

from typing import cast

import torch
from msgspec import Struct, structs
from torch import Tensor

from baton_worker.kernels.cuda import experts, rowwise
from baton_worker.kernels.cuda.attention import TritonAttention
from baton_worker.kernels.cuda.recurrence import MAX_KEY_SIZE, MAX_TAPS, TritonRecurrence
from baton_worker.runner.backends.reference import TorchBackend, TorchOps
from baton_worker.runner.decoder.interface import FactorFunction, Linear, NotFusableError, Weights
from baton_worker.runner.decoder.specs import Activation, Convolution, Heads, Norm, OfPositions, Recurrence, Routing
from baton_worker.runner.forward.batch import ForwardBatch
from baton_worker.runner.loading.deferred import DeferredTensor


class AlternatingStack(Struct, frozen=True):
    """Experts whose outputs alternate between gates and ups, as in gpt-oss. The kernel reads them in that order.

    The start-up check also runs the decoder on torch's ops. For those, this reads like `Weights` with two halves.
    """

    gates: Weights
    ups: Weights
    whole: experts.Stack

    @property
    def weight(self) -> Tensor:
        gates, ups = self.gates.weight, self.ups.weight
        return DeferredTensor([gates, ups], 1, gates.dtype, gates.device)

    @property
    def bias(self) -> Tensor | None:
        gates, ups = self.gates.bias, self.ups.bias
        return None if gates is None or ups is None else torch.cat([gates, ups], dim=1)


class GpuBackend(TorchBackend):
    def __init__(self, dtype: torch.dtype, num_positions: int, *, is_sharded: bool) -> None:
        super().__init__(dtype, is_sharded=is_sharded)
        self._num_positions = num_positions
        self._tables: dict[OfPositions, Tensor] = {}

    def linear(self, *parts: Weights, gated: bool = False) -> Linear:
        """Experts stay where the model has them. They are most of its weights, and a second copy would not fit."""
        if gated and len(parts) == 2 and parts[0].weight.ndim == 3 and (whole := _alternating(*parts)):
            return AlternatingStack(parts[0], parts[1], whole)
        return super().linear(*parts, gated=gated)

    def check_recurrent(self, convolution: Convolution, recurrence: Recurrence | None) -> None:
        if len(convolution.weight) > MAX_TAPS:
            raise NotFusableError(f"the GPU kernels take convolutions over at most {MAX_TAPS} tokens")
        if recurrence and recurrence.key_size > MAX_KEY_SIZE:
            raise NotFusableError(f"the GPU kernels take recurrent keys of at most {MAX_KEY_SIZE} numbers")

    def ops(self, batch: ForwardBatch) -> "GpuOps":
        return GpuOps(self, batch)

    def table(self, function: OfPositions, device: torch.device) -> Tensor:
        """The function at every position. Some rotary embeddings read positions on the host, which a graph cannot."""
        if function not in self._tables:
            self._tables[function] = function(torch.arange(self._num_positions, device=device)).contiguous()
        return self._tables[function]


class GpuOps(TorchOps):
    _backend: GpuBackend

    def add_experts(
        self, source: Tensor, choices: Tensor, weights: Tensor, gate_up: Linear, down: Linear, activation: Activation
    ) -> None:
        first = gate_up.whole if isinstance(gate_up, AlternatingStack) else _stack(gate_up, has_halves=True)
        self._add(experts.mix(source, choices, weights, first, _stack(down), _gate(activation)))

    def project_heads(self, source: Tensor, stack: Linear) -> Tensor:
        weight = cast(Weights, stack).weight
        result = source.new_empty(len(source), *weight.shape[:2])
        torch.bmm(source.unflatten(1, (len(weight), -1)).transpose(0, 1), weight.mT, out=result.transpose(0, 1))
        return result.flatten(1)

    def normalize(self, source: Tensor, norm: Norm) -> None:
        rowwise.normalize(source, norm.weight, norm.epsilon, norm.group_size or source.shape[1])

    def multiply(self, source: Tensor, factor: Tensor, function: FactorFunction = "as is") -> Tensor:
        return rowwise.multiply(source, factor, function)

    def route(self, logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
        return experts.route(logits, **structs.asdict(routing))

    def convolve(self, source: Tensor, convolution: Convolution) -> Tensor:
        offset = self._batch.store.layout.state_offsets(convolution.index)[0]
        plan = self._recurrent_plan()
        return plan.convolve(offset, source, convolution.weight, convolution.bias, convolution.has_silu)

    def scan(self, inputs: Tensor, step: Tensor, strength: Tensor | None, recurrence: Recurrence) -> Tensor:
        return self._recurrent_plan().scan(
            self._batch.store.layout.state_offsets(recurrence.index)[1],
            inputs,
            step,
            strength,
            state_shape=recurrence.state_shape,
            num_key_heads=recurrence.num_key_heads,
            decay_rate=recurrence.decay_rate,
            step_bias=recurrence.step_bias,
            skip=recurrence.skip,
        )

    def _recurrent_plan(self) -> TritonRecurrence:
        batch = self._batch
        assert batch.states
        batch.recurrent_plan = batch.recurrent_plan or TritonRecurrence(batch.states, batch.store.pool)
        return batch.recurrent_plan

    def _add_and_normalize(self, update: Tensor | None, update_norm: Norm | None, norm: Norm) -> Tensor:
        # One epsilon serves both norms, because in every family that has both they are the same.
        update_weight = update_norm.weight if update_norm else None
        return rowwise.add_and_normalize(
            self._residual, update, update_weight, norm.weight, norm.epsilon, self._backend.dtype
        )

    def _gate(self, both: Tensor, activation: Activation) -> Tensor:
        return rowwise.gate(both, _gate(activation))

    def _evaluate(self, function: OfPositions) -> Tensor:
        return self._backend.table(function, self._batch.positions.device)[self._batch.positions]

    def _rotate_and_write(self, query: Tensor, key: Tensor, value: Tensor | None, heads: Heads) -> Tensor:
        _, pages, plan = self._batch.paged_layer(heads.index)
        return rowwise.rotate_and_write(
            query,
            key,
            value,
            cast(TritonAttention, plan).slots,
            pages,
            rotary=(self._batch.positions, self._backend.table(heads.rotary, pages.device)) if heads.rotary else None,
            query_norm=(heads.query_norm.weight, heads.query_norm.epsilon) if heads.query_norm else None,
            key_norm=(heads.key_norm.weight, heads.key_norm.epsilon) if heads.key_norm else None,
        )


def _alternating(gates: Weights, ups: Weights) -> experts.Stack | None:
    """If these are the even and the odd outputs of one stack, a view of that whole stack."""
    even, odd = gates.weight, ups.weight
    (num_experts, num_outputs, num_inputs), (expert_stride, pair_stride, input_stride) = even.shape, even.stride()
    if odd.stride() != even.stride() or 2 * (odd.data_ptr() - even.data_ptr()) != pair_stride * even.itemsize:
        return None
    whole = even.as_strided((num_experts, 2 * num_outputs, num_inputs), (expert_stride, pair_stride // 2, input_stride))
    if gates.bias is None or ups.bias is None:
        return experts.Stack(whole, None)
    return experts.Stack(whole, torch.stack([gates.bias, ups.bias], dim=2).flatten(1))


def _stack(linear: Linear, *, has_halves: bool = False) -> experts.Stack:
    weight, bias = structs.astuple(cast(Weights, linear))
    return experts.Stack(weight, None if bias is None else bias.contiguous(), has_halves)


def _gate(activation: Activation) -> rowwise.Gate:
    return rowwise.Gate(*map(float, structs.astuple(activation)))
