import math

import numpy as np
import pytest
import torch
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from baton_worker.kernels.reference.sampling import Picks, gumbel_noise, noise_key, pick

CPU = torch.device("cpu")


def draw(logits, count, temperature=1.0, top_k=None, top_p=1.0, min_p=0.0):
    picks = Picks(
        temperature=np.full(count, temperature, np.float32),
        top_k=np.full(count, top_k or len(logits), np.int32),
        top_p=np.full(count, top_p, np.float32),
        min_p=np.full(count, min_p, np.float32),
        keys=np.array([noise_key(7, 0, position) for position in range(count)], np.uint64),
    )
    return np.bincount(pick(logits.expand(count, -1), picks), minlength=len(logits))


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "min_p"),
    [
        (1.0, 24, 1.0, 0.0),
        (0.6, 24, 1.0, 0.0),
        (1.0, 5, 1.0, 0.0),
        (1.5, 24, 0.7, 0.0),
        (1.0, 24, 1.0, 0.2),
        (2.0, 12, 0.8, 0.1),
    ],
)
def test_draws_follow_the_distribution_of_transformers(temperature, top_k, top_p, min_p):
    logits = torch.randn(24, generator=torch.Generator().manual_seed(0))
    scores = logits[None]
    for warper in (
        TemperatureLogitsWarper(temperature),
        TopKLogitsWarper(top_k),
        TopPLogitsWarper(top_p),
        MinPLogitsWarper(min_p),
    ):
        scores = warper(None, scores)
    expected = scores[0].softmax(dim=0).numpy() * 20_000

    counts = draw(logits, 20_000, temperature, top_k, top_p, min_p)

    assert (np.abs(counts - expected) <= 4.5 * np.sqrt(expected)).all()


@pytest.mark.parametrize("cut", [{"temperature": 0}, {"temperature": 1e-30}, {"top_k": 1}, {"top_p": 0}, {"min_p": 1}])
def test_the_narrowest_setting_gives_the_likeliest_token(cut):
    assert draw(torch.tensor([1e20, -torch.inf, 2e20, 0.0]), 50, **cut).tolist() == [0, 0, 50, 0]


def test_noise_is_the_stated_integer_hash():
    def mix(bits):
        bits = (bits ^ bits >> 16) * 0x85EBCA6B % 2**32
        bits = (bits ^ bits >> 13) * 0xC2B2AE35 % 2**32
        return bits ^ bits >> 16

    for key in (0, 2**64 - 1, noise_key(2**64 - 1, 3, 1000)):
        uniform = [((mix(mix((token_id + key) % 2**32) ^ key >> 32) >> 1) + 0.5) / 2**31 for token_id in range(200)]
        expected = [-math.log(-math.log1p(-value)) for value in uniform]
        assert gumbel_noise(np.array([key], np.uint64), 200, CPU)[0].tolist() == pytest.approx(expected, abs=1e-4)


def test_neighbouring_seeds_choices_and_positions_have_unrelated_noise():
    keys = [noise_key(seed, choice, position) for seed in (0, 1) for choice in (0, 1) for position in (0, 1)]
    noise = gumbel_noise(np.array(keys, np.uint64), 100_000, CPU)
    assert noise.isfinite().all()
    assert (noise.corrcoef() - torch.eye(8)).abs().max() < 0.02
