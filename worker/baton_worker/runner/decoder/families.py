"""The tables that say which models, and which parts of models, Baton's fused kernels can compute.

Only what is listed here is fused, because a model's module names prove little. Granite, SmolLM3 and Cohere have the
same modules as Llama but compute something slightly different. The difference is so small that the start-up check could
mistake it for the rounding of bfloat16. A model that is not listed still runs, on the general path.

To add an entry, read its forward pass in transformers. The tests compare every entry with transformers in float32.
"""

from typing import Literal

from msgspec import Struct, structs


class Family(Struct, frozen=True, kw_only=True):
    """How a family's decoder differs from Llama's.

    What a module shows by its own parts is not stated here: biases, sinks, norms of queries and keys, experts and their
    groups, and the share of a head that is rotated.
    """

    # A layer's norms before its mixer and before its feed-forward, and those after them, if it has any.
    input_norms: tuple[str, str] = ("input_layernorm", "post_attention_layernorm")
    output_norms: tuple[str, str] | None = None
    final_norm: str = "norm"
    # There are several residual streams. The input norms and the final norm are then the gates that mix them.
    has_streams: bool = False
    # An RMS norm multiplies by its weight plus this offset, and keeps its epsilon in this attribute.
    norm_offset: float = 0.0
    epsilon_attribute: str = "variance_epsilon"

    # Attention's modules. Some checkpoints store the three projections as one matrix.
    qkv_projections: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")
    qk_norms: tuple[str, str] = ("q_norm", "k_norm")
    output_projection: str = "o_proj"
    has_latent_attention: bool = False
    # The indexer's rotary embedding turns adjacent pairs of numbers, and not two halves.
    index_turns_pairs: bool = False
    # The query's projection also gives a gate for the attention's result.
    has_output_gate: bool = False
    # Which layers see only the last `sliding_window` tokens, or only their own chunk of `attention_chunk_size`.
    windows: Literal["none", "all", "by layer type"] = "none"
    # Layers with a sliding window have other rotary frequencies than layers with full attention.
    has_rotary_per_layer_type: bool = False
    # The rotary embedding gives each cosine and sine twice, once for each half of a head; or once; or it gives complex
    # numbers, which turn adjacent pairs of a head's numbers.
    angles: Literal["twice", "once", "complex"] = "twice"
    # Queries are scaled up by the logarithm of their position.
    scales_far_queries: bool = False
    # The family applies the config's `attn_logit_softcapping` and `final_logit_softcapping`, where they are set.
    has_attention_softcap: bool = False
    has_logit_softcap: bool = False

    # A layer's feed-forward modules, whose results add up.
    feed_forwards: tuple[str, ...] = ("mlp",)
    # These are `Routing.is_sigmoid` and `Routing.epsilon`.
    has_sigmoid_router: bool = False
    router_epsilon: float = 0.0
    # A chosen expert's score, which is not normalized, multiplies its input instead of its result.
    weights_expert_inputs: bool = False

    # The token embeddings are multiplied by the embedding's `embed_scale`.
    scales_embedding: bool = False
    # The family applies the config's `embedding_multiplier`, `residual_multiplier` and `logits_scaling`.
    has_multipliers: bool = False
    # When transformers' plan has divided the model among ranks, each rank's part can be read as a decoder.
    can_shard: bool = False
    # transformers' own layers can run over Baton's cache, where the kernels refuse the model.
    has_general_path: bool = True


_LLAMA = Family(can_shard=True)
_QWEN = Family(can_shard=True, windows="by layer type")
_GEMMA = Family(
    input_norms=("input_layernorm", "pre_feedforward_layernorm"),
    output_norms=("post_attention_layernorm", "post_feedforward_layernorm"),
    norm_offset=1.0,
    epsilon_attribute="eps",
    windows="by layer type",
    has_logit_softcap=True,
    scales_embedding=True,
    can_shard=True,
)
_QWEN_HYBRID = Family(norm_offset=1.0, epsilon_attribute="eps", has_output_gate=True)
_DEEPSEEK = Family(has_latent_attention=True, has_sigmoid_router=True, router_epsilon=1e-20)
_QWEN_STREAMS = structs.replace(
    _QWEN_HYBRID,
    input_norms=("attn_hyper_connection", "mlp_hyper_connection"),
    final_norm="hyper_connection_mixer",
    has_streams=True,
    has_general_path=False,
)
_LFM = Family(
    input_norms=("operator_norm", "ffn_norm"),
    final_norm="embedding_norm",
    qk_norms=("q_layernorm", "k_layernorm"),
    output_projection="out_proj",
    feed_forwards=("feed_forward",),
    has_sigmoid_router=True,
    router_epsilon=1e-6,
)

# The keys are the `model_type` of a text model's config.
FAMILIES = {
    # Dense
    "llama": _LLAMA,
    "mistral": Family(can_shard=True, windows="all"),
    "ministral3": Family(can_shard=True, windows="all", scales_far_queries=True),
    "qwen2": _QWEN,
    "qwen3": _QWEN,
    "qwen3_vl_text": Family(),
    "phi3": Family(qkv_projections=("qkv_proj",), windows="all"),
    "gemma2": structs.replace(_GEMMA, has_attention_softcap=True),
    "gemma3_text": structs.replace(_GEMMA, has_rotary_per_layer_type=True),
    # transformers runs these three with Llama's classes.
    "exaone": _LLAMA,
    "internlm3": _LLAMA,
    "iquestcoder": _LLAMA,
    # Experts
    "qwen3_moe": Family(windows="all"),
    "qwen3_vl_moe_text": Family(),
    "mixtral": Family(windows="all"),
    "gpt_oss": Family(windows="by layer type", angles="once"),
    "glm4_moe": Family(has_sigmoid_router=True, router_epsilon=1e-20),
    "llama4_text": Family(
        windows="by layer type",
        angles="complex",
        feed_forwards=("feed_forward",),
        has_sigmoid_router=True,
        weights_expert_inputs=True,
        has_general_path=False,
    ),
    # Latent attention
    "deepseek_v3": _DEEPSEEK,
    "glm4_moe_lite": _DEEPSEEK,
    "mistral4": structs.replace(_DEEPSEEK, has_sigmoid_router=False, scales_far_queries=True),
    # Indexed attention
    "deepseek_v32": structs.replace(_DEEPSEEK, has_general_path=False),
    "glm_moe_dsa": structs.replace(_DEEPSEEK, index_turns_pairs=True, has_general_path=False),
    "minimax_m3_vl_text": Family(
        norm_offset=1.0, epsilon_attribute="eps", has_sigmoid_router=True, has_general_path=False
    ),
    "qwen4_text": _QWEN_STREAMS,
    "qwen4_moe_text": _QWEN_STREAMS,
    # Recurrent hybrids
    "qwen3_next": _QWEN_HYBRID,
    "qwen3_5_text": _QWEN_HYBRID,
    "qwen3_5_moe_text": _QWEN_HYBRID,
    "lfm2": _LFM,
    "lfm2_moe": _LFM,
    "granitemoehybrid": Family(feed_forwards=("block_sparse_moe", "shared_mlp"), has_multipliers=True),
}

# The recurrent mixers that have kernels, on either path. The keys are the names of transformers' classes.
RECURRENT_MIXERS = {
    **dict.fromkeys(("Lfm2ShortConv", "Lfm2MoeShortConv"), "short convolution"),
    **dict.fromkeys(("Qwen3NextGatedDeltaNet", "Qwen3_5GatedDeltaNet", "Qwen3_5MoeGatedDeltaNet"), "gated delta rule"),
    **dict.fromkeys(("Qwen4TextGatedDeltaNet", "Qwen4MoeTextGatedDeltaNet"), "gated delta rule"),
    **dict.fromkeys(("GraniteMoeHybridMambaLayer", "Mamba2Mixer", "BambaMixer", "NemotronHMamba2Mixer"), "Mamba-2"),
}


class MlpFamily(Struct, frozen=True):
    """The attributes in which a class that computes `down(activation(gate(x)) * up(x))` keeps its parts."""

    gate_up_projections: tuple[str, ...]
    down_projection: str
    activation: str | None  # None if the class always uses SiLU
    is_clamped: bool = False  # It has gpt-oss's gate instead, with `swiglu_alpha` and `swiglu_limit`.


_LIKE_LLAMA_MLP = """
    AfmoeMLP AriaSharedExpertsMLP AXK1MLP AXK2MLP BambaMLP BltMLP CohereMLP Cohere2MLP Cohere2MoeMLP CohereCompassMLP
    CwmMLP DeepseekV2MLP DeepseekV3MLP DeepseekV32MLP DiffLlamaMLP DogeMLP Dots1MLP Dots3NoteTextMLP Emu3MLP Ernie4_5MLP
    Ernie4_5_MoeMLP Exaone4MLP ExaoneMoeMLP FlexOlmoMLP FlintMLP GemmaMLP Gemma2MLP Gemma3MLP Gemma4TextMLP
    Gemma4UnifiedTextMLP Glm4MoeMLP Glm4MoeLiteMLP GlmMoeDsaMLP GraniteMLP GraniteSWAMLP HeliumMLP HrmTextMLP
    HunYuanDenseV1MLP HunYuanMoEV1MLP HYV3MLP HYV4MLP HyperCLOVAXMLP JambaMLP KimiLinearMLP Kolibri1MLP Kolibri1_1MLP
    LagunaMLP LaraMiniMLP LlamaMLP LongcatFlashMLP MellumMLP MiMoV2FlashMLP MiniCPM3MLP MiniCPM5MoeMLP MinistralMLP
    Ministral3MLP MistralMLP Mistral4MLP
    MllamaTextMLP OlmoMLP Olmo2MLP Olmo3MLP OlmoHybridMLP OlmoeMLP Qwen2MLP Qwen2MoeMLP
    Qwen3MLP Qwen3_5MLP Qwen3_5MoeMLP Qwen3MoeMLP Qwen3NextMLP Qwen4TextMLP Qwen4ExpTextMLP Qwen4MoeTextMLP SmolLM3MLP
    Qwen3VLTextMLP Qwen3VLMoeTextMLP SolarOpenMLP StableLmMLP VaultGemmaMLP YoutuMLP ZambaMLP
"""

# The gated MLPs that have kernels, on either path. The keys are the names of transformers' classes.
MLP_FAMILIES = {
    **dict.fromkeys(_LIKE_LLAMA_MLP.split(), MlpFamily(("gate_proj", "up_proj"), "down_proj", "act_fn")),
    "Llama4TextMLP": MlpFamily(("gate_proj", "up_proj"), "down_proj", "activation_fn"),
    "MiniMaxM3VLDenseMLP": MlpFamily(("gate_up_proj",), "down_proj", None, is_clamped=True),
    "Phi3MLP": MlpFamily(("gate_up_proj",), "down_proj", "activation_fn"),
    **dict.fromkeys(("Lfm2MLP", "Lfm2MoeMLP", "Lfm3MLP"), MlpFamily(("w1", "w3"), "w2", None)),
    **dict.fromkeys(
        ("GraniteMoeHybridMLP", "GraniteMoeSharedMLP", "GraniteMoeSWAMLP"),
        MlpFamily(("input_linear",), "output_linear", "activation"),
    ),
}
