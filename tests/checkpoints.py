"""Tiny checkpoints with random weights, and what transformers itself makes of them.

Their greedy output is varied and depends on distant tokens, so a wrong block or state shows in the tokens.
"""

import functools
import json
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

VOCAB_SIZE = 320
MAX_POSITIONS = 4096
WINDOW = 40
SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
END_OF_TEXT_ID = SPECIAL_TOKENS.index("<|im_end|>")
CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)

COMMON = {
    "vocab_size": VOCAB_SIZE,
    "max_position_embeddings": MAX_POSITIONS,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "bos_token_id": None,
    "eos_token_id": END_OF_TEXT_ID,
    "pad_token_id": 0,
    "tie_word_embeddings": False,
}
DENSE = COMMON | {"intermediate_size": 96, "num_key_value_heads": 2, "head_dim": 16}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_SLIDING, _FULL, _LINEAR = "sliding_attention", "full_attention", "linear_attention"


def _layers(*layer_types):
    return {"num_hidden_layers": len(layer_types), "layer_types": list(layer_types)}


_WINDOWED = DENSE | {"sliding_window": WINDOW} | _layers(_SLIDING, _SLIDING, _FULL)
_GEMMA = _WINDOWED | {"query_pre_attn_scalar": 4}
_DELTA = DENSE | _layers(_LINEAR, _FULL, _LINEAR)
_DELTA |= {
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_DELTA_EXPERTS = _DELTA | EXPERTS | {"shared_expert_intermediate_size": 32}
_MROPE = {
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.5,
        "mrope_section": [2, 1, 1],
    }
}
_GROUPED_EXPERTS = {"n_routed_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 32, "n_group": 4}
_GROUPED_EXPERTS |= {"topk_group": 2, "n_shared_experts": 1, "first_k_dense_replace": 1, "routed_scaling_factor": 1.5}
LATENT = COMMON | _GROUPED_EXPERTS | {"intermediate_size": 96, "num_key_value_heads": 4, "q_lora_rank": 32}
LATENT |= {"kv_lora_rank": 80, "qk_rope_head_dim": 16, "qk_nope_head_dim": 32, "v_head_dim": 16}
# With few heads, many of an index's scores would be exactly 0, and transformers breaks such ties in no fixed order.
_INDEXED = LATENT | {"index_topk": WINDOW, "index_n_heads": 24, "index_head_dim": 32}
_STREAMS = _DELTA | _MROPE | _layers(_LINEAR, "indexed_attention", _LINEAR, "indexed_attention") | {"hc_lowrank": 16}
_STREAMS |= {"indexer_budget": WINDOW, "indexer_compress_ratio": 4, "indexer_n_heads": 12, "indexer_head_dim": 32}
_NGRAMS = {"ple_layer_ids": [3], "heads_per_ngram": 2, "ngram_vocab_size_base": 100, "split_ngram_parts": 2}
_STREAMS_AND_NGRAMS = _STREAMS | EXPERTS | _NGRAMS | {"shared_expert_intermediate_size": 32}
BLOCK_INDEXED = DENSE | _layers("indexed_attention", _FULL, "indexed_attention") | {"num_local_experts": 8}
BLOCK_INDEXED |= {"mlp_layer_types": ["dense", "sparse", "sparse"], "dense_intermediate_size": 64, "swiglu_limit": 2.0}
BLOCK_INDEXED |= {"index_n_heads": 2, "index_head_dim": 32, "index_block_size": 8, "index_topk_blocks": 5}
BLOCK_INDEXED |= {"intermediate_size": 32, "shared_intermediate_size": 32}
_CHUNKED = DENSE | {"num_hidden_layers": 3, "no_rope_layers": [1, 0, 1], "attention_chunk_size": WINDOW}
_CHUNKED |= {"floor_scale": 16, "moe_layers": [0, 2], "num_local_experts": 4, "num_experts_per_tok": 2}
_CHUNKED |= {"intermediate_size_mlp": 64}
_FAR_QUERIES = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 128.0, "original_max_position_embeddings": 32}
_FAR_QUERIES |= {"llama_4_scaling_beta": 0.1, "mscale": 1.0, "mscale_all_dim": 1.0}
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
_QWEN_VISION = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 1, "out_hidden_size": 64}


def _multimodal(text, vision):
    return {"text_config": text, "vision_config": vision, "tie_word_embeddings": False}


CONFIGS = {
    "llama": DENSE,
    "qwen2": DENSE,
    "qwen3": DENSE | {"head_dim": 32},
    "qwen3_moe": DENSE | EXPERTS,
    "mixtral": DENSE | {"num_local_experts": 4, "sliding_window": WINDOW},
    "glm4_moe": DENSE | _GROUPED_EXPERTS | {"use_qk_norm": True, "attention_bias": True},
    "deepseek_v3": LATENT,
    "deepseek_v32": _INDEXED,
    "glm_moe_dsa": _INDEXED | {"num_hidden_layers": 4, "indexer_types": ["full", "shared", "full", "shared"]},
    "qwen4_text": _STREAMS,
    "qwen4_moe_text": _STREAMS_AND_NGRAMS,
    "minimax_m3_vl_text": BLOCK_INDEXED,
    "ministral3": DENSE | {"rope_parameters": _FAR_QUERIES},
    "phi3": DENSE,
    "gpt2": COMMON,
    "mistral": DENSE | {"sliding_window": WINDOW},
    "gemma2": _GEMMA | {"attn_logit_softcapping": 10.0, "final_logit_softcapping": 10.0},
    "gemma3_text": _GEMMA,
    "gpt_oss": _WINDOWED | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "llama4_text": _CHUNKED,
    "lfm2": DENSE | _layers("conv", _FULL, "conv") | {"block_auto_adjust_ff_dim": False},
    "granitemoehybrid": DENSE
    | _layers(_LINEAR, _FULL, _LINEAR)
    | {"mamba_n_heads": 8, "mamba_d_state": 16, "mamba_chunk_size": 32, "attention_multiplier": 0.25}
    | {"num_local_experts": 4, "shared_intermediate_size": 32, "logits_scaling": 2.0}
    | {"residual_multiplier": 0.7, "embedding_multiplier": 1.5},
    "qwen3_next": _DELTA_EXPERTS,
    "qwen3_5_text": _DELTA | _MROPE,
    "gemma3": _multimodal(_GEMMA, _VISION | {"image_size": 28, "patch_size": 14}) | {"mm_tokens_per_image": 4},
    "gemma4": _multimodal(
        _WINDOWED
        | _layers(_SLIDING, _SLIDING, _FULL, _SLIDING, _FULL)
        | {"num_kv_shared_layers": 2, "global_head_dim": 32, "final_logit_softcapping": 10.0}
        | {"vocab_size_per_layer_input": VOCAB_SIZE, "hidden_size_per_layer_input": 16},
        _VISION | {"num_key_value_heads": 1, "head_dim": 16, "position_embedding_size": 16},
    ),
    "qwen3_5": _multimodal(_DELTA | _MROPE, _QWEN_VISION),
    "qwen3_5_moe": _multimodal(_DELTA_EXPERTS | _MROPE, _QWEN_VISION),
    "llama4": _multimodal(_CHUNKED, _VISION | {"image_size": 28, "patch_size": 14}),
    "qwen4": _multimodal(_STREAMS, _QWEN_VISION),
    "qwen4_moe": _multimodal(_STREAMS_AND_NGRAMS, _QWEN_VISION),
    "mistral3": _multimodal(
        DENSE | {"model_type": "mistral", "sliding_window": None}, _VISION | {"model_type": "pixtral", "head_dim": 16}
    ),
}
ARCHITECTURES = tuple(CONFIGS)


def build(architecture, folder, seed=0, **changes):
    """Write a checkpoint into `folder`. `changes` are to its config, or are all of it for an unlisted architecture."""
    folder = Path(folder)
    config = transformers.AutoConfig.for_model(
        architecture, **json.loads(json.dumps(CONFIGS.get(architecture, {}) | changes))
    )
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(seed)
        built = _auto_class(config).from_config(config)
        for name, parameter in built.named_parameters():
            _randomize(name, parameter, built.get_submodule(".".join(name.split(".")[:-2])))
        for name, buffer in built.named_buffers():
            if name.endswith(("e_score_correction_bias", "expert_bias")):
                buffer.normal_(0, 0.1)
    built.generation_config = transformers.GenerationConfig(eos_token_id=END_OF_TEXT_ID, pad_token_id=0)
    built.save_pretrained(folder)
    _tokenizer().save_pretrained(folder)
    model.cache_clear()
    return folder


def logits(folder, token_ids):
    """transformers' own float32 logits, `[len(token_ids), vocab_size]`."""
    with torch.no_grad():
        return model(Path(folder))(input_ids=torch.tensor([list(token_ids)]), use_cache=False).logits[0]


def greedy(folder, prompt_ids, num_tokens):
    """transformers' own float32 greedy output, which goes on past end-of-text."""
    prompt = torch.tensor([list(prompt_ids)])
    output = model(Path(folder)).generate(
        prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=num_tokens, do_sample=False, eos_token_id=None
    )
    return output[0, prompt.shape[1] :].tolist()


def _auto_class(config):
    multimodal = "vision_config" in config.sub_configs
    return transformers.AutoModelForImageTextToText if multimodal else transformers.AutoModelForCausalLM


@functools.lru_cache(maxsize=32)
def model(folder):
    """As transformers loads it, with its towers if it has any."""
    auto_class = _auto_class(transformers.AutoConfig.from_pretrained(folder))
    return auto_class.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def _randomize(name, parameter, layer):
    """transformers' initial weights are so small that each token would all but decide the next alone."""
    if name.endswith("A_log"):
        parameter.uniform_(-6, -2)  # states that last for hundreds of tokens
    elif (
        name.endswith(("q_norm.weight", "k_norm.weight", "q_layernorm.weight", "k_layernorm.weight"))
        and parameter.mean() > 0.5
        and "indexer" not in name
    ):
        # Scores with a spread of 2.5: sharp enough to single tokens out, and too soft to amplify rounding.
        parameter.normal_((2.5 / layer.scaling / len(parameter) ** 0.5) ** 0.5, 0.1)
    elif parameter.ndim == 1:
        parameter.add_(torch.randn_like(parameter), alpha=1.0 if name.endswith("sinks") else 0.1)
    elif name.endswith("conv.out_proj.weight"):
        parameter.normal_(0, 0.02)  # or short convolutions drown attention
    elif name.endswith(("conv.weight", "conv1d.weight")):
        parameter.normal_(0, 0.5)
    else:
        parameter.normal_(0, 0.15)


def _tokenizer():
    """Bytes, and some pairs of letters to fill the vocabulary."""
    pairs = [(first, second) for first in "Ġetaoins" for second in "etaoinsr"]
    tokens = [*SPECIAL_TOKENS, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    merges = pairs[: VOCAB_SIZE - len(tokens)]
    tokens += map("".join, merges)
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<|im_end|>", pad_token="<|endoftext|>", chat_template=CHATML
    )
