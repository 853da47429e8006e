"""A list of ops, laid out in memory and run in one call."""

import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from baton_worker.kernels.cpu import ops, target
from baton_worker.kernels.cpu.library import entry_point
from baton_worker.kernels.cpu.target import Bundle
from baton_worker.kernels.cpu.threads import run_on_threads

DTYPES = (torch.float32, torch.bfloat16)

_LAYOUTS = {
    kind: struct.Struct("".join("d" if field is float else "q" for field in kind.__annotations__.values()))
    for kind in (*ops.KINDS, ops.Rows, ops.Batch)
}


def bundle_for(dtype: torch.dtype) -> Bundle:
    if dtype not in DTYPES:
        raise ValueError(f"The CPU kernels take float32 and bfloat16, not {dtype}.")
    return Bundle(target.host(), "float32" if dtype == torch.float32 else "bfloat16")


def operand_dtype(bundle: Bundle) -> torch.dtype:
    return torch.bfloat16 if bundle.narrow_operands else torch.float32


class Cell:
    """A place that ops point to, for what changes between runs."""

    def __init__(self, value: ops.Rows | ops.Batch | None = None) -> None:
        self.words = np.zeros(ops.ROW_WORDS, np.int64)
        if value is not None:
            self.set(value)

    def set(self, value: ops.Rows | ops.Batch) -> None:
        self._value = value  # keeps alive what the words point to
        _pack(value, self.words)


class Program:
    """Each op begins when the one before it is done. Nothing checks bounds: the ops' shapes must be true."""

    def __init__(self, bundle: Bundle, steps: Sequence[ops.Op]) -> None:
        self._entry_point = entry_point(bundle)
        self._steps = steps  # keeps alive what the words point to
        self._memory = torch.zeros(1 + len(steps), ops.ROW_WORDS, dtype=torch.int64)  # torch aligns to cache lines
        self._words = self._memory.numpy()
        for row, step in zip(self._words[1:], steps, strict=True):
            row[ops.KIND] = ops.KINDS.index(type(step))
            _pack(step, row[ops.FIELDS :])

    def run(self) -> None:
        num_threads = torch.get_num_threads()
        self._words[:, : ops.DONE + 1] = 0
        self._words[0, :2] = len(self._steps), num_threads
        run_on_threads(self._entry_point, self._memory.data_ptr(), num_threads)


def _pack(fields: ops.Op | ops.Rows | ops.Batch, words: Any) -> None:
    _LAYOUTS[type(fields)].pack_into(words, 0, *map(_word, fields))


def _word(field: Any) -> Any:
    if isinstance(field, int | float):
        return field
    if isinstance(field, Tensor):
        return field.data_ptr()
    if field is None:
        return 0
    return (field.words if isinstance(field, Cell) else field).ctypes.data
