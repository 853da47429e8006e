"""Recognises the common decoder in one of transformers' models, and reads its weights out of it.

Module names prove little: Granite, SmolLM3 and Cohere have Llama's and compute something else, by so little that the
start-up check could take it for bfloat16's rounding. So a model counts only if its code is that of a known family.
transformers spells each architecture out in full, and many are such copies.
"""

import importlib
import inspect
import math
from collections.abc import Callable, Iterator
from functools import partial
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch
from msgspec import Struct
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.activations import ACT2FN

_FAMILIES = ("llama", "qwen2", "qwen3", "mistral", "phi3", "gemma2", "gemma3")
# `a` and `b` of an activation `x * sigmoid(a * x + b * x**3)`.
_ACTIVATIONS = {"silu": (1.0, 0.0), "gelu_pytorch_tanh": (math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi))}

# Gated MLPs that other architectures have too: the class, its gate and up, its way out, and its activation if not SiLU.
_MLPS = {
    ("llama", "LlamaMLP"): (("gate_proj", "up_proj"), "down_proj", "act_fn"),
    ("lfm2", "Lfm2MLP"): (("w1", "w3"), "w2", None),
    ("granitemoehybrid", "GraniteMoeHybridMLP"): (("input_linear",), "output_linear", "activation"),
}


class Norm(Struct, frozen=True):
    weight: Tensor  # float32
    epsilon: float


class Linear(Struct, frozen=True):
    weight: Tensor
    bias: Tensor | None


class Half(Struct, frozen=True):
    """Attention or the MLP: `hidden += after(out(mix(into(before(hidden)))))`."""

    before: Norm
    into: list[Linear]  # their outputs side by side are query, key and value, or gate and up
    out: Linear
    after: Norm | None


class Layer(Struct, frozen=True):
    attention: Half
    mlp: Half
    query_norm: Norm | None  # over each head, like the key's
    key_norm: Norm | None
    rotary: str  # its key in the decoder's `rotaries`
    scale: float
    softcap: float | None


class Mlp(Struct, frozen=True):
    into: list[Linear]
    out: Linear
    activation: tuple[float, float]


class Decoder(Struct, frozen=True):
    embedding: Tensor
    embedding_scale: float
    rotaries: dict[str, Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]]  # transformers' own
    activation: tuple[float, float]
    layers: list[Layer]
    norm: Norm
    head: Linear
    softcap: float | None


def read_decoder(model: PreTrainedModel) -> Decoder | None:
    """The model as a common decoder, if it is one."""
    config = model.config
    activation = _ACTIVATIONS.get(getattr(config, "hidden_activation", None) or getattr(config, "hidden_act", ""))
    if activation is None or not _is_known_code(model):
        return None
    base: Any = model.model
    per_layer_type = "layer_type" in inspect.signature(base.rotary_emb.forward).parameters
    rotaries = config.layer_types if per_layer_type else [""] * len(base.layers)
    has_softcap = "final_logit_softcapping" in inspect.unwrap(type(model).forward).__code__.co_names
    return Decoder(
        embedding=base.embed_tokens.weight,
        embedding_scale=float(getattr(base.embed_tokens, "embed_scale", 1.0)),
        rotaries={name: partial(base.rotary_emb, layer_type=name) if name else base.rotary_emb for name in rotaries},
        activation=activation,
        layers=[_layer(layer, rotary) for layer, rotary in zip(base.layers, rotaries, strict=True)],
        norm=_norm(base.norm),
        head=_linears(model, "lm_head")[0],
        softcap=config.final_logit_softcapping if has_softcap else None,
    )


def read_mlp(module: nn.Module) -> Mlp | None:
    """A part of any model as a gated MLP, if it is one."""
    for (family, name), (into, out, activation) in _MLPS.items():
        if all(type(getattr(module, linear, None)) is nn.Linear for linear in (*into, out)):
            function = getattr(module, activation, None) if activation else ACT2FN["silu"]
            known = [numbers for key, numbers in _ACTIVATIONS.items() if type(function) is type(ACT2FN[key])]
            if known and _code(type(module).forward) == _code(getattr(_source(family), name).forward):
                return Mlp(_linears(module, *into), _linears(module, out)[0], known[0])
    return None


def _layer(layer: Any, rotary: str) -> Layer:
    attention, mlp = layer.self_attn, layer.mlp
    norms = {name: _norm(child) for name, child in layer.named_children() if name.endswith("layernorm")}
    if "pre_feedforward_layernorm" in norms:
        after_attention, before_mlp = norms["post_attention_layernorm"], norms["pre_feedforward_layernorm"]
    else:
        after_attention, before_mlp = None, norms["post_attention_layernorm"]
    into_attention = _linears(attention, "qkv_proj", "q_proj", "k_proj", "v_proj")
    into_mlp = _linears(mlp, "gate_up_proj", "gate_proj", "up_proj")
    has_softcap = "attn_logit_softcapping" in inspect.unwrap(type(attention).forward).__code__.co_names
    return Layer(
        attention=Half(norms["input_layernorm"], into_attention, _linears(attention, "o_proj")[0], after_attention),
        mlp=Half(before_mlp, into_mlp, _linears(mlp, "down_proj")[0], norms.get("post_feedforward_layernorm")),
        query_norm=_norm(attention.q_norm) if hasattr(attention, "q_norm") else None,
        key_norm=_norm(attention.k_norm) if hasattr(attention, "k_norm") else None,
        rotary=rotary,
        scale=attention.scaling,
        softcap=attention.attn_logit_softcapping if has_softcap else None,
    )


def _linears(parent: nn.Module, *names: str) -> list[Linear]:
    children = [getattr(parent, name) for name in names if hasattr(parent, name)]
    return [Linear(child.weight, child.bias) for child in children]


def _norm(module: Any) -> Norm:
    weight = module.weight.to(torch.float32, copy=True)
    # Gemma's norms, which call their epsilon `eps`, store the weight less one.
    return Norm(weight + 1, module.eps) if hasattr(module, "eps") else Norm(weight, module.variance_epsilon)


def _is_known_code(model: PreTrainedModel) -> bool:
    """Activations are known by name, and rotary embeddings are called rather than replaced."""
    unknown = {
        _code(type(module).forward)
        for name, module in model.named_modules()
        if type(module) not in (nn.Linear, nn.Embedding, nn.Dropout, nn.ModuleList)
        and not name.endswith(("act_fn", "activation_fn", "rotary_emb"))
    }
    for family in sorted(_FAMILIES, key=lambda family: family not in type(model).__module__):  # to import few
        unknown.difference_update(_forward_codes(family))
        if not unknown:
            return True
    return False


def _source(family: str) -> ModuleType:
    return importlib.import_module(f"transformers.models.{family}.modeling_{family}")


def _forward_codes(family: str) -> Iterator[object]:
    source = _source(family)
    for name, member in vars(source).items():
        if name.endswith(("RMSNorm", "MLP", "Attention", "DecoderLayer", "WordEmbedding", "Model", "ForCausalLM")):
            is_text = name != "Gemma3Model"
            if is_text and member.__module__ == source.__name__:
                yield _code(member.forward)


def _code(function: Any) -> object:
    """What a function does, along with the functions of its file that it calls. Equal for copies."""
    function = inspect.unwrap(function)
    code = function.__code__
    callees = (function.__globals__.get(name) for name in code.co_names if name != "eager_attention_forward")
    own = [
        callee for callee in callees if isinstance(callee, FunctionType) and callee.__module__ == function.__module__
    ]
    return _instructions(code), tuple(map(_code, own))


def _instructions(code: CodeType) -> object:
    constants = (
        _instructions(value) if isinstance(value, CodeType) else value
        for value in code.co_consts[1:]  # the first is the docstring
    )
    return code.co_code, code.co_names, tuple(constants)
