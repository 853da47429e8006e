"""The text model of a multimodal checkpoint gives the tokens of the whole model in transformers, on any path."""

import functools
import json

import pytest
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, Mistral4ForCausalLM

from baton_shared.checkpoint import Checkpoint
from baton_worker.runner.device import survey
from tests import checkpoints
from tests.checkpoints import DENSE, EXPERTS, LATENT
from tests.steps import load
from tests.worker.engine import test_models
from tests.worker.engine.test_models import Model

VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
QWEN_VISION = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 1, "out_hidden_size": 64}
QWEN = DENSE | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}}
FAR_QUERIES = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 128.0, "original_max_position_embeddings": 32}
MISTRAL4 = LATENT | {"rope_parameters": FAR_QUERIES | {"llama_4_scaling_beta": 0.1, "mscale_all_dim": 1.0}}


TOWERS = ("vis", "connector", "projector")


def wrapped(text, vision=VISION, **outer):
    return {"text_config": text, "vision_config": vision, "tie_word_embeddings": False} | outer


CONFIGS = {
    "idefics3": wrapped(DENSE | {"model_type": "llama", "tie_word_embeddings": True}),
    "smolvlm": wrapped(DENSE | {"model_type": "llama"}),
    "kimi_k25": wrapped(LATENT | {"model_type": "kimi_k2"}, projection_hidden_size=16),
    "qwen3_vl": wrapped(QWEN, QWEN_VISION, tie_word_embeddings=True),
    "qwen3_vl_moe": wrapped(QWEN | EXPERTS | {"moe_intermediate_size": 48}, QWEN_VISION),
    "mistral3": wrapped(MISTRAL4 | {"model_type": "mistral4"}, VISION | {"model_type": "pixtral", "head_dim": 16}),
    "mistral4": MISTRAL4,
    "minimax_m3_vl": wrapped(checkpoints.CONFIGS["minimax_m3_vl_text"], VISION, projector_hidden_size=16),
    "llama4": wrapped(
        checkpoints.CONFIGS["llama4_text"],
        VISION | {"vision_output_dim": 16, "projector_input_dim": 16, "projector_output_dim": 16, "image_size": 28},
    ),
}
# A tensor that each published checkpoint has, and its shape at these sizes.
PUBLISHED = {
    "idefics3": ("model.text_model.norm.weight", (64,)),
    "kimi_k25": ("language_model.model.layers.1.mlp.experts.7.down_proj.weight", (64, 32)),
    "qwen3_vl": ("model.language_model.norm.weight", (64,)),
    "qwen3_vl_moe": ("model.language_model.layers.0.mlp.experts.gate_up_proj", (4, 64, 96)),
    "llama4": ("language_model.model.layers.0.feed_forward.experts.gate_up_proj", (4, 64, 192)),
    "mistral3": ("language_model.model.norm.weight", (64,)),
}


def build(name, folder):
    checkpoints.build(name, folder, **CONFIGS[name])
    tensors = {key: tensor.clone() for key, tensor in load_file(folder / "model.safetensors").items()}
    if name == "qwen3_vl_moe":
        tensors |= {key: tensor.mT.contiguous() for key, tensor in tensors.items() if ".experts." in key}
        save_file(tensors, folder / "model.safetensors")
    if name == "kimi_k25":
        tensors = {key.replace("model.blocks.", "model.layers."): tensor for key, tensor in tensors.items()}
        save_file(tensors, folder / "model.safetensors")
        config = json.loads((folder / "config.json").read_text())
        config["text_config"]["model_type"] = "kimi_k2"
        (folder / "config.json").write_text(json.dumps(config))
    if name in PUBLISHED:
        key, shape = PUBLISHED[name]
        assert tensors[key].shape == shape
    return folder


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return functools.cache(lambda name: Model(build(name, tmp_path_factory.mktemp(name))))


@pytest.fixture(params=CONFIGS)
def model(request, models, monkeypatch):
    if request.param == "mistral4":
        monkeypatch.setattr(AutoModelForCausalLM, "from_config", Mistral4ForCausalLM._from_config)
        monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", Mistral4ForCausalLM.from_pretrained)
    return models(request.param)


async def test_batched_and_then_warm(model):
    await test_models.test_batched_and_then_warm(model)


@pytest.mark.slow
async def test_split_preempted_and_reset(model):
    await test_models.test_split_cold_and_warm(model)
    await test_models.test_preempted_under_a_tiny_pool(model)
    await test_models.test_reset_in_mid_flight(model)


async def test_kimi_as_transformers_saves_it(tmp_path):
    await test_models.test_batched_and_then_warm(Model(checkpoints.build("kimi_k25", tmp_path, **CONFIGS["kimi_k25"])))


def test_the_config_alone_gives_the_size_and_a_model_with_random_weights(model):
    parameters = checkpoints.model(model.folder).named_parameters()
    num_text = sum(each.numel() for name, each in parameters if not any(part in name for part in TOWERS))
    assert survey.weight_bytes(Checkpoint.open(str(model.folder)), "float32") == 4 * num_text
    assert load(model.folder, random_weights=True).vocab_size == checkpoints.VOCAB_SIZE
