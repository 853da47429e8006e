"""Finds the text model in a checkpoint, and the class that computes its logits."""

from typing import Any

import transformers
from torch import Tensor, nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModel, PreTrainedConfig, PreTrainedModel
from transformers.conversion_mapping import get_checkpoint_conversion_mapping, register_checkpoint_conversion_mapping
from transformers.modeling_outputs import CausalLMOutput

# In these multimodal models, a prompt of only text passes through the text model unchanged. Other multimodal models
# shift the positions or change the mask. The start-up check would miss that, because it runs only the text model.
MULTIMODAL_TYPES = frozenset(
    {"gemma3", "gemma4", "idefics3", "kimi_k25", "llama4", "minimax_m3_vl", "mistral3", "smolvlm"}
    | {"qwen3_5", "qwen3_5_moe", "qwen3_vl", "qwen3_vl_moe", "qwen4", "qwen4_moe"}
)
# The prefixes under which multimodal checkpoints keep their text model. Vision and audio weights are never read.
TEXT_MODEL_KEYS = {
    r"^language_model\.lm_head\.": "lm_head.",
    r"^language_model\.model\.blocks\.": "model.layers.",  # Kimi K2.5, when transformers has saved it again
    r"^language_model\.model\.": "model.",
    r"^model\.language_model\.": "model.",
    r"^model\.text_model\.": "model.",
}


class TextModelWithHead(PreTrainedModel):
    """For a text model that transformers gives an output head only as part of its multimodal model."""

    base_model_prefix = "model"
    _tied_weights_keys = {"lm_head.weight": "model.embed_tokens.weight"}  # noqa: RUF012

    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__(config)
        self.model = AutoModel.from_config(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()  # type: ignore[no-untyped-call]

    def forward(self, logits_to_keep: int | Tensor = 0, **inputs: Any) -> CausalLMOutput:
        rows = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
        return CausalLMOutput(logits=self.lm_head(self.model(**inputs).last_hidden_state[:, rows]))


# Qwen3-VL's published experts are transposed. transformers knows that only of the multimodal model.
register_checkpoint_conversion_mapping(
    TextModelWithHead.__name__, get_checkpoint_conversion_mapping("qwen3_vl_moe"), overwrite=True
)
# The same goes for the names of MiniMax M3's published tensors.
register_checkpoint_conversion_mapping(
    "MiniMaxM3VLForCausalLM", get_checkpoint_conversion_mapping("minimax_m3_vl"), overwrite=True
)


def text_config(outer: PreTrainedConfig) -> PreTrainedConfig:
    """The config of a multimodal model's text model."""
    config = outer.get_text_config()
    # The output head belongs to the outer model. Llama 4's text model has it instead.
    if outer.model_type != "llama4":
        config.tie_word_embeddings = outer.tie_word_embeddings
    return config


def model_class(config: PreTrainedConfig) -> Any:
    """The class that gives this text model's logits, or None if it is not a decoder-only language model."""
    if config.model_type in ("qwen3_vl_text", "qwen3_vl_moe_text"):
        return TextModelWithHead
    if config.model_type == "mistral4":  # transformers lists this class only among its multimodal models.
        return transformers.Mistral4ForCausalLM
    return None if config.is_encoder_decoder else MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
