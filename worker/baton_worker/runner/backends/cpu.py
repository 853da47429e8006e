"""The decoder on the CPU kernels. A walk is recorded once as a list of kernel ops, which runs without Python."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from baton_worker.kernels.cpu.matrix import Matrix
from baton_worker.kernels.cpu.ops import LANES, MAX_EXPERTS, MAX_STATE_SIZE
from baton_worker.kernels.cpu.program import Program, bundle_for, operand_dtype
from baton_worker.runner.backends.cpu_buffers import Buffers, StepInputs
from baton_worker.runner.backends.cpu_streams import RecordedOps
from baton_worker.runner.decoder.interface import CompiledPart, Linear, NotFusableError, Ops, Part, Weights
from baton_worker.runner.decoder.specs import Convolution, Recurrence
from baton_worker.runner.forward.batch import Forward, ForwardBatch


class CpuBackend:
    """A `Backend` for float32 or bfloat16. Either way, the residual stream, the states and all sums are float32."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.bundle = bundle_for(dtype)
        self._dtype = dtype
        self._buffers = Buffers(0, operand_dtype(self.bundle))

    def linear(self, *parts: Weights, gated: bool = False) -> Linear:
        *stack, _, num_inputs = parts[0].weight.shape
        num_outputs = sum(part.weight.shape[-2] for part in parts)
        _require_whole_vectors(num_inputs, num_outputs // 2 if gated else num_outputs if stack else 0)
        if stack and stack[0] > MAX_EXPERTS:
            raise NotFusableError(f"the CPU kernels take at most {MAX_EXPERTS} experts")
        joined = Weights.join(parts)
        return Matrix.pack(joined.weight.to(self._dtype), joined.bias, gated=gated)

    def check_recurrent(self, convolution: Convolution, recurrence: Recurrence | None) -> None:
        _require_whole_vectors(convolution.weight.shape[1])
        if recurrence:
            _require_whole_vectors(recurrence.key_size, recurrence.value_size)
            if recurrence.key_size * recurrence.value_size > MAX_STATE_SIZE:
                raise NotFusableError(
                    f"the CPU kernels take recurrent states of at most {MAX_STATE_SIZE} numbers a head"
                )

    def compile(self, walk: Callable[[Ops], Tensor]) -> Forward:
        return RecordedForward(self, walk)

    def compile_part(self, part: Part) -> CompiledPart:
        return _RecordedPart(self, part)

    def buffers_for(self, num_tokens: int) -> Buffers:
        """All of a backend's programs share these. When they are outgrown, each program is recorded again."""
        if num_tokens > self._buffers.capacity:
            self._buffers = Buffers(1 << (num_tokens - 1).bit_length(), self._buffers.operands)
        return self._buffers


class RecordedForward:
    def __init__(self, backend: CpuBackend, walk: Callable[[Ops], Tensor]) -> None:
        self._backend = backend
        self._walk = walk
        self._ops: RecordedOps | None = None
        self._program: Program

    def __call__(self, batch: ForwardBatch) -> Tensor:
        buffers = self._backend.buffers_for(len(batch.token_ids))
        if self._ops is None or not self._ops.step.is_for(buffers, batch):
            self._ops = RecordedOps(StepInputs(buffers, batch.store))
            self._walk(self._ops)
            self._program = Program(self._backend.bundle, self._ops.recorded)
        wanted = batch.wanted.tolist()
        rows = sorted(set(wanted))
        self._ops.step.fill(len(batch.token_ids), batch, rows)
        logits = self._ops.head.new_result(len(rows))
        self._program.point(-1, target=logits)
        self._program.run()
        if softcap := self._ops.softcap:
            logits.div_(softcap).tanh_().mul_(softcap)
        return logits.contiguous() if rows == wanted else logits[np.searchsorted(rows, wanted)]


class _RecordedPart:
    def __init__(self, backend: CpuBackend, part: Part) -> None:
        self._backend = backend
        self._part = part
        self._ops: RecordedOps | None = None
        self._inputs: list[Tensor] = []
        self._program: Program

    def __call__(self, batch: ForwardBatch | None, *inputs: Tensor) -> Tensor:
        source, *others = inputs
        num_tokens = len(source)
        buffers = self._backend.buffers_for(num_tokens)
        if self._ops is None or not self._ops.step.is_for(buffers, batch):
            self._ops = RecordedOps(StepInputs(buffers, batch.store if batch else None))
            self._ops.residual = buffers.residual(source.shape[1])
            buffers.release()
            self._inputs = [buffers.take(source.shape[1], buffers.operands)]
            self._inputs += [
                buffers.take_packed(each.shape[1], torch.float32 if each.is_floating_point() else torch.int32)
                for each in others
            ]
            self._part(self._ops, *self._inputs)
            self._program = Program(self._backend.bundle, self._ops.recorded)
        self._ops.step.fill(num_tokens, batch, None)
        for buffer, given in zip(self._inputs, inputs, strict=True):
            buffer[:num_tokens] = given
        result = self._ops.residual[:num_tokens].zero_()
        self._program.run()
        return result.to(source.dtype, copy=True)


def _require_whole_vectors(*widths: int) -> None:
    if odd := [width for width in widths if width % LANES]:
        raise NotFusableError(f"the CPU kernels take widths that are multiples of {LANES}, and this model has {odd[0]}")
