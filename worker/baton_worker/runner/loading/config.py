"""Decides from a checkpoint's config whether the model can be served, before any weights are downloaded."""

from typing import Any

from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig

from baton_shared.checkpoint import Checkpoint, rope_sets, scaled_positions
from baton_shared.errors import StartupError
from baton_worker.runner import transformers_private
from baton_worker.runner.decoder.families import FAMILIES
from baton_worker.runner.loading.text_models import MULTIMODAL_TYPES, model_class, text_config

_LAYER_TYPES = frozenset(
    {"full_attention", "sliding_attention", "linear_attention", "conv", "hybrid", "hybrid_sliding", "moe", "mlp"}
)


class UnservableError(StartupError):
    """The model is refused, because Baton would not compute it correctly."""

    def __init__(self, model_type: str, cause: str) -> None:
        super().__init__(
            f"This {model_type} model cannot be served: {cause}. Families that work include Llama, Qwen, Gemma, "
            "Mistral, Phi and gpt-oss, and the recurrent hybrids LFM2, Granite 4, Qwen3-Next and Qwen3.5."
        )


class QuantizedError(StartupError):
    def __init__(self, scheme: str) -> None:
        super().__init__(
            f"This checkpoint is quantized ({scheme}). Baton has no kernels for that, and expanding it would take "
            "several times the memory. Use the model's bfloat16, float16 or float32 checkpoint."
        )


def describe(error: Exception) -> str:
    """A library's error on one line."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


def servable_config(checkpoint: Checkpoint) -> PreTrainedConfig:
    """The config of the checkpoint's text model, or a `StartupError` if it shows that the model cannot be served."""
    _refuse_quantized(checkpoint)
    model_type = str(checkpoint.config.get("model_type", "untyped"))
    if model_type not in CONFIG_MAPPING:
        raise UnservableError(model_type, "transformers does not define it, and a checkpoint's own code is never run")
    try:
        outer = AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=False)
    except Exception as error:  # each config class validates in its own way
        raise StartupError(f"{checkpoint.folder / 'config.json'} is not valid. {describe(error)}") from error

    config: PreTrainedConfig = outer
    if model_type in MULTIMODAL_TYPES:
        config = text_config(outer)
    elif "text_config" in outer.sub_configs:
        raise UnservableError(model_type, f"the multimodal layouts served are {', '.join(sorted(MULTIMODAL_TYPES))}")
    if model_class(config) is None:
        raise UnservableError(model_type, "it is not a decoder-only language model")
    if config.model_type not in FAMILIES:  # Baton's own decoder does not run transformers' layers.
        _require_general_path(config, model_type)
    return config


def _require_general_path(config: PreTrainedConfig, model_type: str) -> None:
    """Refuses a model whose own layers cannot be run over Baton's cache."""
    if not transformers_private.can_replace_attention(model_class(config)):
        raise UnservableError(model_type, "its attention does not go through transformers' AttentionInterface")
    if unknown := set(getattr(config, "layer_types", None) or ()) - _LAYER_TYPES:
        raise UnservableError(model_type, f"it has {', '.join(sorted(unknown))} layers")


def stable_positions(config: PreTrainedConfig) -> int | None:
    """The longest sequence in which a token's keys do not depend on how many tokens follow it.

    LongRoPE changes every position's frequencies once a sequence passes the original length, which would void all its
    cached blocks. Dynamic RoPE does the same, but only past `max_position_embeddings`.
    """
    rope = getattr(config, "rope_parameters", None)
    limits = [
        parameters["original_max_position_embeddings"]
        for parameters in rope_sets(rope)
        if parameters.get("rope_type") == "longrope"
    ]
    stated = getattr(config, "max_position_embeddings", None)
    return min(filter(None, [*limits, scaled_positions(stated, rope)]), default=None)


def _refuse_quantized(checkpoint: Checkpoint) -> None:
    if (checkpoint.folder / "hf_quant_config.json").is_file():
        raise QuantizedError("modelopt")
    for key in ("quantization_config", "compression_config", "quantization"):
        if scheme := checkpoint.text_config.get(key) or checkpoint.config.get(key):
            raise QuantizedError(_scheme_name(scheme) if isinstance(scheme, dict) else str(scheme))


def _scheme_name(scheme: dict[str, Any]) -> str:
    if scheme.get("load_in_4bit") or scheme.get("load_in_8bit"):
        return "bitsandbytes"
    return str(scheme.get("quant_method") or (f"{scheme['bits']}-bit" if "bits" in scheme else "an unnamed method"))
