"""Any path, one answer: in float32 a fleet's greedy tokens are those of transformers."""

import pytest

from baton_shared.checkpoint import Checkpoint
from tests.checkpoints import greedy
from tests.fleet import Fleet
from tests.fleets.calls import at_once, complete, prompt

LENGTHS = [1, 2, 15, 16, 17, 63, 64, 65, 127, 128, 129, 300, 513, 700]


def test_cold_warm_and_batched_requests_equal_transformers(real_fleet, tiny_model):
    prompts = [prompt(length, length) for length in LENGTHS]
    expected = [greedy(tiny_model, token_ids, 20) for token_ids in prompts]

    def serve(token_ids, salt="batched"):
        return complete(real_fleet.router, token_ids, 20, cache_salt=salt)

    assert [serve(token_ids, "alone").tokens for token_ids in prompts] == expected
    assert [reply.tokens for reply in at_once(serve, prompts)] == expected
    warm = at_once(serve, prompts)
    assert [reply.tokens for reply in warm] == expected
    assert [reply.cached for reply in warm] == [length - 1 for length in LENGTHS]


@pytest.mark.parametrize("context", [1, 0], ids=["split", "unsplit"])
def test_preempted_requests_equal_transformers(tiny_model, tmp_path, context):
    prompts = [prompt(length, length) for length in (3, 16, 31, 48, 70, 90)]
    flags = {"dtype": "float32", "kv_cache_tokens": 256, "block_size": 16, "step_tokens": 50}
    with Fleet(tiny_model, tmp_path, **flags) as fleet:
        fleet.start(context=context)
        replies = at_once(lambda token_ids: complete(fleet.router, token_ids, 150), prompts)
        assert fleet.workers["generation-1"].metric("baton_worker_preemptions_total") > 0
        fleet.wait_until_idle()
    assert [reply.tokens for reply in replies] == [greedy(tiny_model, token_ids, 150) for token_ids in prompts]


def test_seeded_choices_are_the_same_cold_warm_and_in_company(real_fleet):
    def sample(seed, salt="seeded"):
        return complete(real_fleet.router, prompt(150), 15, temperature=1, top_p=0.9, n=3, seed=seed, cache_salt=salt)

    alone = sample(7, "seeded alone").choices
    assert len(set(map(tuple, alone))) == 3
    first, second, other = (reply.choices for reply in at_once(sample, [7, 7, 8]))
    assert first == second == alone != other


@pytest.mark.slow
def test_a_real_model_equals_transformers_cold_warm_batched_and_preempted(tmp_path):
    checkpoint = Checkpoint.open("HuggingFaceTB/SmolLM2-135M-Instruct")
    checkpoint.download_weights()
    from transformers import AutoTokenizer

    story = AutoTokenizer.from_pretrained(checkpoint.folder).encode(
        " ".join(f"On day {day} the ferry carried {day * 7 % 23} crates of pears across the lake." for day in range(20))
    )
    prompts = [story[start : start + length] for start, length in enumerate((5, 33, 64, 65, 130, 200))]
    expected = [greedy(checkpoint.folder, token_ids, 100) for token_ids in prompts]
    with Fleet(checkpoint.hub_name, tmp_path, dtype="float32", kv_cache_tokens=320, block_size=16) as fleet:
        fleet.start()
        batched = at_once(lambda token_ids: complete(fleet.router, token_ids, 100), prompts)
        assert [reply.tokens for reply in batched] == expected
        assert fleet.workers["generation-1"].metric("baton_worker_preemptions_total") > 0
        _, warm = (complete(fleet.router, prompts[-1], 100) for _ in range(2))
        assert (warm.tokens, warm.cached) == (expected[-1], 199)
