"""The decoder in plain torch, for any device and dtype. The other backends are tested against it in float64."""

import math
from collections.abc import Callable
from typing import cast

import torch
from torch import Tensor, distributed
from torch.nn import functional

from baton_worker.kernels.reference import recurrence as reference
from baton_worker.kernels.reference import selection
from baton_worker.runner.decoder.interface import CompiledPart, FactorFunction, Linear, OfBatch, Ops, Part, Weights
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
from baton_worker.runner.forward.batch import Forward, ForwardBatch

_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "as is": lambda factor: factor,
    "sigmoid": torch.sigmoid,
    "silu": functional.silu,
}


class TorchBackend:
    """A `Backend` whose linear layers are plain `Weights`. If `is_sharded`, the ranks add up their updates."""

    def __init__(self, dtype: torch.dtype, *, is_sharded: bool = False) -> None:
        self.dtype = dtype
        self.is_sharded = is_sharded

    def linear(self, *parts: Weights, gated: bool = False) -> Linear:
        joined = Weights.join(parts)
        if len(parts) > 1:  # The model's own weights become views of the joined one, so they take no extra memory.
            views = joined.weight.split([part.weight.shape[-2] for part in parts], dim=-2)
            for part, view in zip(parts, views, strict=True):
                part.weight.data = view
        return Weights(joined.weight.to(self.dtype), None if joined.bias is None else joined.bias.to(self.dtype))

    def check_recurrent(self, convolution: Convolution, recurrence: Recurrence | None) -> None:
        """Any size will do."""

    def compile(self, walk: Callable[[Ops], Tensor]) -> Forward:
        return TorchForward(self, walk)

    def compile_part(self, part: Part) -> CompiledPart:
        def run(batch: ForwardBatch | None, *inputs: Tensor) -> Tensor:
            ops = self.ops(cast(ForwardBatch, batch))
            part(ops, *inputs)
            return ops.take_update().to(inputs[0].dtype)

        return run

    def ops(self, batch: ForwardBatch) -> "TorchOps":
        return TorchOps(self, batch)


class TorchForward:
    def __init__(self, backend: TorchBackend, walk: Callable[[Ops], Tensor]) -> None:
        self._backend = backend
        self._walk = walk

    def __call__(self, batch: ForwardBatch) -> Tensor:
        return self._walk(self._backend.ops(batch))


class TorchOps:
    """Activations have the model's dtype. The residual stream, norms and states have at least float32's precision.

    What a layer adds is held back until the next `read`, so that a subclass can add it and normalize in one kernel.
    """

    def __init__(self, backend: TorchBackend, batch: ForwardBatch) -> None:
        self._backend = backend
        self._batch = batch
        self._exact = torch.promote_types(backend.dtype, torch.float32)
        self._residual: Tensor
        self._update: Tensor | None = None
        self._update_norm: Norm | None = None
        self._of_positions: dict[OfPositions, Tensor] = {}
        self._of_batch: dict[OfBatch, Tensor] = {}
        self._selection: Tensor
        self._injection: Tensor

    def embed(self, embedding: Linear, scale: float) -> None:
        self._residual = cast(Weights, embedding).weight[self._batch.token_ids].to(self._exact) * scale

    def read(self, norm: Norm) -> Tensor:
        update = None if self._update is None else self.take_update()
        return self._add_and_normalize(update, self._update_norm, norm)

    def take_update(self) -> Tensor:
        update, self._update = self._update, None
        assert update is not None
        if self._backend.is_sharded:
            distributed.all_reduce(update)
        return update

    def add_product(self, source: Tensor, linear: Linear, norm: Norm | None = None) -> None:
        self._add(self.project(source, linear), norm)

    def add_experts(
        self, source: Tensor, choices: Tensor, weights: Tensor, gate_up: Linear, down: Linear, activation: Activation
    ) -> None:
        def of_expert(stack: Linear, expert: int) -> Weights:
            weight, bias = cast(Weights, stack).weight, cast(Weights, stack).bias
            return Weights(weight[expert], None if bias is None else bias[expert])

        total = torch.zeros_like(source, dtype=self._exact)
        for expert in choices.unique().tolist():
            rows, ranks = torch.where(choices == expert)
            gated = self.project_gated(source[rows], of_expert(gate_up, expert), activation)
            total[rows] += self.project(gated, of_expert(down, expert)) * weights[rows, ranks, None]
        self._add(total)

    def enter_last_layer(self) -> None:
        """All rows go on to the end."""

    def logits(self, normed: Tensor, head: Linear, softcap: float | None) -> Tensor:
        logits = self.project(normed[self._batch.wanted], head)
        return (logits.to(self._exact) / softcap).tanh_().mul_(softcap) if softcap else logits

    def project(self, source: Tensor, linear: Linear) -> Tensor:
        return functional.linear(source, cast(Weights, linear).weight, cast(Weights, linear).bias)

    def project_heads(self, source: Tensor, stack: Linear) -> Tensor:
        weight = cast(Weights, stack).weight
        return torch.einsum("thi,hoi->tho", source.unflatten(1, (len(weight), -1)), weight).flatten(1)

    def project_gated(self, source: Tensor, gate_up: Linear, activation: Activation) -> Tensor:
        return self._gate(self.project(source, gate_up), activation)

    def normalize(self, source: Tensor, norm: Norm) -> None:
        source.copy_(self._normalized(source, norm))

    def multiply(self, source: Tensor, factor: Tensor, function: FactorFunction = "as is") -> Tensor:
        return (source * _FUNCTIONS[function](factor.to(self._exact))).to(self._backend.dtype)

    def of_positions(self, function: OfPositions) -> Tensor:
        if function not in self._of_positions:
            self._of_positions[function] = self._evaluate(function)
        return self._of_positions[function]

    def of_batch(self, function: OfBatch, width: int) -> Tensor:
        if function not in self._of_batch:
            self._of_batch[function] = function(self._batch)
        return self._of_batch[function]

    def route(self, logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
        scores = logits.to(self._exact).sigmoid() if routing.is_sigmoid else logits.softmax(dim=1, dtype=self._exact)
        ranks = scores if routing.bias is None else scores + routing.bias
        if routing.top_groups < routing.num_groups:
            groups = ranks.unflatten(1, (routing.num_groups, -1))
            best = groups.topk(2).values.sum(dim=2).topk(routing.top_groups).indices
            is_dropped = torch.ones_like(groups[..., :1], dtype=torch.bool).scatter_(1, best[..., None], False)
            ranks = groups.masked_fill(is_dropped, -torch.inf).flatten(1)
        choices = ranks.topk(routing.top_k).indices
        weights = scores.gather(1, choices)
        if routing.normalizes:
            weights = weights / (weights.sum(dim=1, keepdim=True) + routing.epsilon)
        return choices, weights * routing.scale

    def attend(self, query: Tensor, key: Tensor, value: Tensor | None, heads: Heads) -> Tensor:
        _, pages, plan = self._batch.paged_layer(heads.index)
        query = self._rotate_and_write(query, key, value, heads)
        return plan.attend(pages, query, heads.scale, heads.softcap, heads.sinks, heads.latent_size).flatten(1)

    def select(self, query: Tensor, key: Tensor, weights: Tensor | None, index: Index) -> None:
        place, pages, plan = self._batch.paged_layer(index.index)
        key = key.to(self._exact)
        if index.key_bias is None:
            key = self._normalized(key, index.key_norm)
        else:
            key = self._normalized(key - key.mean(dim=1, keepdim=True), index.key_norm) + index.key_bias
        plan.write(pages, self._rotated(key, index.head_size, None, index.key_rotary).to(pages.dtype), None)
        query = self._rotated(query, index.head_size, index.query_norm, index.query_rotary).to(self._exact)
        spans = self._batch.spans[place.kind, place.column]
        self._selection = selection.select(
            spans,
            pages,
            query,
            weights,
            budget=index.budget,
            group_size=index.group_size,
            num_recent=index.num_recent,
            is_per_head=index.is_per_head,
        )

    def attend_selected(self, query: Tensor, key: Tensor, value: Tensor | None, heads: Heads) -> Tensor:
        place, pages, _ = self._batch.paged_layer(heads.index)
        query, spans = self._rotate_and_write(query, key, value, heads), self._batch.spans[place.kind, place.column]
        attended = selection.attend_selected(spans, pages, query, self._selection, heads.scale)
        return attended[..., -(heads.latent_size or heads.head_size) :].flatten(1)

    def convolve(self, source: Tensor, convolution: Convolution) -> Tensor:
        result = torch.empty_like(source)
        for rows, (state,) in self._batch.recurrent_states(convolution.index, slice(0, 1)):
            convolved = reference.convolve(source[rows].to(self._exact), state, convolution.weight, convolution.bias)
            result[rows] = (functional.silu(convolved) if convolution.has_silu else convolved).to(source.dtype)
        return result

    def scan(self, inputs: Tensor, step: Tensor, strength: Tensor | None, recurrence: Recurrence) -> Tensor:
        num_heads, exact = len(recurrence.decay_rate), self._exact
        query, key, value = inputs.to(exact).split(recurrence.input_widths, dim=1)
        query, key = (
            each.unflatten(1, (recurrence.num_key_heads, -1)).repeat_interleave(
                num_heads // recurrence.num_key_heads, 1
            )
            for each in (query, key)
        )
        value, step = value.unflatten(1, (num_heads, -1)), functional.softplus(step.to(exact) + recurrence.step_bias)
        decay = (-recurrence.decay_rate * step).exp()
        result = torch.empty_like(value)
        for rows, (state,) in self._batch.recurrent_states(recurrence.index, slice(1, 2)):
            common = state, query[rows], key[rows], value[rows], decay[rows]
            if strength is None:
                result[rows] = reference.mamba2(*common, step[rows], recurrence.skip)
            else:
                result[rows] = reference.gated_delta_rule(*common, strength[rows].to(exact).sigmoid())
        return result.flatten(1).to(inputs.dtype)

    def read_streams(self, norm: Norm) -> Tensor:
        if self._residual.shape[1] < len(norm.weight):
            self._residual = self._residual.repeat(1, len(norm.weight) // self._residual.shape[1])
        if self._update is not None:
            shares = 2 * self._injection.to(self._exact).sigmoid()
            self._residual += (shares[..., None] * self.take_update()[:, None]).flatten(1)
        return self._normalized(self._residual, norm).to(self._backend.dtype)

    def mix_streams(self, normed: Tensor, gates: Tensor, injection: Tensor, num_streams: int) -> Tensor:
        self._injection = injection
        gated = normed * gates.to(self._exact).sigmoid()
        return torch.unflatten(gated, 1, (num_streams, -1)).mean(dim=1).to(normed.dtype)

    def match_streams(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        width = value.shape[1]
        match = torch.unflatten(query.to(self._exact) * key, 1, (-1, width)).sum(dim=2, keepdim=True) / math.sqrt(width)
        gates = (match.abs().clamp(min=1e-6).sqrt() * match.sign()).sigmoid()
        return (gates * value[:, None]).flatten(1).to(value.dtype)

    def add_to_streams(self, source: Tensor) -> None:
        self._residual += source

    def _add(self, update: Tensor, norm: Norm | None = None) -> None:
        self._update, self._update_norm = update if self._update is None else self._update + update, norm

    def _add_and_normalize(self, update: Tensor | None, update_norm: Norm | None, norm: Norm) -> Tensor:
        if update is not None:
            self._residual += self._normalized(update, update_norm) if update_norm else update
        return self._normalized(self._residual, norm).to(self._backend.dtype)

    def _normalized(self, source: Tensor, norm: Norm) -> Tensor:
        groups = source.to(self._exact).unflatten(-1, (-1, norm.group_size or source.shape[-1]))
        return functional.rms_norm(groups, groups.shape[-1:], eps=norm.epsilon).flatten(-2) * norm.weight

    def _gate(self, both: Tensor, activation: Activation) -> Tensor:
        gate, up = both.to(self._exact).chunk(2, dim=1)
        gate, up = (
            gate.clamp(max=activation.limit),
            up.clamp(-activation.limit, activation.limit) + activation.up_offset,
        )
        return (up * gate * (activation.linear * gate + activation.cubic * gate**3).sigmoid()).to(both.dtype)

    def _evaluate(self, function: OfPositions) -> Tensor:
        return function(self._batch.positions)

    def _rotate_and_write(self, query: Tensor, key: Tensor, value: Tensor | None, heads: Heads) -> Tensor:
        """Returns the query, as `[num_tokens, num_heads, head_size]`."""
        _, pages, plan = self._batch.paged_layer(heads.index)
        key = self._rotated(key, heads.head_size, heads.key_norm, heads.rotary).to(query.dtype)
        plan.write(pages, key, None if value is None else value.unflatten(1, (-1, heads.head_size)))
        return self._rotated(query, heads.head_size, heads.query_norm, heads.rotary).to(query.dtype)

    def _rotated(self, rows: Tensor, head_size: int, norm: Norm | None, rotary: OfPositions | None) -> Tensor:
        rows = rows.unflatten(1, (-1, head_size))
        rows = self._normalized(rows, norm) if norm else rows
        if rotary is None:
            return rows
        cos, sin = self.of_positions(rotary)[:, None].chunk(2, dim=2)
        front, back, rest = rows.tensor_split([cos.shape[2], 2 * cos.shape[2]], dim=2)
        return torch.cat([front * cos - back * sin, back * cos + front * sin, rest], dim=2)
