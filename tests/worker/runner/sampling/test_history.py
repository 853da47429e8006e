"""What the sampler keeps between steps: it is right on any path, bounded, and spares the host the history."""

import random
import weakref
from array import array

import numpy as np
import torch
from tokenizers import Tokenizer, models
from transformers import RepetitionPenaltyLogitsProcessor

from baton_shared.sampling import Sampling
from baton_worker.engine.step import Draw
from baton_worker.kernels.reference.sampling import pick
from baton_worker.runner.sampler import Sampler

VOCAB_SIZE = 400
PENALTIES = {"repetition_penalty": 1.3, "presence_penalty": 0.5, "frequency_penalty": 0.25}


def new_sampler():
    return Sampler(VOCAB_SIZE, torch.device("cpu"))


def step(sampler, draws, logits=None):
    """The logits as they reach the last stage."""
    logits = torch.zeros(len(draws), VOCAB_SIZE) if logits is None else logits.clone()
    sampler.start_step(draws)
    sampler.sample(logits, draws, lambda *_: [0] * len(draws))
    return logits


def by_definition(logits, sampling, token_ids, num_prompt_tokens):
    logits = logits.clone()
    logits[list(sampling.logit_bias)] += torch.tensor(list(sampling.logit_bias.values()))
    logits = RepetitionPenaltyLogitsProcessor(sampling.repetition_penalty)(torch.tensor([token_ids]), logits[None])[0]
    counts = torch.tensor(token_ids[num_prompt_tokens:], dtype=torch.int64).bincount(minlength=VOCAB_SIZE)
    return logits - sampling.presence_penalty * (counts > 0) - sampling.frequency_penalty * counts


def test_penalties_are_right_while_sequences_come_go_pause_and_run_ahead():
    rng, sampler, sequences = random.Random(0), new_sampler(), []
    torch.manual_seed(0)
    for _ in range(150):
        sequences = [sequence for sequence in sequences if rng.random() > 0.04]
        if rng.random() < 0.4:
            settings = {name: value for name, value in PENALTIES.items() if rng.random() < 0.6}
            bias = {token_id: rng.random() for token_id in rng.sample(range(VOCAB_SIZE), rng.choice([0, 3, 300]))}
            token_ids = array("I", rng.choices(range(VOCAB_SIZE), k=rng.choice([1, 8, 100, 3000])))
            num_prompt_tokens = rng.choice([len(token_ids), rng.randint(1, len(token_ids))])
            sequences.append((Sampling(max_tokens=1, logit_bias=bias, **settings), token_ids, num_prompt_tokens))
        batch = [sequence for sequence in rng.sample(sequences, len(sequences)) if rng.random() > 0.1]
        if not batch:
            continue
        draws = [
            Draw(sampling, 0, len(ids) + 1, ids, size, last_token_id=rng.choice([ids[-1], rng.randrange(VOCAB_SIZE)]))
            for sampling, ids, size in batch
        ]
        for draw in draws:
            if rng.random() < 0.5:
                draw.token_ids.append(draw.last_token_id)
        logits = torch.randn(len(draws), VOCAB_SIZE)

        changed = step(sampler, draws, logits)

        for draw, before, after in zip(draws, logits, changed, strict=True):
            draw.token_ids[draw.position - 1 :] = array("I", [draw.last_token_id])
            torch.testing.assert_close(
                after, by_definition(before, draw.sampling, list(draw.token_ids), draw.num_prompt_tokens)
            )


def test_only_a_grammar_stops_scheduling_ahead():
    assert not Sampling(max_tokens=1, **PENALTIES).needs_last_token
    assert Sampling(max_tokens=1, grammar="start: /a/").needs_last_token


def test_a_step_reads_only_the_newest_token():
    class Watched(list):
        def __getitem__(self, index):
            read.extend(super().__getitem__(index))
            return super().__getitem__(index)

    read, sampler = [], new_sampler()
    sampling, token_ids = Sampling(max_tokens=9, **PENALTIES), Watched([1] * 1000)
    step(sampler, [Draw(sampling, 0, 1000, token_ids, 900)])
    read.clear()
    token_ids.append(7)
    step(sampler, [Draw(sampling, 0, 1001, token_ids, 900)])
    assert read == [7]


def test_the_choices_of_a_request_share_one_conversion_of_its_bias():
    class Watched(dict):
        def values(self):
            conversions.append(1)
            return super().values()

    conversions, sampler = [], new_sampler()
    sampling = Sampling(max_tokens=9, logit_bias=Watched.fromkeys(range(VOCAB_SIZE), 2.0))
    for _ in range(3):
        assert (step(sampler, [Draw(sampling, choice, 1, [1], 1) for choice in range(128)]) == 2).all()
    assert len(conversions) == 1


def test_a_sequence_that_has_left_is_forgotten():
    sampler, token_ids = new_sampler(), array("I", [1])
    step(sampler, [Draw(Sampling(max_tokens=9, **PENALTIES), 0, 1, token_ids, 1)])
    gone = weakref.ref(token_ids)
    del token_ids
    step(sampler, [Draw(Sampling(max_tokens=9), 0, 1, [1], 1)])
    assert gone() is None


def test_ids_that_the_tokenizer_lacks_are_never_drawn_but_keep_their_share_of_the_logprobs():
    known = [0, 1, 2, 5]
    sampler = new_sampler()
    sampler.keep_to(Tokenizer(models.WordLevel({str(token_id): token_id for token_id in known}, "0")))
    logits = torch.full((60, VOCAB_SIZE), 9.0)
    logits[:, known] = 0
    expected = logits[0].log_softmax(dim=0)[0].item()
    masks = [None, np.zeros(13, np.int32)]
    draws = [
        Draw(Sampling(max_tokens=1, seed=seed, temperature=seed % 3, num_logprobs=0), 0, 1, [1], 1, masks[seed % 2])
        for seed in range(60)
    ]

    drawn = sampler.sample(logits, draws, pick)

    assert {token_id for token_id, _ in drawn} == set(known)
    np.testing.assert_allclose([logprobs.chosen for _, logprobs in drawn], expected, rtol=1e-6)
