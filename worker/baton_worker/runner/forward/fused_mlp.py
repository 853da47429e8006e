"""Gated MLPs on the general path, each as one call of the CPU kernels."""

import torch
from torch import Tensor, nn

from baton_worker.kernels.cpu import ops
from baton_worker.kernels.cpu.program import Cell, Program, bundle_for, operand_dtype
from baton_worker.runner.forward.decoder import Mlp, read_mlp
from baton_worker.runner.forward.fused_cpu import pack_linears, suits_kernels


def fuse_mlps(parent: nn.Module) -> None:
    for name, child in parent.named_children():
        mlp = read_mlp(child)
        if mlp is None:
            fuse_mlps(child)
        elif suits_kernels(mlp.out_projection):
            setattr(parent, name, FusedMlp(mlp))


class FusedMlp(nn.Module):
    def __init__(self, mlp: Mlp) -> None:
        super().__init__()
        bundle = bundle_for(mlp.out_projection.weight.dtype)
        self._gate_up, self._down = pack_linears(*mlp.in_projections, gated=True), pack_linears(mlp.out_projection)
        self._operands, self._rows = operand_dtype(bundle), Cell()
        source, gated = (torch.empty(1, matrix.depth, dtype=self._operands) for matrix in (self._gate_up, self._down))
        steps = [
            self._gate_up.project(self._rows, source, ops.GATE, gated, mlp.activation),
            self._down.project(self._rows, gated, ops.STORE, self._down.new_result(1)),
        ]
        self._program = Program(bundle, steps)

    def forward(self, hidden: Tensor) -> Tensor:
        source = hidden.reshape(-1, self._gate_up.depth).to(self._operands).contiguous()
        gated, result = source.new_empty(len(source), self._down.depth), self._down.new_result(len(source))
        self._rows.set(ops.Rows(len(source)))
        self._program.point(0, source=source, target=gated)
        self._program.point(1, source=gated, target=result)
        self._program.run()
        return result.to(hidden.dtype).view(*hidden.shape[:-1], self._down.num_columns)
