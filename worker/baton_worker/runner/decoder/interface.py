"""What a device supplies so that the decoder can run on it: a form of linear layer, and the ops of the walk."""

from collections.abc import Callable, Sequence
from typing import Literal, Protocol, Self

import torch
from msgspec import Struct
from torch import Tensor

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


class NotFusableError(Exception):
    """The decoder or a backend cannot compute a model or one of its parts. The message says why, for the log."""


class Weights(Struct, frozen=True):
    """A linear layer as a checkpoint has it. A stack of layers, for heads or for experts, has one more dimension."""

    weight: Tensor  # [..., num_outputs, num_inputs]
    bias: Tensor | None = None  # [..., num_outputs]

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        """One layer whose outputs are those of the parts, side by side."""
        if len(parts) == 1:
            return parts[0]
        weight = torch.cat([part.weight for part in parts], dim=-2)
        if all(part.bias is None for part in parts):
            return cls(weight)
        biases = [weight.new_zeros(part.weight.shape[:-1]) if part.bias is None else part.bias for part in parts]
        return cls(weight, torch.cat(biases, dim=-1))


class Linear(Protocol):
    """A linear layer, or a stack of them, in the form that its backend multiplies. Only that backend looks inside."""


FactorFunction = Literal["as is", "sigmoid", "silu"]

# A function of a step's tokens that needs no activations. It gives `[num_tokens, width]`.
OfBatch = Callable[[ForwardBatch], Tensor]


class Ops(Protocol):
    """One step's ops. They own the residual stream, which a layer reads through a norm and then adds its result to.

    Every tensor is `[num_tokens, width]`. A backend may record the ops and run them later. So a walk may take a range
    of a tensor's columns, but must do nothing else with it. A tensor is valid until the next `read`.
    """

    def embed(self, embedding: Linear, scale: float) -> None:
        """Start the residual stream from the step's tokens."""

    def read(self, norm: Norm) -> Tensor:
        """The residual stream, normalized."""

    def add_product(self, source: Tensor, linear: Linear, norm: Norm | None = None) -> None:
        """Add a product to the residual stream, after a norm if one is given."""

    def add_experts(
        self, source: Tensor, choices: Tensor, weights: Tensor, gate_up: Linear, down: Linear, activation: Activation
    ) -> None:
        """Add the weighted results of each token's chosen experts to the residual stream."""

    def enter_last_layer(self) -> None:
        """From here on, all rows must still store their KV or state, but only the wanted rows' results are used."""

    def logits(self, normed: Tensor, head: Linear, softcap: float | None) -> Tensor:
        """End the walk. The result has only the wanted rows."""

    def project(self, source: Tensor, linear: Linear) -> Tensor: ...

    def project_heads(self, source: Tensor, stack: Linear) -> Tensor:
        """Multiply each head's columns by that head's own matrix."""

    def project_gated(self, source: Tensor, gate_up: Linear, activation: Activation) -> Tensor: ...

    def normalize(self, source: Tensor, norm: Norm) -> None:
        """In place. `source` must be the result of `project`, `multiply`, `scan` or `match_streams`."""

    def multiply(self, source: Tensor, factor: Tensor, function: FactorFunction = "as is") -> Tensor:
        """`source * function(factor)`. The factor has the source's width, or a width of 1."""

    def of_positions(self, function: OfPositions) -> Tensor:
        """The function of the tokens' positions. It is computed once a step, and stays valid for the whole walk."""

    def of_batch(self, function: OfBatch, width: int) -> Tensor:
        """Like `of_positions`, for a function that needs more of the batch."""

    def route(self, logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
        """Each token's chosen experts and their weights."""

    def attend(self, query: Tensor, key: Tensor, value: Tensor | None, heads: Heads) -> Tensor:
        """Store the keys and values in the cache, and attend to it. This may overwrite the query and the key."""

    def select(self, query: Tensor, key: Tensor, weights: Tensor | None, index: Index) -> None:
        """Store the index's keys in the cache, and select tokens by them. This may overwrite the query and the key."""

    def attend_selected(self, query: Tensor, key: Tensor, value: Tensor | None, heads: Heads) -> Tensor:
        """Like `attend`, but each token reads only the tokens of the latest `select`."""

    def convolve(self, source: Tensor, convolution: Convolution) -> Tensor: ...

    def scan(self, inputs: Tensor, step: Tensor, strength: Tensor | None, recurrence: Recurrence) -> Tensor:
        """`inputs` has the query, the key and the value side by side. A `strength` selects the gated delta rule."""

    # A decoder may have several residual streams, side by side. Each starts as a copy of the embedding.

    def read_streams(self, norm: Norm) -> Tensor:
        """`read` for such a decoder. The norm's `group_size` is the width of one stream."""

    def mix_streams(self, normed: Tensor, gates: Tensor, injection: Tensor, num_streams: int) -> Tensor:
        """The mean over the streams of `normed * sigmoid(gates)`.

        Until the next read, whatever is added goes to each stream times twice the sigmoid of its `injection` column.
        """

    def match_streams(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """For each stream, `value * sigmoid(root(query @ key / sqrt(width)))`. The square root keeps the sign."""

    def add_to_streams(self, source: Tensor) -> None:
        """Add to each stream its own columns of `source`."""


# Part of a layer. It is called with the ops and its inputs, and adds its result to the residual stream.
Part = Callable[..., None]


class CompiledPart(Protocol):
    def __call__(self, batch: ForwardBatch | None, *inputs: Tensor) -> Tensor:
        """What the part adds, in the shape and dtype of its first input. A part that keeps no state needs no batch."""


class Backend(Protocol):
    def linear(self, *parts: Weights, gated: bool = False) -> Linear:
        """Join layers that share an input, with their outputs side by side. Raises `NotFusableError`.

        With `gated`, the first half of the joined outputs are an MLP's gates, and the second half its ups.
        """

    def check_recurrent(self, convolution: Convolution, recurrence: Recurrence | None) -> None:
        """Raises `NotFusableError` if the backend cannot run a recurrent layer of these sizes."""

    def compile(self, walk: Callable[[Ops], Tensor]) -> Forward: ...

    def compile_part(self, part: Part) -> CompiledPart:
        """For the general path, which runs one part in the place of one of transformers' modules."""
