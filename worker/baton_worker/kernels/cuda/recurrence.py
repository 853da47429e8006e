"""Launches the kernels of recurrent layers, which update their states in place in the pool."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from triton import next_power_of_2

from baton_shared.arithmetic import ceil_div
from baton_worker.kernels.cuda.source import recurrence as source
from baton_worker.kernels.paged import StateSpans

_TILE_TOKENS = 16  # of a convolution
MAX_TAPS = _TILE_TOKENS + 1
MAX_KEY_SIZE = 256
_CONVOLVED_COLUMNS = 512
_SCANNED_COLUMNS = 32
_CHUNK_LEVELS = 4  # A scan takes a prompt in chunks of 16 tokens. Longer chunks spill registers.


class TritonRecurrence:
    """The plan of one batch, for all recurrent layers. An `offset` is a state's place in a block, in bytes.

    Tensors of tokens are `[num_tokens, width]`, and may be a range of a wider tensor's columns.
    """

    def __init__(self, spans: StateSpans, pool: Tensor) -> None:
        def on_device(values: NDArray[np.integer]) -> Tensor:
            return torch.tensor(values, dtype=torch.int32, device=pool.device)

        lengths = np.diff(spans.offsets)
        self._pool = pool.view(torch.float32)
        self._fields = on_device(_fields(spans, len(lengths)))
        self._blocks = on_device(np.ascontiguousarray(spans.blocks))
        self._sizes = spans.blocks.shape[1], self._pool.stride(0)

        counts = ceil_div(lengths, _TILE_TOKENS)
        owners = np.repeat(np.arange(len(lengths)), counts)
        skipped = (np.arange(len(owners)) - (counts.cumsum() - counts)[owners]) * _TILE_TOKENS
        self._tiles = on_device(np.stack([owners, skipped], axis=1))
        self._scans = [
            (on_device(np.flatnonzero(is_member)), levels)
            for is_member, levels in ((lengths == 1, 0), (lengths > 1, _CHUNK_LEVELS))
            if is_member.any()
        ]

    def refill(self, spans: StateSpans, num_real: int) -> None:
        """As `TritonAttention.refill`. The spans after the first `num_real` neither read nor write a state."""
        self._fields.copy_(torch.from_numpy(_fields(spans, num_real)))
        self._blocks.copy_(torch.from_numpy(spans.blocks))

    def convolve(self, offset: int, rows: Tensor, weight: Tensor, bias: Tensor | None, has_silu: bool) -> Tensor:
        """`weight` is `[num_taps, width]`, for the oldest token first."""
        output, (num_taps, width) = rows.new_empty(rows.shape), weight.shape
        source.convolve[len(self._tiles), ceil_div(width, _CONVOLVED_COLUMNS)](
            *(rows, weight, bias, output, self._tiles, *self._states(offset), rows.stride(0), *self._sizes),
            *(num_taps, width, has_silu, next_power_of_2(num_taps), _TILE_TOKENS, _CONVOLVED_COLUMNS),
        )
        return output

    def scan(
        self,
        offset: int,
        inputs: Tensor,
        step: Tensor,
        strength: Tensor | None,
        *,
        state_shape: tuple[int, ...],
        num_key_heads: int,
        decay_rate: Tensor,
        step_bias: Tensor,
        skip: Tensor | None,
    ) -> Tensor:
        """The gated delta rule if there is a `strength`, and otherwise Mamba-2."""
        num_heads, key_size, value_size = state_shape
        output = inputs.new_empty(len(inputs), num_heads * value_size)
        strides = inputs.stride(0), step.stride(0), 0 if strength is None else strength.stride(0)
        for members, levels in self._scans:
            source.scan[ceil_div(value_size, _SCANNED_COLUMNS), num_heads, len(members)](
                *(inputs, step, strength, decay_rate, step_bias, skip, output, members, *self._states(offset)),
                *(*strides, *self._sizes, num_key_heads, *state_shape),
                KEY_WIDTH=max(16, next_power_of_2(key_size)),
                COLUMNS=_SCANNED_COLUMNS,
                LEVELS=levels,
                num_warps=8 if levels else 4,
                num_stages=2 if levels and inputs.itemsize == 2 else 1,
            )
        return output

    def _states(self, offset: int) -> tuple[Tensor, Tensor, Tensor, int]:
        return self._fields, self._blocks, self._pool, offset // self._pool.itemsize


def _fields(spans: StateSpans, num_real: int) -> NDArray[np.int32]:
    is_real = np.arange(len(spans.starts)) < num_real
    fields = spans.offsets[:-1], np.diff(spans.offsets), is_real & (spans.starts > 0), is_real
    return np.stack(fields, axis=1, dtype=np.int32)
