"""Reads the weights of a dense decoder out of transformers' model, into the form that both fused paths take.

`families` says which models can be read, and how they differ from each other.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from msgspec import Struct
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.activations import ACT2FN

from baton_worker.runner.forward.families import FAMILIES, MLP_FAMILIES, Family

# The kernels compute an activation as `x * sigmoid(a * x + b * x**3)`. These are `a` and `b` for each that they know.
_ACTIVATIONS = {"silu": (1.0, 0.0), "gelu_pytorch_tanh": (math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi))}


class NotFusableError(Exception):
    """The model cannot take a fused path. The message gives the reason, for the log."""


class Norm(Struct, frozen=True):
    """An RMS norm."""

    weight: Tensor  # float32
    epsilon: float


class Linear(Struct, frozen=True):
    weight: Tensor
    bias: Tensor | None


class Sublayer(Struct, frozen=True):
    """The weights of a layer's attention or of its MLP, in the order in which they are applied.

    The attention itself, or the MLP's gate, comes between `in_projections` and `out_projection`. The sublayer's result
    is added to the residual stream.
    """

    input_norm: Norm
    in_projections: list[Linear]  # their outputs, side by side, are the query, key and value, or the gate and up
    out_projection: Linear
    output_norm: Norm | None


class DecoderLayer(Struct, frozen=True):
    attention: Sublayer
    mlp: Sublayer
    query_norm: Norm | None  # this and `key_norm` are applied to each head separately
    key_norm: Norm | None
    rotary: str  # the key of this layer's rotary embedding in `Decoder.rotaries`
    scale: float
    softcap: float | None


class Mlp(Struct, frozen=True):
    in_projections: list[Linear]
    out_projection: Linear
    activation: tuple[float, float]


class Decoder(Struct, frozen=True):
    embedding: Tensor
    embedding_scale: float
    rotaries: dict[str, Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]]  # transformers' own rotary embeddings
    activation: tuple[float, float]
    layers: list[DecoderLayer]
    norm: Norm
    head: Linear
    softcap: float | None


def read_decoder(model: PreTrainedModel) -> Decoder:
    """Raises `NotFusableError` if the model is not of a listed family, or has an activation that the kernels lack."""
    config = model.config
    family = FAMILIES.get(config.model_type)
    if family is None:
        raise NotFusableError(f"there is no fused path for {config.model_type} models")
    activation = getattr(config, family.activation_field)
    if activation not in _ACTIVATIONS:
        raise NotFusableError(f"the fused kernels do not have the activation {activation}")
    base: Any = model.model
    rotaries = config.layer_types if family.has_rotary_per_layer_type else [""] * len(base.layers)
    return Decoder(
        embedding=base.embed_tokens.weight,
        embedding_scale=float(base.embed_tokens.embed_scale) if family.scales_embedding else 1.0,
        rotaries={name: partial(base.rotary_emb, layer_type=name) if name else base.rotary_emb for name in rotaries},
        activation=_ACTIVATIONS[activation],
        layers=[_read_layer(layer, rotary, family) for layer, rotary in zip(base.layers, rotaries, strict=True)],
        norm=_read_norm(base.norm, family),
        head=_read_linear(model.lm_head),
        softcap=config.final_logit_softcapping if family.has_logit_softcap else None,
    )


def read_mlp(module: nn.Module) -> Mlp | None:
    """The module's weights if it is a listed gated MLP with plain linear layers and a known activation, else None."""
    family = MLP_FAMILIES.get(type(module).__name__)
    if family is None:
        return None
    linears = [getattr(module, name, None) for name in (*family.gate_up_projections, family.down_projection)]
    function = getattr(module, family.activation, None) if family.activation else ACT2FN["silu"]
    activation = next((pair for name, pair in _ACTIVATIONS.items() if type(function) is type(ACT2FN[name])), None)
    if activation is None or any(type(linear) is not nn.Linear for linear in linears):
        return None
    *gate_up, down = map(_read_linear, linears)
    return Mlp(gate_up, down, activation)


def _read_layer(layer: Any, rotary: str, family: Family) -> DecoderLayer:
    attention, mlp, norm = layer.self_attn, layer.mlp, partial(_read_norm, family=family)
    # `post_attention_layernorm` is the MLP's input norm in Llama, but the attention's output norm in Gemma.
    if family.has_output_norms:
        after_attention = norm(layer.post_attention_layernorm)
        before_mlp, after_mlp = norm(layer.pre_feedforward_layernorm), norm(layer.post_feedforward_layernorm)
    else:
        after_attention, before_mlp, after_mlp = None, norm(layer.post_attention_layernorm), None
    qkv = [_read_linear(getattr(attention, name)) for name in family.qkv_projections]
    gate_up = [_read_linear(getattr(mlp, name)) for name in family.gate_up_projections]
    return DecoderLayer(
        attention=Sublayer(norm(layer.input_layernorm), qkv, _read_linear(attention.o_proj), after_attention),
        mlp=Sublayer(before_mlp, gate_up, _read_linear(mlp.down_proj), after_mlp),
        query_norm=norm(attention.q_norm) if family.has_qk_norm else None,
        key_norm=norm(attention.k_norm) if family.has_qk_norm else None,
        rotary=rotary,
        scale=attention.scaling,
        softcap=attention.attn_logit_softcapping if family.has_attention_softcap else None,
    )


def _read_linear(module: Any) -> Linear:
    return Linear(module.weight, module.bias)


def _read_norm(module: Any, family: Family) -> Norm:
    return Norm(module.weight.float() + family.norm_offset, getattr(module, family.epsilon_attribute))
