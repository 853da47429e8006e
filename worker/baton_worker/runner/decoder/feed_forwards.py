"""The feed-forwards: a gated MLP, and a mixture of experts."""

import torch
from msgspec import Struct
from torch import Tensor

from baton_worker.runner.decoder.interface import Linear, Ops
from baton_worker.runner.decoder.specs import Activation, Norm, Routing


class Mlp(Struct, frozen=True):
    gate_up: Linear
    down: Linear
    activation: Activation
    output_norm: Norm | None = None

    def __call__(self, ops: Ops, source: Tensor) -> None:
        ops.add_product(ops.project_gated(source, self.gate_up, self.activation), self.down, self.output_norm)


class Experts(Struct, frozen=True):
    """A stack of gated MLPs. Each token goes through those that were chosen for it."""

    gate_up: Linear
    down: Linear
    activation: Activation

    def __call__(self, ops: Ops, source: Tensor, choices: Tensor, weights: Tensor) -> None:
        ops.add_experts(source, choices, weights, self.gate_up, self.down, self.activation)


class RoutedExperts(Struct, frozen=True):
    router: Linear
    routing: Routing
    experts: Experts

    def __call__(self, ops: Ops, source: Tensor) -> None:
        self.experts(ops, source, *ops.route(ops.project(source, self.router), self.routing))


class InputWeightedExperts(RoutedExperts, frozen=True):
    """Llama 4's experts. A choice's weight multiplies the expert's input instead of its result."""

    def __call__(self, ops: Ops, source: Tensor) -> None:
        choices, weights = ops.route(ops.project(source, self.router), self.routing)
        for choice, weight in zip(choices.split(1, dim=1), weights.split(1, dim=1), strict=True):
            self.experts(ops, ops.multiply(source, weight), choice, ops.of_positions(_ones))


def _ones(positions: Tensor) -> Tensor:
    return torch.ones_like(positions[:, None], dtype=torch.float32)


class WeightedMlp(Struct, frozen=True):
    """Qwen's shared expert. Every token goes through it, with a weight that is the sigmoid of one more projection."""

    weighting: Linear
    mlp: Mlp

    def __call__(self, ops: Ops, source: Tensor) -> None:
        gated = ops.project_gated(source, self.mlp.gate_up, self.mlp.activation)
        ops.add_product(ops.multiply(gated, ops.project(source, self.weighting), "sigmoid"), self.mlp.down)


FeedForward = Mlp | RoutedExperts | WeightedMlp
