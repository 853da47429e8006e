"""A linear layer for the general path."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from baton_worker.kernels.cpu import ops, target
from baton_worker.kernels.cpu.matrix import Matrix
from baton_worker.kernels.cpu.program import Cell, Program, bundle_for, operand_dtype
from baton_worker.kernels.torch_private import onednn_product


class PackedLinear(nn.Module):
    """Stands in for `nn.Linear` in inference, in the dtype of `weight`: float32 or bfloat16."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.out_features, self.in_features = weight.shape
        self.weight = weight.new_empty(0)  # an empty stand-in, because models read their dtype and device from it
        self._multiply = (onednn_product if prefers_onednn(weight.dtype) else _strip_product)(weight, bias)

    def forward(self, source: Tensor) -> Tensor:
        if source.shape[-1] != self.in_features:
            raise ValueError(f"This layer takes {self.in_features} features, not {source.shape[-1]}.")
        result = self._multiply(source.reshape(-1, self.in_features))
        return result.to(source.dtype).view(*source.shape[:-1], self.out_features)


def prefers_onednn(dtype: torch.dtype) -> bool:
    """Whether to multiply with oneDNN, which can use Intel's AMX. AMX peaks several times above the vector units."""
    return dtype == torch.bfloat16 and target.host().has("amx-bf16")


def _strip_product(weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
    bundle, matrix, rows = bundle_for(weight.dtype), Matrix.pack(weight, bias), Cell()
    operands = operand_dtype(bundle)
    source_like, result_like = torch.empty(1, matrix.depth, dtype=operands), matrix.new_result(1)
    program = Program(bundle, [matrix.project(rows, source_like, ops.STORE, result_like)])

    def multiply(source: Tensor) -> Tensor:
        num_rows, depth = source.shape
        source = (nn.functional.pad(source, (0, 1)) if depth % 2 else source).to(operands).contiguous()
        result = matrix.new_result(num_rows)
        rows.set(ops.Rows(num_rows))
        program.point(0, source=source, target=result)
        program.run()
        return result.contiguous()

    return multiply
