"""The tables that say which models, and which parts of models, Baton's fused kernels can compute.

Only what is listed here is fused, because a model's module names prove little. Granite, SmolLM3 and Cohere have the
same modules as Llama but compute something slightly different. The difference is so small that the start-up check could
mistake it for the rounding of bfloat16. A model that is not listed still runs, on the general path.

To add an entry, read its forward pass in transformers. The tests compare every entry with transformers in float32.
"""

from msgspec import Struct, structs


class Family(Struct, frozen=True, kw_only=True):
    """How a family of dense decoders differs from Llama.

    Biases, sliding windows and the share of a head that is rotated are not stated, since they are read from the model.
    """

    # The names of the projections into attention and into the MLP. Some checkpoints store each group as one matrix.
    qkv_projections: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")
    gate_up_projections: tuple[str, ...] = ("gate_proj", "up_proj")
    # The field of the config that names the MLP's activation.
    activation_field: str = "hidden_act"
    # An RMS norm multiplies by its weight plus this offset.
    norm_offset: float = 0.0
    # The attribute in which an RMS norm keeps its epsilon.
    epsilon_attribute: str = "variance_epsilon"
    # Each head of the queries and keys is normalized before its rotary embedding.
    has_qk_norm: bool = False
    # The outputs of attention and of the MLP are normalized before they are added to the residual stream.
    has_output_norms: bool = False
    # The token embeddings are multiplied by the embedding's `embed_scale`.
    scales_embedding: bool = False
    # Layers with a sliding window have other rotary frequencies than layers with full attention.
    has_rotary_per_layer_type: bool = False
    # The family applies the config's `attn_logit_softcapping` and `final_logit_softcapping`, where they are set.
    has_attention_softcap: bool = False
    has_logit_softcap: bool = False


_LLAMA = Family()
_GEMMA = Family(
    activation_field="hidden_activation",
    norm_offset=1.0,
    epsilon_attribute="eps",
    has_output_norms=True,
    scales_embedding=True,
    has_logit_softcap=True,
)

# The keys are the `model_type` of a text model's config.
FAMILIES = {
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "qwen2": _LLAMA,
    "qwen3": Family(has_qk_norm=True),
    "phi3": Family(qkv_projections=("qkv_proj",), gate_up_projections=("gate_up_proj",)),
    "gemma2": structs.replace(_GEMMA, has_attention_softcap=True),
    "gemma3_text": structs.replace(_GEMMA, has_qk_norm=True, has_rotary_per_layer_type=True),
    # transformers runs these three with Llama's classes.
    "exaone": _LLAMA,
    "internlm3": _LLAMA,
    "iquestcoder": _LLAMA,
}


class MlpFamily(Struct, frozen=True):
    """The attributes in which a class that computes `down(activation(gate(x)) * up(x))` keeps its parts."""

    gate_up_projections: tuple[str, ...]
    down_projection: str
    activation: str | None  # None if the class always uses SiLU


_LIKE_LLAMA_MLP = """
    AfmoeMLP AriaSharedExpertsMLP AXK1MLP AXK2MLP BambaMLP BltMLP CohereMLP Cohere2MLP Cohere2MoeMLP CohereCompassMLP
    CwmMLP DeepseekV2MLP DeepseekV3MLP DeepseekV32MLP DiffLlamaMLP DogeMLP Dots1MLP Dots3NoteTextMLP Emu3MLP Ernie4_5MLP
    Ernie4_5_MoeMLP Exaone4MLP ExaoneMoeMLP FlexOlmoMLP FlintMLP GemmaMLP Gemma2MLP Gemma3MLP Gemma4TextMLP
    Gemma4UnifiedTextMLP Glm4MoeMLP Glm4MoeLiteMLP GlmMoeDsaMLP GraniteMLP GraniteSWAMLP HeliumMLP HrmTextMLP
    HunYuanDenseV1MLP HunYuanMoEV1MLP HYV3MLP HYV4MLP HyperCLOVAXMLP JambaMLP KimiLinearMLP Kolibri1MLP Kolibri1_1MLP
    LagunaMLP LaraMiniMLP LlamaMLP LongcatFlashMLP MellumMLP MiMoV2FlashMLP MiniCPM3MLP MiniCPM5MoeMLP MinistralMLP
    Ministral3MLP MistralMLP MllamaTextMLP OlmoMLP Olmo2MLP Olmo3MLP OlmoHybridMLP OlmoeMLP Qwen2MLP Qwen2MoeMLP
    Qwen3MLP Qwen3_5MLP Qwen3_5MoeMLP Qwen3MoeMLP Qwen3NextMLP Qwen4TextMLP Qwen4ExpTextMLP Qwen4MoeTextMLP SmolLM3MLP
    SolarOpenMLP StableLmMLP VaultGemmaMLP YoutuMLP ZambaMLP
"""

# The gated MLPs that the general path fuses on a CPU. The keys are the names of transformers' classes.
MLP_FAMILIES = {
    **dict.fromkeys(_LIKE_LLAMA_MLP.split(), MlpFamily(("gate_proj", "up_proj"), "down_proj", "act_fn")),
    **dict.fromkeys(("Lfm2MLP", "Lfm2MoeMLP", "Lfm3MLP"), MlpFamily(("w1", "w3"), "w2", None)),
    **dict.fromkeys(
        ("GraniteMoeHybridMLP", "GraniteMoeSharedMLP", "GraniteMoeSWAMLP"),
        MlpFamily(("input_linear",), "output_linear", "activation"),
    ),
}
