"""The memory that a recorded CPU program reads and writes: its activations, and what describes the current step."""

from collections import Counter

import numpy as np
import torch
from torch import Tensor

from baton_worker.kernels.cpu import ops
from baton_worker.kernels.cpu.attention import plan_batch, with_partials
from baton_worker.kernels.cpu.ops import LANES
from baton_worker.kernels.cpu.program import Cell
from baton_worker.runner.backends.cpu_selection import RecordedSelection
from baton_worker.runner.decoder.interface import OfBatch
from baton_worker.runner.decoder.specs import OfPositions
from baton_worker.runner.forward.batch import ForwardBatch
from baton_worker.runner.kv.store import BlockStore


class Buffers:
    """Activations for up to `capacity` tokens. All layers use the same buffers, which so stay in the CPU's cache."""

    def __init__(self, capacity: int, operands: torch.dtype) -> None:
        self.capacity = capacity
        self.operands = operands  # The dtype that the left side of a product must have.
        self._buffers: dict[object, Tensor] = {}
        self._num_taken: Counter[object] = Counter()

    def residual(self, width: int, *, is_wanted_only: bool = False) -> Tensor:
        return self._get(("residual", is_wanted_only), self.capacity, _padded(width), torch.float32)[:, :width]

    def take(self, width: int, dtype: torch.dtype = torch.float32, rows_per_token: int = 1) -> Tensor:
        """A buffer that nothing else has taken since the last `release`."""
        return self.take_packed(_padded(width), dtype, rows_per_token)[:, :width]

    def take_packed(self, width: int, dtype: torch.dtype, rows_per_token: int = 1) -> Tensor:
        """The same, with no gaps between its rows."""
        shape = self.capacity * rows_per_token, width, dtype
        self._num_taken[shape] += 1
        return self._get(self._num_taken[shape], *shape)

    def release(self) -> None:
        self._num_taken.clear()

    def _get(self, name: object, num_rows: int, width: int, dtype: torch.dtype) -> Tensor:
        if (key := (name, num_rows, width, dtype)) not in self._buffers:
            self._buffers[key] = torch.zeros(num_rows, width, dtype=dtype)
        return self._buffers[key]


def _padded(width: int) -> int:
    """Rows that lie a power of two apart would compete for the same set of the CPU's cache."""
    return width + -width % LANES + 2 * LANES


class StepInputs:
    """Where a program finds the current step. Ops ask for these places as they are recorded, and `fill` sets them."""

    def __init__(self, buffers: Buffers, store: BlockStore | None) -> None:
        self.buffers = buffers
        self.store = store
        self.rows, self.wanted_rows = Cell(), Cell()
        self.wanted = np.zeros(buffers.capacity, np.int32)
        self.selection: RecordedSelection | None = None
        self._token_ids: tuple[np.ndarray, int] | None = None
        self._states: Cell | None = None
        self._of_positions: dict[OfPositions, Tensor] = {}
        self._of_batch: dict[OfBatch, Tensor] = {}
        # By a layer's kind and column, its number of heads and value size, and whether only the wanted rows attend.
        self._attention: dict[tuple[tuple[int, int], int, int, bool], tuple[Cell, Tensor]] = {}

    def is_for(self, buffers: Buffers, batch: ForwardBatch | None) -> bool:
        return self.buffers is buffers and (batch is None or self.store is batch.store)

    def token_ids(self, vocab_size: int) -> np.ndarray:
        self._token_ids = np.zeros(self.buffers.capacity, np.int32), vocab_size
        return self._token_ids[0]

    def states(self) -> Cell:
        self._states = self._states or Cell()
        return self._states

    def of_positions(self, function: OfPositions) -> Tensor:
        if function not in self._of_positions:
            self._of_positions[function] = function(torch.zeros(self.buffers.capacity, dtype=torch.int64))
        return self._of_positions[function]

    def of_batch(self, function: OfBatch, width: int) -> Tensor:
        return self._of_batch.setdefault(function, torch.zeros(self.buffers.capacity, _padded(width))[:, :width])

    def attention(self, index: int, num_heads: int, value_size: int, *, is_wanted_only: bool) -> tuple[Cell, Tensor]:
        """The attention batch and the pages of the attention layer with this index."""
        assert self.store
        place, pages = self.store.layout.attention[index], self.store.layer_pages[index]
        key = (place.kind, place.column), num_heads, value_size, is_wanted_only
        return self._attention.setdefault(key, (Cell(), pages))[0], pages

    def fill(self, num_tokens: int, batch: ForwardBatch | None, wanted: list[int] | None) -> None:
        """`wanted` has the rows whose logits are needed, in ascending order."""
        self.rows.set(ops.Rows(num_tokens))
        if batch is None:
            return
        if wanted is not None:
            self.wanted_rows.set(ops.Rows(len(wanted)))
            self.wanted[: len(wanted)] = wanted
        if self._token_ids:
            (buffer, vocab_size), token_ids = self._token_ids, batch.token_ids.tolist()
            if not 0 <= min(token_ids) <= max(token_ids) < vocab_size:
                raise IndexError(f"A token id is outside the embedding's {vocab_size}.")
            buffer[:num_tokens] = token_ids
        for function, values in self._of_positions.items():
            values[:num_tokens] = function(batch.positions)
        for of_batch, values in self._of_batch.items():
            values[:num_tokens] = of_batch(batch)
        if self._states and (spans := batch.states):
            pool, (num_spans, num_pages) = batch.store.pool, spans.blocks.shape
            page_size = pool.stride(0) // torch.float32.itemsize
            self._states.set(
                ops.StateBatch(num_spans, spans.offsets, spans.starts, spans.blocks, num_pages, pool, page_size)
            )
        if self.selection:
            self.selection.plan(batch, wanted)
        self._plan_attention(batch, None if wanted is None or len(wanted) == num_tokens else wanted)

    def _plan_attention(self, batch: ForwardBatch, wanted: list[int] | None) -> None:
        """If every row is wanted, as when all sequences are generating, the last layer shares the others' plan."""
        plans: dict[object, ops.AttentionBatch] = {}
        for (column, num_heads, value_size, is_wanted_only), (cell, pages) in self._attention.items():
            queries = wanted if is_wanted_only else None
            if (key := (column, num_heads, value_size, queries is None)) not in plans:
                plans[key] = with_partials(plan_batch(batch.spans[column], pages, queries), num_heads, value_size)
            cell.set(plans[key])
