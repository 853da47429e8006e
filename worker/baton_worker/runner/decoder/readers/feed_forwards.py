"""Reads transformers' gated MLPs and mixtures of experts."""

import math
from typing import Any

from msgspec import structs
from torch import nn
from transformers.activations import ACT2FN

from baton_worker.runner.decoder.families import MLP_FAMILIES, Family, MlpFamily
from baton_worker.runner.decoder.feed_forwards import (
    Experts,
    FeedForward,
    InputWeightedExperts,
    Mlp,
    RoutedExperts,
    WeightedMlp,
)
from baton_worker.runner.decoder.interface import Backend, NotFusableError, Weights
from baton_worker.runner.decoder.readers.modules import weights_of
from baton_worker.runner.decoder.specs import Activation, Norm, Routing
from baton_worker.runner.transformers_private import has_default_gate

_GELU = math.sqrt(8 / math.pi)
_ACTIVATIONS = {"silu": Activation(), "gelu_pytorch_tanh": Activation(_GELU, 0.044715 * _GELU)}


def read_feed_forwards(module: Any, family: Family, backend: Backend, output_norm: Norm | None) -> list[FeedForward]:
    """An MLP, or a mixture's routed experts and its shared expert. Raises `NotFusableError`."""
    if not hasattr(module, "experts"):
        return [structs.replace(read_mlp(module, backend), output_norm=output_norm)]
    router = module.router if hasattr(module, "router") else module.gate
    routed = (InputWeightedExperts if family.weights_expert_inputs else RoutedExperts)(
        # Some routers are stored in float32. They are multiplied like any other layer, with sums in float32.
        router=backend.linear(weights_of(router)),
        routing=_read_routing(module, router, family),
        experts=read_experts(module.experts, backend),
    )
    if hasattr(module, "shared_expert_gate"):
        weighting = backend.linear(weights_of(module.shared_expert_gate))
        return [routed, WeightedMlp(weighting, read_mlp(module.shared_expert, backend))]
    shared = getattr(module, "shared_experts", getattr(module, "shared_expert", None))
    return [routed] if shared is None else [routed, read_mlp(shared, backend)]


def read_mlp(module: Any, backend: Backend) -> Mlp:
    """Raises `NotFusableError` unless the module is a listed MLP, with plain linear layers and a known activation."""
    family: MlpFamily | None = MLP_FAMILIES.get(type(module).__name__)
    names = (*family.gate_up_projections, family.down_projection) if family else ()
    linears = [getattr(module, name, None) for name in names]
    if family is None or any(type(linear) is not nn.Linear for linear in linears):
        raise NotFusableError(f"there is no kernel for {type(module).__name__}")
    if family.is_clamped:
        activation = _clamped(module.swiglu_alpha, module.swiglu_limit)
    else:
        activation = _activation(getattr(module, family.activation, None) if family.activation else nn.functional.silu)
    *gate_up, down = map(weights_of, linears)
    return Mlp(backend.linear(*gate_up, gated=True), backend.linear(down), activation)


def read_experts(module: Any, backend: Backend) -> Experts:
    """Raises `NotFusableError` unless the module has transformers' common interface for experts, and a known gate."""
    if type(module).__name__ == "Llama4TextExperts":  # It has no such interface.
        gate_up = backend.linear(Weights(module.gate_up_proj.mT), gated=True)
        return Experts(gate_up, backend.linear(Weights(module.down_proj.mT)), _activation(module.act_fn))
    if not getattr(module, "has_gate", False) or module.has_post_expert_norm:
        raise NotFusableError(f"there is no kernel for {type(module).__name__}")
    if type(module).__name__ == "GptOssExperts":
        activation = _clamped(module.alpha, module.limit)
    elif type(module).__name__ == "MiniMaxM3VLExperts":
        activation = _clamped(module.swiglu_alpha, module.swiglu_limit)
    elif has_default_gate(module):
        activation = _activation(module.act_fn)
    else:
        raise NotFusableError(f"the kernels do not have the gate of {type(module).__name__}")

    def stack(name: str, outputs: slice = slice(None)) -> Weights:
        weight = getattr(module, name).mT if module.is_transposed else getattr(module, name)
        return Weights(weight[:, outputs], getattr(module, f"{name}_bias")[:, outputs] if module.has_bias else None)

    halves = [slice(None)] if module.is_concatenated else [slice(0, None, 2), slice(1, None, 2)]
    gate_up = backend.linear(*(stack("gate_up_proj", outputs) for outputs in halves), gated=True)
    return Experts(gate_up, backend.linear(stack("down_proj")), activation)


def _read_routing(mixture: Any, router: Any, family: Family) -> Routing:
    """A router that lacks one of these attributes behaves as the default says."""
    bias = getattr(router, "e_score_correction_bias", getattr(mixture, "expert_bias", None))
    return Routing(
        top_k=router.top_k,
        is_sigmoid=family.has_sigmoid_router,
        bias=None if bias is None else bias.float(),
        num_groups=getattr(router, "num_group", 1),
        top_groups=getattr(router, "topk_group", 1),
        normalizes=getattr(router, "norm_topk_prob", not family.weights_expert_inputs),
        epsilon=family.router_epsilon,
        scale=getattr(router, "routed_scaling_factor", getattr(mixture, "routed_scaling_factor", 1.0)),
    )


def _clamped(alpha: float, limit: float) -> Activation:
    """gpt-oss's gate."""
    return Activation(linear=alpha, limit=limit, up_offset=1.0)


def _activation(function: object) -> Activation:
    if function is nn.functional.silu:
        return _ACTIVATIONS["silu"]
    for name, activation in _ACTIVATIONS.items():
        if type(function) is type(ACT2FN[name]):
            return activation
    raise NotFusableError(f"the fused kernels do not have the activation {type(function).__name__}")
