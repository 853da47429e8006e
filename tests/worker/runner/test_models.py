"""Every listed architecture, through the runner alone, against transformers."""

import numpy as np
import psutil
import pytest
import torch
from safetensors.torch import load_file
from transformers.masking_utils import create_causal_mask
from transformers.models.gemma2 import modeling_gemma2

from baton_worker.engine.step import Step
from baton_worker.kernels.reference.attention import ReferenceAttention
from baton_worker.kernels.reference.sampling import pick
from baton_worker.runner.decoder.families import FAMILIES
from baton_worker.runner.device import hardware
from baton_worker.runner.model_runner import SCORED_ROWS
from tests import checkpoints
from tests.checkpoints import DENSE, EXPERTS, WINDOW
from tests.steps import BLOCK_SIZE, Pool, Sequence, expected_scores, load, random_tokens, score_together

PROMPTS = [random_tokens(count, seed=count) for count in (4 * WINDOW + 3, 64, 33, 2)]


@pytest.fixture(scope="module", params=checkpoints.ARCHITECTURES)
def folder(request, tmp_path_factory):
    return checkpoints.build(request.param, tmp_path_factory.mktemp(request.param))


@pytest.fixture(scope="module")
def runner(folder):
    return load(folder)


def generate(runner, sequences, count):
    for _ in range(count):
        results = runner.run(Step([], [sequence.draw() for sequence in sequences]))
        for sequence, result in zip(sequences, results, strict=True):
            sequence.token_ids.append(result.token_id)
    return [sequence.token_ids[-count:] for sequence in sequences]


def assert_scores_match(folder, runner, prompts=PROMPTS):
    for prompt, scores in zip(prompts, score_together(runner, prompts), strict=True):
        np.testing.assert_allclose(scores, expected_scores(folder, prompt), atol=2e-4)


def test_the_checkpoint_would_show_a_wrong_block(folder):
    prompt = PROMPTS[1]
    output = checkpoints.greedy(folder, prompt, 12)
    assert len(set(output)) > 6
    assert output != checkpoints.greedy(folder, random_tokens(BLOCK_SIZE) + prompt[BLOCK_SIZE:], 12)


@pytest.mark.parametrize(
    ("architecture", "limit"),
    [
        ("llama4_text", "attention_chunk_size"),
        ("llama4_text", "floor_scale"),
        ("deepseek_v32", "index_topk"),
        ("glm_moe_dsa", "index_topk"),
        ("minimax_m3_vl_text", "index_topk_blocks"),
        ("qwen4_text", "indexer_budget"),
        ("qwen4_moe_text", "indexer_budget"),
    ],
)
def test_the_checkpoint_would_show_an_ignored_index_or_chunk(architecture, limit, tmp_path):
    limited = checkpoints.build(architecture, tmp_path / "limited")
    unlimited = checkpoints.build(architecture, tmp_path / "unlimited", **{limit: 1024})
    np.testing.assert_allclose(*(expected_scores(each, PROMPTS[0][:12]) for each in (limited, unlimited)), atol=2e-4)
    assert checkpoints.greedy(limited, PROMPTS[0], 20) != checkpoints.greedy(unlimited, PROMPTS[0], 20)


def test_prompts_cut_anywhere_and_batched_score_as_in_transformers(folder, runner):
    assert_scores_match(folder, runner)


def test_the_general_path_on_plain_torch_kernels_scores_as_in_transformers(folder, monkeypatch):
    monkeypatch.setattr(hardware, "choose_kernels", lambda *_: hardware.Kernels(ReferenceAttention, pick))
    assert_scores_match(folder, load(folder))


def test_greedy_output_is_that_of_transformers_after_a_hand_off(folder, runner):
    prompts = [PROMPTS[0], PROMPTS[1], [7]]
    context, generation = Pool(runner), Pool(load(folder, kv_cache_tokens=4096))
    sequences = [Sequence(context, prompt) for prompt in prompts]

    first = generate(runner, sequences, 1)
    rest = generate(generation.runner, [sequence.move_to(generation) for sequence in sequences], 7)

    assert [a + b for a, b in zip(first, rest, strict=True)] == [checkpoints.greedy(folder, p, 8) for p in prompts]


def test_copied_pages_branch_a_sequence(folder, runner):
    pool = Pool(runner)
    trunk, branch = Sequence(pool, PROMPTS[2]), Sequence(pool, PROMPTS[2][:21] + random_tokens(9))
    runner.run(Step([], [trunk.advance(21, targets=())]))
    branch.num_computed = 21
    copies = []
    for kind, blocks in enumerate(trunk.blocks):
        branch.blocks[kind] = blocks | {1: pool.take(kind)}
        copies += zip(blocks[1], branch.blocks[kind][1], strict=True)

    results = runner.run(Step(copies, [trunk.advance(12), branch.advance(9)]))

    for sequence, result in zip((trunk, branch), results, strict=True):
        expected = expected_scores(folder, sequence.token_ids)[21:]
        np.testing.assert_allclose([score.chosen for score in result.scores], expected, atol=2e-4)


def test_bfloat16_stays_near_float32(folder):
    [scores] = score_together(load(folder, dtype="bfloat16"), PROMPTS[:1])
    assert np.median(np.abs(scores - expected_scores(folder, PROMPTS[0]))) < 0.06


_LATENT = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 16}
_MAMBA = {"mamba_n_heads": 8, "mamba_d_ssm": 128, "mamba_d_state": 16, "mamba_chunk_size": 32}


@pytest.mark.parametrize(
    ("architecture", "config", "windows"),
    [
        pytest.param(
            "qwen2_moe",
            DENSE | EXPERTS | {"shared_expert_intermediate_size": 32, "use_sliding_window": True, "sliding_window": 90},
            [None, 90],
            id="a window that only the mask states",
        ),
        pytest.param(
            "mistral", {"sliding_window": checkpoints.MAX_POSITIONS}, [None], id="a window as long as the model"
        ),
        pytest.param(
            "llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0}}, [None], id="dynamic rotary embedding"
        ),
        pytest.param(
            "gemma3_text",
            {"sliding_window": 4096, "max_position_embeddings": 131072},
            [None, 4096],
            id="a window far longer than the start-up check",
        ),
        pytest.param("llama", {"head_dim": 24}, [None], id="heads that the tuned kernel cannot read"),
        pytest.param(
            "deepseek_v3",
            checkpoints.COMMON | _LATENT | {"intermediate_size": 96, "num_key_value_heads": 4},
            [None],
            id="values narrower than keys",
        ),
        pytest.param("falcon_h1", DENSE | _MAMBA, [None], id="attention and a state in one layer"),
        pytest.param(
            "mamba2",
            {"vocab_size": 320, "hidden_size": 64, "num_hidden_layers": 2, "num_heads": 8, "head_dim": 16}
            | {"n_groups": 1, "state_size": 16, "chunk_size": 32},
            [],
            id="no attention",
        ),
    ],
)
def test_other_shapes_of_model_need_no_code_of_their_own(architecture, config, windows, tmp_path):
    runner = load(checkpoints.build(architecture, tmp_path, **config))
    assert [kind.window for kind in runner.kinds if kind.divisible] == windows
    assert_scores_match(tmp_path, runner)


@pytest.mark.parametrize(
    ("architecture", "prefix"),
    [("gemma3", "language_model.model."), ("mistral3", "language_model.model.")]
    + [(name, "model.language_model.") for name in ("gemma4", "qwen3_5", "qwen3_5_moe")],
)
def test_multimodal_checkpoints_are_built_in_their_published_layout(architecture, prefix, tmp_path):
    names = load_file(checkpoints.build(architecture, tmp_path) / "model.safetensors")
    assert f"{prefix}embed_tokens.weight" in names
    assert any("vis" in name for name in names)


def test_windows_of_two_sizes_in_one_model(tmp_path, monkeypatch):
    def narrow_mask(**arguments):
        return create_causal_mask(**arguments, and_mask_function=lambda _batch, _head, query, key: query - key < 21)

    monkeypatch.setattr(modeling_gemma2, "create_causal_mask", narrow_mask)
    monkeypatch.delitem(FAMILIES, "gemma2")  # only the general path runs the changed code
    runner = load(checkpoints.build("gemma2", tmp_path))
    assert [kind.window for kind in runner.kinds] == [WINDOW, 21]
    assert_scores_match(tmp_path, runner)


@pytest.mark.parametrize("architecture", ["gemma3", "mistral3", "qwen3_5", "gemma4"])
def test_a_text_model_is_tied_as_its_wrapper_says(architecture, tmp_path):
    text_config = checkpoints.CONFIGS[architecture]["text_config"] | {"tie_word_embeddings": True}
    checkpoints.build(architecture, tmp_path, tie_word_embeddings=True, text_config=text_config)
    assert_scores_match(tmp_path, load(tmp_path), PROMPTS[2:])


def test_float16_is_served_by_the_reference_kernels(tmp_path):
    runner = load(checkpoints.build("gemma2", tmp_path), dtype="float16")
    assert runner.dtype == "float16"
    np.testing.assert_allclose(score_together(runner, PROMPTS[:1])[0], expected_scores(tmp_path, PROMPTS[0]), atol=0.05)


@pytest.mark.parametrize("architecture", ["mistral", "qwen3_next"])
def test_long_prompts_are_scored_a_bounded_number_of_rows_at_a_time(architecture, tmp_path, monkeypatch):
    runner = load(checkpoints.build(architecture, tmp_path))
    forward, rows = runner._forward, []
    monkeypatch.setattr(runner, "_forward", lambda batch: rows.append(len(batch.wanted)) or forward(batch))
    pool = Pool(runner)
    prompts = [random_tokens(SCORED_ROWS + 1), random_tokens(2 * SCORED_ROWS + 50, seed=1)]
    spans = [Sequence(pool, prompt).draw() for prompt in prompts]
    for span in spans:
        span.targets, span.num_logprobs = span.token_ids[1:], 2

    results = runner.run(Step([], spans))

    assert max(rows) <= SCORED_ROWS + 1
    for prompt, result in zip(prompts, results, strict=True):
        logits = checkpoints.logits(tmp_path, prompt)
        assert result.token_id == logits[-1].argmax()
        assert [[token_id for token_id, _ in score.top] for score in result.scores] == logits[:-1].topk(
            2
        ).indices.tolist()
        np.testing.assert_allclose([s.chosen for s in result.scores], expected_scores(tmp_path, prompt), atol=2e-4)


def test_a_block_holds_the_keys_and_values_of_transformers_and_then_zeros(tmp_path):
    runner = load(checkpoints.build("llama", tmp_path))
    sequence = Sequence(Pool(runner), random_tokens(9))
    runner.run(Step([], [sequence.draw()]))

    block = np.frombuffer(runner.read_block(0, sequence.blocks[0][0], 7), np.float32).reshape(2, 2, 2, BLOCK_SIZE, 16)

    with torch.no_grad():
        cache = checkpoints.model(tmp_path)(torch.tensor([sequence.token_ids[:7]])).cache
    np.testing.assert_allclose(block[..., :7, :], [[kv.keys[0], kv.values[0]] for kv in cache.layers], atol=1e-4)
    assert not block[..., 7:, :].any()
    with pytest.raises(ValueError, match="bytes"):
        runner.write_block(0, sequence.blocks[0][0], b"short")


@pytest.mark.parametrize("dtype", ["float32", "float16"], ids=["kernels", "plain torch"])
def test_indexed_attention_does_not_read_the_tokens_that_it_leaves_out(tmp_path, dtype):
    only_latest = {"layer_types": ["indexed_attention"] * 3, "index_local_blocks": 5}
    runner = load(checkpoints.build("minimax_m3_vl_text", tmp_path, **only_latest), dtype=dtype)
    sequence = Sequence(Pool(runner), random_tokens(110))
    runner.run(Step([], [sequence.advance(100)]))
    for block in range(3):
        runner.write_block(0, sequence.blocks[0][block], b"\xff" * runner.block_bytes(0))

    [result] = runner.run(Step([], [sequence.advance(10)]))

    expected = expected_scores(tmp_path, sequence.token_ids)[100:]
    np.testing.assert_allclose(
        [each.chosen for each in result.scores], expected, atol=2e-4 if dtype == "float32" else 0.05
    )


def test_untouched_pages_cost_no_memory(tmp_path):
    load(checkpoints.build("llama", tmp_path))
    before = psutil.Process().memory_info().rss
    runner = load(tmp_path, kv_cache_tokens=1 << 20)
    assert psutil.Process().memory_info().rss - before < runner.num_pages * runner.block_bytes(0) / 8
