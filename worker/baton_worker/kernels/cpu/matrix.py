"""A linear layer's weight, laid out for the kernels."""

from typing import Any, Self

import numpy as np
import torch
import xxhash
from msgspec import Struct
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from baton_shared.arithmetic import ceil_div
from baton_worker.kernels.cpu import ops, target
from baton_worker.kernels.cpu.disk import cached_bytes
from baton_worker.kernels.cpu.ops import LANES
from baton_worker.kernels.cpu.program import Cell

_FORMAT = 2
_MIN_SHARED_BYTES = 1 << 18


class Matrix(Struct, frozen=True):
    """A weight stored as strips (see `ops`). It is padded with zeros to whole strips and to an even depth."""

    strips: Tensor
    bias: Tensor | None  # float32
    num_columns: int
    depth: int
    chunk: int
    num_matrices: int  # more than 1 for a stack

    @classmethod
    def pack(cls, weight: Tensor, bias: Tensor | None, *, gated: bool = False) -> Self:
        """Pack a weight of shape `[columns, depth]`, or a stack of them.

        If bfloat16 holds all its values exactly, it is stored as bfloat16. That halves the bytes that a step reads.
        With `gated`, the first half of the columns are an MLP's gates and the second half its ups. Their strips then
        alternate, so that the kernel computes each gate next to the value that it multiplies.
        """
        num_columns = weight.shape[-2]
        weight = _narrowed(weight.detach().contiguous().view(-1, *weight.shape[-2:]))
        if weight.shape[2] % 2 or num_columns % LANES:
            weight = pad(weight, (0, weight.shape[2] % 2, 0, -num_columns % LANES))
        if bias is not None:
            bias = pad(bias.detach().float(), (0, -num_columns % LANES))
            bias = _in_strip_order(bias.view(len(weight), -1), gated).contiguous()
        depth = weight.shape[2]
        # The depth is cut into equal chunks, short enough that a tile's strips stay in the L1 cache.
        num_chunks = ceil_div(depth, 320 if target.host().wide else 768)
        chunk = ceil_div(depth, 2 * num_chunks) * 2
        strips = (_to_strips if weight.nbytes < _MIN_SHARED_BYTES else _to_shared_strips)(weight, chunk, gated)
        return cls(strips, bias, num_columns, depth, chunk, len(weight))

    @property
    def num_strips(self) -> int:
        return ceil_div(self.num_columns, LANES)

    def project(self, rows: Cell, source: Tensor, ending: int, result: Tensor, **options: Any) -> ops.Project:
        """`options` are the op's fields that have a default."""
        op = ops.Project(rows, *self._fields(), source, source.stride(0), self.bias, ending, result, result.stride(0))
        return op._replace(**options)

    def look_up(self, rows: Cell, columns: NDArray[np.int32], scale: float, result: Tensor) -> ops.LookUp:
        """An op that uses the weight as an embedding, so that a head tied to the embedding is stored only once."""
        return ops.LookUp(rows, *self._fields(), columns, scale, result, result.stride(0))

    def new_result(self, num_rows: int) -> Tensor:
        """Allocate a result for `project`. The returned view leaves out the padded columns."""
        result = torch.empty(num_rows, self.num_strips * LANES, dtype=torch.float32)
        return result[:, : self.num_columns] if self.num_columns % LANES else result

    def _fields(self) -> tuple[Tensor, int, int, int, int]:
        return self.strips, self.strips.dtype == torch.bfloat16, self.depth, self.chunk, self.num_strips


def _narrowed(weight: Tensor) -> Tensor:
    if weight.dtype == torch.float32 and not weight.numpy().view("<u2")[..., ::2].any():
        return weight.bfloat16()
    return weight


def _in_strip_order(stack: Tensor, gated: bool) -> Tensor:
    """View `[num_matrices, columns, ...]` as `[num_matrices, count, 2, 16, ...]` if `gated`, or else with 1 for 2."""
    return torch.unflatten(stack, 1, (1 + gated, -1, LANES)).transpose(1, 2)


def _to_strips(weight: Tensor, chunk: int, gated: bool) -> Tensor:
    words = _in_strip_order(weight.view(torch.int32), gated)
    parts = words.split(chunk * weight.element_size() // 4, dim=-1)
    strips = torch.empty(len(weight), words[0].numel(), dtype=torch.int32)
    for part, place in zip(parts, strips.split([part[0].numel() for part in parts], dim=1), strict=True):
        place.view(part.mT.shape).copy_(part.mT)
    return strips.flatten().view(weight.dtype)


def _to_shared_strips(weight: Tensor, chunk: int, gated: bool) -> Tensor:
    """Like `_to_strips`, but mapped from a file that is named by its content, so a host's workers share one copy."""
    digest = xxhash.xxh3_128(f"{_FORMAT} {weight.dtype} {weight.shape} {chunk} {gated}".encode())
    digest.update(weight.view(torch.uint8).numpy().data)
    name = f"matrices/{digest.hexdigest()}"
    content = cached_bytes(name, lambda: _to_strips(weight, chunk, gated).view(torch.uint8).numpy().data)
    return torch.frombuffer(content, dtype=weight.dtype)
