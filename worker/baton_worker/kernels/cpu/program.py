"""A list of ops, laid out in memory and run in one call."""

import struct
from array import array
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from baton_worker.kernels.cpu import ops, target
from baton_worker.kernels.cpu.library import entry_point
from baton_worker.kernels.cpu.target import Bundle
from baton_worker.kernels.cpu.threads import run_on_threads

DTYPES = (torch.float32, torch.bfloat16)

_HEADER = struct.Struct("qqq")
_LAYOUTS = {
    kind: struct.Struct("".join("d" if field is float else "q" for field in kind.__annotations__.values()))
    for kind in (*ops.KINDS, ops.Rows, ops.AttentionBatch, ops.StateBatch)
}


def bundle_for(dtype: torch.dtype) -> Bundle:
    if dtype not in DTYPES:
        raise ValueError(f"The CPU kernels take float32 and bfloat16, not {dtype}.")
    return Bundle(target.host(), "float32" if dtype == torch.float32 else "bfloat16")


def operand_dtype(bundle: Bundle) -> torch.dtype:
    return torch.bfloat16 if bundle.narrow_operands else torch.float32


class Cell:
    """Memory for the values that change between runs of a program, such as the number of rows. Ops point to it."""

    def __init__(self) -> None:
        self.words = array("q", [0] * ops.ROW_WORDS)

    def set(self, value: ops.Rows | ops.AttentionBatch | ops.StateBatch | ops.Attend) -> None:
        self._value = value  # keeps alive what the words point to
        _LAYOUTS[type(value)].pack_into(self.words, 0, *map(_word, value))


class Program:
    """Runs its ops in order. The kernels check no bounds, so the shapes that the ops state must be right."""

    def __init__(self, bundle: Bundle, steps: Sequence[ops.Op]) -> None:
        self._entry_point = entry_point(bundle)
        self._steps = steps  # keeps alive what the words point to
        memory = torch.zeros(1 + len(steps), ops.ROW_WORDS, dtype=torch.int64)  # torch aligns to cache lines
        self._address, self._words = memory.data_ptr(), memory.numpy()
        self._rows = self._words[1:]
        self._counters = self._rows[:, : ops.DONE + 1]
        for row, step in zip(self._rows, steps, strict=True):
            row[ops.KIND] = ops.KINDS.index(type(step))
            _LAYOUTS[type(step)].pack_into(row[ops.FIELDS :].data, 0, *map(_word, step))

    def point(self, op: int, **tensors: Tensor) -> None:
        """Point an op at other tensors, which is much cheaper than a new program. The caller must keep them alive."""
        for name, tensor in tensors.items():
            self._rows[op, ops.FIELDS + self._steps[op]._fields.index(name)] = tensor.data_ptr()

    def run(self, first: int = 0, stop: int | None = None) -> None:
        num_threads = torch.get_num_threads()
        self._counters.fill(0)
        _HEADER.pack_into(self._words.data, 0, first, len(self._steps) if stop is None else stop, num_threads)
        run_on_threads(self._entry_point, self._address, num_threads)


def _word(field: Any) -> Any:
    if isinstance(field, int | float):
        return field
    if isinstance(field, Tensor):
        return field.data_ptr()
    if isinstance(field, array):
        return field.buffer_info()[0]
    if isinstance(field, Cell):
        return field.words.buffer_info()[0]
    return 0 if field is None else field.ctypes.data
