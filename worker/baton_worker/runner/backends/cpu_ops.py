"""Records the decoder's ops as ops of the CPU kernels."""

from typing import Any, cast

import torch
from msgspec.structs import asdict
from torch import Tensor

from baton_worker.kernels.cpu import ops
from baton_worker.kernels.cpu.attention import attend_ops, write_op
from baton_worker.kernels.cpu.matrix import Matrix
from baton_worker.kernels.cpu.program import Cell
from baton_worker.runner.backends.cpu_buffers import StepInputs
from baton_worker.runner.backends.cpu_selection import RecordedSelection
from baton_worker.runner.decoder.interface import FactorFunction, Linear, OfBatch
from baton_worker.runner.decoder.specs import (
    Activation,
    Convolution,
    Heads,
    Index,
    Norm,
    OfPositions,
    Recurrence,
    Routing,
)

_FUNCTIONS = {"as is": ops.AS_IS, "sigmoid": ops.SIGMOID, "silu": ops.SILU}


class SingleStreamOps:
    """These ops compute nothing. Each call appends to `recorded`, and returns the buffer that the op will fill.

    Norms of the residual stream, gates and attention give operands, since a product usually follows them. All other ops
    give float32. A conversion is recorded where an op is given the other type.
    """

    def __init__(self, step: StepInputs) -> None:
        self.step = step
        self.recorded: list[ops.Op] = []
        self.residual: Tensor
        self.head: Matrix
        self.softcap: float | None = None
        self._buffers = step.buffers
        self._operands = step.buffers.operands
        self._rows = step.rows
        self._is_in_last_mixer = False

    def embed(self, embedding: Linear, scale: float) -> None:
        matrix = cast(Matrix, embedding)
        self.residual = self._buffers.residual(matrix.depth)
        self.recorded.append(matrix.look_up(self._rows, self.step.token_ids(matrix.num_columns), scale, self.residual))

    def read(self, norm: Norm) -> Tensor:
        self._buffers.release()
        return self._normalize(self.residual, norm, ops.STORE, self._buffers.take(len(norm.weight), self._operands))

    def add_product(self, source: Tensor, linear: Linear, norm: Norm | None = None) -> None:
        source = self._as(source, self._operands)
        if self._is_in_last_mixer:
            source = self._keep_wanted_rows(source)
        if norm:
            self._normalize(self.project(source, linear), norm, ops.ADD, self.residual)
        else:
            self._project(source, linear, ops.ADD, self.residual)

    def add_experts(
        self, source: Tensor, choices: Tensor, weights: Tensor, gate_up: Linear, down: Linear, activation: Activation
    ) -> None:
        num_experts, top_k, take = cast(Matrix, down).num_matrices, choices.shape[1], self._buffers.take
        slots = Cell()
        slot_rows, slot_weights = (self._buffers.take_packed(top_k, dtype) for dtype in (torch.int32, torch.float32))
        bands = torch.zeros(1 + 3 * (num_experts + slot_rows.numel() // ops.BAND_ROWS), dtype=torch.int32)
        self.recorded.append(
            ops.SortByExpert(
                self._rows,
                num_experts,
                top_k,
                *strided(choices),
                *strided(weights),
                slots,
                slot_rows,
                slot_weights,
                bands,
            )
        )
        source = self._gather(
            slots, slot_rows, self._as(source, self._operands), take(source.shape[1], self._operands, top_k)
        )
        gated = take(cast(Matrix, down).depth, self._operands, top_k)
        self._project(source, gate_up, ops.GATE, gated, rows=slots, bands=bands, **asdict(activation))
        self._project(
            gated, down, ops.ADD, self.residual, rows=slots, bands=bands, slot_rows=slot_rows, slot_weights=slot_weights
        )

    def enter_last_layer(self) -> None:
        self._is_in_last_mixer = True

    def logits(self, normed: Tensor, head: Linear, softcap: float | None) -> Tensor:
        """The caller points the last op at a new result for each step, and applies the soft cap."""
        self.head, self.softcap = cast(Matrix, head), softcap
        return self._project(normed, head, ops.STORE, self.head.new_result(1))

    def project(self, source: Tensor, linear: Linear) -> Tensor:
        return self._project(source, linear, ops.STORE, self._buffers.take(cast(Matrix, linear).num_columns))

    def project_heads(self, source: Tensor, stack: Linear) -> Tensor:
        matrix = cast(Matrix, stack)
        result = self._buffers.take(matrix.num_matrices * matrix.num_columns)
        return self._project(source, stack, ops.STORE, result, num_heads=matrix.num_matrices, head_stride=matrix.depth)

    def project_gated(self, source: Tensor, gate_up: Linear, activation: Activation) -> Tensor:
        result = self._buffers.take(cast(Matrix, gate_up).num_columns // 2, self._operands)
        return self._project(source, gate_up, ops.GATE, result, **asdict(activation))

    def normalize(self, source: Tensor, norm: Norm) -> None:
        self._normalize(source, norm, ops.STORE, source)

    def multiply(self, source: Tensor, factor: Tensor, function: FactorFunction = "as is") -> Tensor:
        factor = self._as(factor, torch.float32)
        return self._multiply(source, torch.float32, factor, factor.stride(0), factor.shape[1], _FUNCTIONS[function])

    def of_positions(self, function: OfPositions) -> Tensor:
        return self.step.of_positions(function)

    def of_batch(self, function: OfBatch, width: int) -> Tensor:
        return self.step.of_batch(function, width)

    def route(self, logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
        choices, weights = (self._buffers.take_packed(routing.top_k, dtype) for dtype in (torch.int32, torch.float32))
        router = self._rows, *strided(logits), logits.shape[1]
        self.recorded.append(ops.Route(*router, **asdict(routing), choices=choices, weights=weights))
        return choices, weights

    def attend(self, query: Tensor, key: Tensor, value: Tensor | None, heads: Heads) -> Tensor:
        num_heads, value_size = query.shape[1] // heads.head_size, heads.latent_size or heads.head_size
        self._rotate(query, key, heads.head_size, heads.rotary, heads.query_norm, heads.key_norm)
        batch, pages = self.step.attention(heads.index, num_heads, value_size, is_wanted_only=self._is_in_last_mixer)
        result = self._buffers.take(num_heads * value_size, self._operands)
        self.recorded.append(write_op(batch, pages, key, value))
        self.recorded += attend_ops(batch, pages, query, heads.scale, heads.softcap, heads.sinks, result)
        return result

    def select(self, query: Tensor, key: Tensor, weights: Tensor | None, index: Index) -> None:
        norm, step = index.key_norm, self.step
        if index.key_bias is None:
            self.normalize(key, norm)
        else:
            self.recorded.append(
                ops.LayerNorm(self._rows, *strided(key), key.shape[1], norm.weight, index.key_bias, norm.epsilon)
            )
        self._rotate(query, key[:, :0], index.head_size, index.query_rotary, index.query_norm)
        self._rotate(query[:, :0], key, index.head_size, index.key_rotary)
        assert step.store
        num_heads = query.shape[1] // index.head_size
        step.selection = step.selection or RecordedSelection(step.store, index, num_heads, self._buffers.capacity)
        self.recorded += step.selection.select(query, key, weights, index, is_wanted_only=self._is_in_last_mixer)

    def attend_selected(self, query: Tensor, key: Tensor, value: Tensor | None, heads: Heads) -> Tensor:
        selection = self.step.selection
        assert selection
        self._rotate(query, key, heads.head_size, heads.rotary, heads.query_norm, heads.key_norm)
        width = query.shape[1] // heads.head_size * (heads.latent_size or heads.head_size)
        result = self._buffers.take(width, self._operands)
        self.recorded += selection.attend(query, key, value, heads, result, is_wanted_only=self._is_in_last_mixer)
        return result

    def convolve(self, source: Tensor, convolution: Convolution) -> Tensor:
        (num_taps, width), result = convolution.weight.shape, self._buffers.take(source.shape[1])
        batch, state_offset = self._state(convolution.index, 0)
        weight, bias, has_silu = convolution.weight, convolution.bias, convolution.has_silu
        self.recorded.append(
            ops.Convolve(
                batch,
                state_offset,
                source,
                source.stride(0),
                width,
                num_taps,
                weight,
                bias,
                has_silu,
                result,
                result.stride(0),
            )
        )
        return result

    def scan(self, inputs: Tensor, step: Tensor, strength: Tensor | None, recurrence: Recurrence) -> Tensor:
        query, key, value = inputs.split(recurrence.input_widths, dim=1)
        batch, state_offset = self._state(recurrence.index, 1)
        result = self._buffers.take(value.shape[1])
        self.recorded.append(
            ops.Scan(
                batch=batch,
                state_offset=state_offset,
                query=query,
                key=key,
                value=value,
                stride=inputs.stride(0),
                step=step,
                strength=strength,
                gate_stride=step.stride(0),
                num_heads=len(recurrence.decay_rate),
                num_key_heads=recurrence.num_key_heads,
                key_size=recurrence.key_size,
                value_size=recurrence.value_size,
                decay_rate=recurrence.decay_rate,
                step_bias=recurrence.step_bias,
                skip=recurrence.skip,
                target=result,
                target_stride=result.stride(0),
            )
        )
        return result

    def _keep_wanted_rows(self, source: Tensor) -> Tensor:
        """Move the wanted rows of `source` and of the residual stream to the front. All later ops take only those."""
        self._is_in_last_mixer, self._rows = False, self.step.wanted_rows
        self.residual = self._wanted_of_residual(self.residual)
        return self._wanted_of(source)

    def _wanted_of_residual(self, residual: Tensor) -> Tensor:
        result = self._buffers.residual(residual.shape[1], is_wanted_only=True)
        return self._gather(self._rows, self.step.wanted, residual, result)

    def _wanted_of(self, source: Tensor) -> Tensor:
        return self._gather(self._rows, self.step.wanted, source, self._buffers.take(source.shape[1], source.dtype))

    def _state(self, index: int, number: int) -> tuple[Cell, int]:
        """The step's spans, and the offset in floats of one state of the recurrent layer with this index."""
        assert self.step.store
        return self.step.states(), self.step.store.layout.state_offsets(index)[number] // torch.float32.itemsize

    def _rotate(
        self,
        query: Tensor,
        key: Tensor,
        head_size: int,
        rotary: OfPositions | None,
        query_norm: Norm | None = None,
        key_norm: Norm | None = None,
    ) -> None:
        if rotary is None and query_norm is None:
            return
        angles = self.of_positions(rotary) if rotary else torch.empty(0, 0)
        self.recorded.append(
            ops.Rotate(
                self._rows,
                *strided(query),
                *strided(key),
                num_heads=query.shape[1] // head_size,
                num_kv_heads=key.shape[1] // head_size,
                head_size=head_size,
                query_weight=query_norm and query_norm.weight,
                key_weight=key_norm and key_norm.weight,
                epsilon=query_norm.epsilon if query_norm else 0.0,
                angles=angles,
                angle_stride=angles.stride(0),
                rotary_size=angles.shape[1],
            )
        )

    def _project(self, source: Tensor, linear: Linear, ending: int, result: Tensor, /, **options: Any) -> Tensor:
        source, rows = self._as(source, self._operands), options.pop("rows", self._rows)
        self.recorded.append(cast(Matrix, linear).project(rows, source, ending, result, **options))
        return result

    def _normalize(self, source: Tensor, norm: Norm, ending: int, result: Tensor) -> Tensor:
        width, is_narrow = source.shape[1], result.dtype == torch.bfloat16
        self.recorded.append(
            ops.Normalize(
                self._rows,
                source,
                source.stride(0),
                width,
                norm.group_size or width,
                norm.weight,
                norm.epsilon,
                ending,
                result,
                is_narrow,
                result.stride(0),
            )
        )
        return result

    def _as(self, source: Tensor, dtype: torch.dtype) -> Tensor:
        return source if source.dtype == dtype else self._multiply(source, dtype)

    def _multiply(self, source: Tensor, dtype: torch.dtype, *factor_fields: Any) -> Tensor:
        result = self._buffers.take(source.shape[1], dtype)
        self.recorded.append(
            ops.Multiply(self._rows, *_typed(source), source.shape[1], *_typed(result), *factor_fields)
        )
        return result

    def _gather(self, rows: Cell, indexes: Any, source: Tensor, result: Tensor) -> Tensor:
        """A row of bfloat16 may end in half a vector of words. The rest of that vector is the buffers' padding."""
        source_words, result_words = source.view(torch.float32), result.view(torch.float32)
        self.recorded.append(
            ops.Gather(rows, indexes, *strided(source_words), source_words.shape[1], *strided(result_words))
        )
        return result


def strided(rows: Tensor) -> tuple[Tensor, int]:
    return rows, rows.stride(0)


def _typed(rows: Tensor) -> tuple[Tensor, int, int]:
    return rows, rows.dtype == torch.bfloat16, rows.stride(0)
