"""Each field of transformers' GenerationConfig is honoured as `generate` does, refused by name, or harmless."""

import asyncio
from types import SimpleNamespace

import msgspec
import pytest
import torch
from transformers import GenerationConfig

from baton_router.intake.request import RequestOptions
from baton_router.intake.sampling import ModelDefaults, resolve_sampling
from baton_shared.checkpoint import Checkpoint
from baton_shared.errors import StartupError
from baton_shared.sampling import Sampling
from baton_worker.settings import WorkerSettings
from tests import checkpoints, steps
from tests.engines import generate, running

PROMPT = steps.random_tokens(20)
NUM_TOKENS = 24
LOOP = [[[10], 90.0], [[11], 75.0], [[12], 60.0]]

# For each field, a config in which it changes the output. `t` is the output without any of them.
RULES = {
    "repetition_penalty": lambda t: {"repetition_penalty": 1.5, "sequence_bias": LOOP},
    "max_new_tokens": lambda t: {"max_new_tokens": 5},
    "eos_token_id": lambda t: {"eos_token_id": [t[3], t[6]]},
    "min_new_tokens": lambda t: {"min_new_tokens": 4, "min_length": 40, "eos_token_id": 10, "sequence_bias": LOOP},
    "min_length": lambda t: {"min_length": len(PROMPT) + 4, "eos_token_id": 10, "sequence_bias": LOOP},
    "suppress_tokens": lambda t: {"suppress_tokens": [t[2], t[5], 10**6]},
    "begin_suppress_tokens": lambda t: {"begin_suppress_tokens": [10], "sequence_bias": LOOP},
    "bad_words_ids": lambda t: {"bad_words_ids": [[10, 10, 10], [11, 10], [12]], "sequence_bias": LOOP},
    "sequence_bias": lambda t: {"sequence_bias": [[[PROMPT[-1], 7], 40.0], [[7, 8], 30.0], [[7, 8, 9], 30.0]]},
    "no_repeat_ngram_size": lambda t: {"no_repeat_ngram_size": 3, "sequence_bias": LOOP},
}
DEFAULTS = {"temperature": 0.5, "top_k": 7, "top_p": 0.5, "min_p": 0.1, "stop_strings": ("a", "b")}
REFUSED = {
    **{"num_beams": 2, "constraints": [1], "force_words_ids": [[1]], "dola_layers": "high", "penalty_alpha": 0.6},
    **{"guidance_scale": 2.0, "encoder_repetition_penalty": 1.2, "encoder_no_repeat_ngram_size": 2},
    **{"exponential_decay_length_penalty": [5, 1.1], "forced_bos_token_id": 0, "forced_eos_token_id": 0},
    **{"token_healing": True, "watermarking_config": {"bias": 2.0}},
    **{"typical_p": 0.9, "epsilon_cutoff": 0.001, "eta_cutoff": 0.001, "top_h": 0.4},
}
HARMLESS = {
    "only for beam search, which is refused": "early_stopping length_penalty num_beam_groups diversity_penalty",
    "how much to generate is the request's choice": "max_length max_time num_return_sequences",
    "not for the output of a decoder": "pad_token_id bos_token_id decoder_start_token_id",
    "the same distribution": "renormalize_logits remove_invalid_values",
    "what is returned": "output_attentions output_hidden_states output_scores output_logits return_dict_in_generate",
    "how it is computed": """use_cache cache_implementation cache_config max_cache_len compile_config disable_compile
        continuous_batching_config low_memory prefill_chunk_size""",
    "speculation": """use_mtp is_assistant num_assistant_tokens num_assistant_tokens_schedule speculation_type
        assistant_confidence_threshold prompt_lookup_num_tokens max_matching_ngram_size assistant_early_exit
        assistant_lookbehind target_lookbehind assistant_ensemble_weight""",
    "about the file": "transformers_version _commit_hash _from_model_config",
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return checkpoints.build("llama", tmp_path_factory.mktemp("llama"))


def defaults_of(folder, config):
    return ModelDefaults.of(msgspec.structs.replace(Checkpoint.open(str(folder)), generation_config=config))


def sampling_of(folder, config, grammar=None, **options):
    request = SimpleNamespace(
        options=RequestOptions(**options), max_tokens=None, num_choices=1, num_logprobs=None, score_prompt=False
    )
    sampling = resolve_sampling(request, defaults_of(folder, config), NUM_TOKENS, grammar, None)
    return msgspec.msgpack.decode(msgspec.msgpack.encode(sampling), type=Sampling)


def from_transformers(folder, config):
    prompt = torch.tensor([PROMPT])
    config = {"max_new_tokens": NUM_TOKENS} | config
    output = checkpoints.model(folder).generate(prompt, attention_mask=torch.ones_like(prompt), **config)
    return output[0, len(PROMPT) :].tolist()


def test_every_field_is_accounted_for():
    harmless = " ".join(HARMLESS.values()).split()
    assert set(vars(GenerationConfig())) <= {*RULES, *DEFAULTS, "do_sample", *REFUSED, *harmless}


@pytest.mark.parametrize(
    ("field", "changes"),
    [*((field, {}) for field in RULES), *(("no_repeat_ngram_size", {"no_repeat_ngram_size": n}) for n in (1, 2))],
)
async def test_a_rule_gives_the_tokens_of_transformers(folder, field, changes):
    config = {"do_sample": False} | RULES[field](checkpoints.greedy(folder, PROMPT, NUM_TOKENS)) | changes
    expected = from_transformers(folder, config)
    assert expected != from_transformers(folder, {key: value for key, value in config.items() if key != field})
    sampling = msgspec.structs.asdict(sampling_of(folder, config))
    settings = WorkerSettings(model="", block_size=steps.BLOCK_SIZE)
    async with running(steps.load(folder), settings) as context, running(steps.load(folder), settings) as generation:
        assert (await generate(generation, PROMPT, **sampling)).tokens == expected
        assert (await generate(generation, PROMPT, context=context, **sampling)).tokens == expected
        while generation.scheduler.running:  # A step that was scheduled ahead outlasts the stop token.
            await asyncio.sleep(0.001)


def test_plain_values_become_defaults(folder):
    defaults = defaults_of(folder, DEFAULTS)
    assert {field: getattr(defaults, field) for field in DEFAULTS} == DEFAULTS
    assert defaults_of(folder, {"stop_strings": "ab"}).stop_strings == ("ab",)


@pytest.mark.parametrize("field", REFUSED)
def test_what_cannot_be_applied_is_refused_by_name(folder, field):
    with pytest.raises(StartupError, match=f"sets {field}, .* Remove"):
        defaults_of(folder, {field: REFUSED[field], "do_sample": field != "penalty_alpha"})


def test_a_malformed_rule_is_refused_by_name(folder):
    with pytest.raises(StartupError, match="bad_words_ids"):
        defaults_of(folder, {"bad_words_ids": [[]]})


def test_a_file_that_spells_out_transformers_defaults_adds_nothing_to_a_request(folder):
    config = GenerationConfig._get_default_generation_params() | {"typical_p": 0.9, "a_field_of_its_own": 1}
    assert b"token_rules" not in msgspec.msgpack.encode(sampling_of(folder, config))


@pytest.mark.parametrize("own", [{"min_tokens": 0}, {"grammar": "start: /a/"}])
def test_the_models_least_length_gives_way_to_the_requests(folder, own):
    assert sampling_of(folder, {"min_new_tokens": 5}, **own).token_rules is None
