import random

import numpy as np
import pytest
import torch
from transformers import RepetitionPenaltyLogitsProcessor

from baton_shared.sampling import Sampling
from baton_worker.engine.step import Draw
from baton_worker.runner.device.hardware import choose_kernels
from baton_worker.runner.sampler import Sampler

VOCAB_SIZE = 70


def new_sampler():
    return Sampler(VOCAB_SIZE, torch.device("cpu"))


@pytest.fixture(params=[torch.float32, torch.float16], ids=["tuned", "reference"])
def sample(request):
    pick = choose_kernels(torch.device("cpu"), request.param, [16]).pick
    return lambda logits, *draws: new_sampler().sample(logits.clone(), draws, pick)


def wish(prompt=(1,), output=(), allowed=None, choice=0, **settings):
    mask = None
    if allowed is not None:
        mask = np.packbits(np.isin(np.arange(64), allowed), bitorder="little").view(np.int32)
    return Draw(
        Sampling(max_tokens=9, **settings), choice, len(prompt) + len(output), [*prompt, *output], len(prompt), mask
    )


def random_logits(num_rows=1):
    return torch.randn(num_rows, VOCAB_SIZE, generator=torch.Generator().manual_seed(0)) * 2


def test_bias_and_penalties_follow_their_definitions():
    prompt, output = [3, 4, 4, 5], [5, 6, 6, 6, 7]
    logits = random_logits(2)
    expected = logits.clone()
    expected[1, 6] += 1.5
    expected[1:] = RepetitionPenaltyLogitsProcessor(1.3)(torch.tensor([prompt + output]), expected[1:])
    for token_id in set(output):
        expected[1, token_id] -= 0.5 + 0.25 * output.count(token_id)
    penalties = {"repetition_penalty": 1.3, "presence_penalty": 0.5, "frequency_penalty": 0.25}

    new_sampler().sample(logits, [wish(), wish(prompt, output, logit_bias={6: 1.5}, **penalties)], lambda *_: [0, 0])

    torch.testing.assert_close(logits, expected)


def test_a_draw_does_not_depend_on_its_batch(sample):
    rng = random.Random(0)
    draws = [
        wish(
            rng.choices(range(VOCAB_SIZE), k=5),
            rng.choices(range(VOCAB_SIZE), k=rng.randrange(4)),
            rng.choice([None, range(10, 40)]),
            seed=rng.getrandbits(64),
            temperature=rng.choice([0, 0.7, 1.5]),
            top_k=rng.choice([0, 4, 10**12]),
            top_p=rng.choice([1, 0.8]),
            min_p=rng.choice([0, 0.1]),
            repetition_penalty=rng.choice([1, 1.4]),
            frequency_penalty=rng.choice([0, -1]),
            num_logprobs=rng.choice([None, 0, 3]),
        )
        for _ in range(60)
    ]
    logits = random_logits(60)
    assert sample(logits, *draws) == [sample(row[None], draw)[0] for row, draw in zip(logits, draws, strict=True)]


@pytest.mark.parametrize("varied", [lambda i: wish(seed=i), lambda i: wish(choice=i), lambda i: wish(output=[1] * i)])
def test_seed_choice_and_position_each_change_the_draw(sample, varied):
    drawn = sample(torch.zeros(30, VOCAB_SIZE), *map(varied, range(30)))
    assert len(set(drawn)) > 15


def test_logprobs_are_the_models_own_whatever_the_settings(sample):
    logits = random_logits()
    expected = logits[0].log_softmax(dim=0)

    [(token_id, logprobs)] = sample(logits, wish(allowed=[9], temperature=0.3, logit_bias={9: 5}, num_logprobs=2))

    assert token_id == 9
    assert logprobs.chosen == pytest.approx(expected[9].item())
    assert logprobs.top == [
        (i, pytest.approx(expected[i].item())) for i in expected.argsort(descending=True)[:2].tolist()
    ]


def test_stop_tokens_wait_for_min_tokens(sample):
    settings = {"stop_token_ids": frozenset({2, 10**6}), "min_tokens": 2, "logit_bias": {2: 1e300, 10**6: 1}}
    (early, _), (due, _) = sample(random_logits(2), wish(output=[5], **settings), wish(output=[5, 5], **settings))
    assert early != 2
    assert due == 2


def test_a_grammar_that_allows_only_a_stop_token_outweighs_min_tokens(sample):
    assert sample(random_logits(), wish(allowed=[31], stop_token_ids=frozenset({31}), min_tokens=5)) == [(31, None)]


def test_logits_past_the_end_of_a_mask_are_forbidden(sample):
    [(token_id, _)] = sample(random_logits(), wish(allowed=range(64), logit_bias={66: 100}))
    assert token_id < 64


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 1e-320},
        {"temperature": 1e300},
        {"top_p": 1e-320},
        {"repetition_penalty": 1e300},
        {"repetition_penalty": 1e-320},
        {"frequency_penalty": 1e300, "presence_penalty": 1e300},
        {"frequency_penalty": -1e300, "logit_bias": {5: -1e300}},
        {"logit_bias": dict.fromkeys(range(VOCAB_SIZE), -1e300), "temperature": 1e-9, "top_k": 3},
    ],
)
def test_extreme_settings_still_obey_the_grammar(sample, settings):
    logits = random_logits(20)
    logits[::2, 5] = 0
    drawn = sample(logits, *(wish(output=[4, 5, 5, 6], allowed=[5, 6], seed=seed, **settings) for seed in range(20)))
    assert {token_id for token_id, _ in drawn} <= {5, 6}


@pytest.mark.parametrize("value", [0, torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("allowed", [None, []])
def test_a_row_with_nothing_to_choose_from_spoils_no_other(sample, value, allowed):
    logits = random_logits(2)
    logits[0] = value
    (token_id, logprobs), other = sample(logits, wish(allowed=allowed, top_p=0.9, num_logprobs=1), wish())
    assert 0 <= token_id < VOCAB_SIZE
    assert np.isfinite(logprobs.chosen)
    assert [other] == sample(logits[1:], wish())
