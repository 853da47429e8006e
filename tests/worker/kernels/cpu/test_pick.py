import numpy as np
import pytest
import torch

from baton_worker.kernels.cpu.sampling import pick
from baton_worker.kernels.reference import sampling as reference


def random_picks(random, num_rows, vocab_size):
    def column(values, dtype):
        return random.choice(values, num_rows).astype(dtype)

    return reference.Picks(
        temperature=column([0, 1e-30, 0.3, 1, 1, 2, 1e30], np.float32),
        top_k=column([1, 2, 40, vocab_size, vocab_size, vocab_size], np.int32).clip(max=vocab_size),
        top_p=column([1e-9, 0.31, 0.93, 1, 1], np.float32),
        min_p=column([0, 0, 0, 0.05, 1], np.float32),
        keys=random.integers(2**64, size=num_rows, dtype=np.uint64),
    )


@pytest.mark.parametrize("vocab_size", [1, 7, 256, 1000, 20_011])
@pytest.mark.parametrize("with_ties", [False, True])
def test_picks_are_those_of_the_reference(vocab_size, with_ties):
    random = np.random.default_rng(vocab_size)
    num_rows = 100 if vocab_size > 1000 else 1000
    logits = torch.from_numpy(
        random.normal(size=(num_rows, vocab_size)) * random.uniform(0.1, 8, (num_rows, 1))
    ).float()
    if with_ties:
        logits = logits.round()
    banned = torch.from_numpy(random.random(logits.shape) < random.choice([0, 0.5, 0.999], (num_rows, 1)))
    banned[range(num_rows), random.integers(vocab_size, size=num_rows)] = False
    logits[banned] = -torch.inf
    picks = random_picks(random, num_rows, vocab_size)
    assert pick(logits.clone(), picks) == reference.pick(logits, picks)


def test_a_row_of_nan_still_gives_a_token_in_range():
    picks = random_picks(np.random.default_rng(0), 50, 21)
    assert all(0 <= token_id < 21 for token_id in pick(torch.full((50, 21), torch.nan), picks))
