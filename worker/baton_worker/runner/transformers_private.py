"""Every use of transformers' private interfaces. Check them all before raising its upper bound in pyproject.toml."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.cache_utils import Cache, LinearAttentionLayer
from transformers.integrations.moe import _default_apply_gate

from baton_worker.runner.kv.layout import RecurrentLayer


def new_model(model_class: Any, config: PreTrainedConfig, dtype: torch.dtype) -> PreTrainedModel:
    """A model with initial weights and eager attention, also of a class that no auto class lists."""
    model: PreTrainedModel = model_class._from_config(config, dtype=dtype, attn_implementation="eager")
    return model


def can_replace_attention(model_class: Any) -> bool:
    """Whether the class computes its attention through `AttentionInterface`, where Baton can put in its own."""
    return bool(model_class._can_set_attn_implementation())


def replace_attention(model: PreTrainedModel, implementation: str | None) -> str | None:
    """Make the model use the attention function that is registered under this name. Returns the previous name."""
    previous: str | None = model.config._attn_implementation
    model.config._attn_implementation = implementation
    return previous


@contextmanager
def eager_experts(model: PreTrainedModel) -> Iterator[None]:
    """Meanwhile, the model's experts run one by one, so that only one expert's weights are needed at a time."""
    previous = model.config._experts_implementation
    model.config._experts_implementation = "eager"
    try:
        yield
    finally:
        model.config._experts_implementation = previous


def has_default_gate(experts: Any) -> bool:
    """Whether a module of experts computes `act_fn(gate) * up`."""
    return type(experts)._apply_gate is _default_apply_gate


def supports_expert_parallelism(experts: nn.Module) -> bool:
    return hasattr(experts, "_is_expert_parallel")


def enable_expert_parallelism(experts: Any) -> None:
    """Tell a module of experts that some of the tokens it is given belong to experts on other ranks."""
    experts._is_expert_parallel = True


def cache_with_states(layer: RecurrentLayer, states: Sequence[Tensor]) -> Cache:
    """A cache in which the recurrent layer finds these tensors, as if it had stored them in an earlier call."""
    cached = LinearAttentionLayer(number_of_states=max(state.index for state in layer.states) + 1)
    for state, tensor in zip(layer.states, states, strict=True):
        getattr(cached, state.field)[state.index] = tensor
        getattr(cached, f"is_{state.field}_initialized")[state.index] = True
        cached.has_previous_state[state.index] = True
        if state.field == "conv_states":
            cached.conv_kernel_size[state.index] = state.shape[-1]
    return Cache(layers=[cached] * (layer.cache_index + 1))
