"""Linear layers whose weights are laid out for the kernels."""

from typing import Any, Self

import torch
from msgspec import Struct
from torch import Tensor, nn
from torch.nn.functional import pad

from baton_worker.kernels.cpu import ops, target
from baton_worker.kernels.cpu.ops import LANES
from baton_worker.kernels.cpu.program import Cell, Program, bundle_for, operand_dtype


class Matrix(Struct, frozen=True):
    """A weight in strips, padded with zeros to whole strips and to an even depth."""

    data: Tensor
    depth: int
    num_strips: int

    @classmethod
    def pack(cls, weight: Tensor) -> Self:
        """From `[columns, depth]`. Values that bfloat16 holds exactly stay in it, which halves what a step reads."""
        narrow = weight.bfloat16()
        if weight.dtype == narrow.dtype or torch.equal(narrow.to(weight.dtype), weight):
            weight = narrow
        if weight.shape[1] % 2 or len(weight) % LANES:
            weight = pad(weight, (0, weight.shape[1] % 2, 0, -len(weight) % LANES))
        num_strips, depth = len(weight) // LANES, weight.shape[1]
        words = weight.contiguous().view(torch.int32).view(num_strips, LANES, -1)
        chunks = words.split(_chunk(depth) * weight.element_size() // 4, dim=2)
        data = torch.empty(words.numel(), dtype=torch.int32)
        for chunk, place in zip(chunks, data.split([chunk.numel() for chunk in chunks]), strict=True):
            place.view(num_strips, -1, LANES).copy_(chunk.transpose(1, 2))
        return cls(data.view(weight.dtype), depth, num_strips)

    def project(self, rows: Cell, source: Tensor, bias: Tensor | None, ending: int, result: Tensor) -> ops.Project:
        return ops.Project(
            rows,
            source,
            source.stride(0),
            self.data,
            self.data.dtype == torch.bfloat16,
            self.depth,
            _chunk(self.depth),
            self.num_strips,
            bias,
            ending,
            result,
            result.stride(0),
        )


class PackedLinear(nn.Module):
    """Stands in for `nn.Linear` in inference, in the dtype of `weight`: float32 or bfloat16."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.out_features, self.in_features = weight.shape
        self.weight = weight.new_empty(0)  # models ask it for their dtype and device
        self._multiply = (_OneDnnProduct if prefers_onednn(weight.dtype) else _StripProduct)(
            weight.detach(), None if bias is None else bias.detach()
        )

    def forward(self, source: Tensor) -> Tensor:
        if source.shape[-1] != self.in_features:
            raise ValueError(f"This layer takes {self.in_features} features, not {source.shape[-1]}.")
        result = self._multiply(source.reshape(-1, self.in_features))
        return result.to(source.dtype).view(*source.shape[:-1], self.out_features)


def prefers_onednn(dtype: torch.dtype) -> bool:
    """oneDNN drives Intel's matrix unit, which is several times as fast as the vector units that the kernels use."""
    return dtype == torch.bfloat16 and target.host().has("amx-bf16")


class _StripProduct:
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self._bundle = bundle_for(weight.dtype)
        self._matrix = Matrix.pack(weight)
        self._columns = len(weight)
        self._bias = None if bias is None else pad(bias.float(), (0, -len(bias) % LANES))

    def __call__(self, source: Tensor) -> Tensor:
        matrix = self._matrix
        source = source.to(operand_dtype(self._bundle)).contiguous()
        if source.shape[1] < matrix.depth:
            source = pad(source, (0, 1))
        result = torch.empty(len(source), matrix.num_strips * LANES, dtype=torch.float32)
        rows = Cell(ops.Rows(len(source)))
        Program(self._bundle, [matrix.project(rows, source, self._bias, ops.STORE, result)]).run()
        return result[:, : self._columns].contiguous()


class _OneDnnProduct:
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self._weight: Any = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), 32)  # a typical batch's rows
        self._bias = bias

    def __call__(self, source: Tensor) -> Tensor:
        result: Tensor = torch.ops.mkldnn._linear_pointwise(source, self._weight, self._bias, "none", [], "")
        return result


def _chunk(depth: int) -> int:
    """An even share of the depth, short enough for a tile's strips to stay in the first-level cache."""
    num_chunks = -(-depth // (320 if target.host().wide else 768))
    return -(-depth // (2 * num_chunks)) * 2
