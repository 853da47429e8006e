"""Drives a runner by hand, with none of the scheduler or the cache."""

import random

import numpy as np
import torch

from baton_shared.checkpoint import Checkpoint
from baton_shared.sampling import Sampling
from baton_worker.engine.step import Draw, Span, Step
from baton_worker.runner.loading.load import load_runner
from baton_worker.settings import WorkerSettings
from tests import checkpoints

BLOCK_SIZE = 16
GREEDY = Sampling(max_tokens=1, temperature=0)


def load(folder, **changes):
    defaults = {"device": "cpu", "dtype": "float32", "threads": 1, "block_size": BLOCK_SIZE, "kv_cache_tokens": 8192}
    return load_runner(WorkerSettings(model=str(folder), **defaults | changes), Checkpoint.open(str(folder)))


def random_tokens(count, seed=0):
    return random.Random(seed).choices(range(3, checkpoints.VOCAB_SIZE), k=count)


def expected_scores(folder, token_ids):
    """transformers' logprob of each token after the first."""
    logprobs = checkpoints.logits(folder, token_ids)[:-1].log_softmax(dim=-1)
    return logprobs.gather(1, torch.tensor(token_ids[1:])[:, None])[:, 0].numpy()


class Pool:
    """Hands out a runner's pages in a shuffled order, each block filled with NaN."""

    def __init__(self, runner):
        self.runner = runner
        self.free = random.Random(0).sample(range(runner.num_pages), runner.num_pages)
        self.stale = [self.take(kind) for kind in range(len(runner.kinds))]

    def take(self, kind):
        pages = tuple(self.free.pop() for _ in range(self.runner.kinds[kind].num_pages))
        self.runner.write_block(kind, pages, b"\xff" * self.runner.block_bytes(kind))
        return pages


class Sequence:
    """Holds only the blocks that its layer kinds need. Every other row of its tables names a block of NaN."""

    def __init__(self, pool, token_ids):
        self.pool = pool
        self.token_ids = list(token_ids)
        self.num_computed = 0
        self.blocks = [{} for _ in pool.runner.kinds]

    def advance(self, count, **constraints):
        """The span of the next `count` tokens, which scores each known token that follows one of them."""
        start, end = self.num_computed, self.num_computed + count
        tables = []
        for index, kind in enumerate(self.pool.runner.kinds):
            held = self.blocks[index]
            if kind.divisible:
                live = {*kind.needed(start), *kind.written(start, end)}
                held = {block: held.get(block) or self.pool.take(index) for block in live}
            else:
                held = {kind.written(start, end)[0]: next(iter(held.values()), None) or self.pool.take(index)}
            self.blocks[index] = held
            tables.append(np.array([held.get(row, self.pool.stale[index]) for row in range(max(held) + 1)], np.int32))
        self.num_computed = end
        constraints.setdefault("targets", self.token_ids[start + 1 : end + 1])
        return Span(self.token_ids[start:end], start, tables, **constraints)

    def draw(self, sampling=GREEDY):
        """The span of all tokens not yet computed, which asks for the next."""
        draw = Draw(sampling, 0, len(self.token_ids), self.token_ids, len(self.token_ids))
        return self.advance(len(self.token_ids) - self.num_computed, draw=draw, targets=())

    def move_to(self, pool):
        """A copy in another runner's pool, made as a hand-off makes it."""
        moved = Sequence(pool, self.token_ids)
        moved.num_computed = self.num_computed
        for index, kind in enumerate(pool.runner.kinds):
            for block in kind.needed(self.num_computed):
                num_tokens = min(kind.block_size, self.num_computed - block * kind.block_size)
                data = self.pool.runner.read_block(index, self.blocks[index][block], num_tokens)
                moved.blocks[index][block] = pool.take(index)
                pool.runner.write_block(index, moved.blocks[index][block], data)
        return moved


def score_together(runner, prompts, seed=0):
    """Each prompt's logprobs, computed in shared steps and in pieces of random length."""
    rng, pool = random.Random(seed), Pool(runner)
    sequences = [Sequence(pool, prompt) for prompt in prompts]
    scores = {sequence: [] for sequence in sequences}
    while sequences := [sequence for sequence in sequences if sequence.num_computed < len(sequence.token_ids)]:
        rng.shuffle(sequences)
        spans = [
            sequence.advance(min(rng.choice([1, 1, 2, 16, 37, 70]), len(sequence.token_ids) - sequence.num_computed))
            for sequence in sequences
        ]
        for sequence, result in zip(sequences, runner.run(Step([], spans)), strict=True):
            scores[sequence] += [score.chosen for score in result.scores]
    return [np.array(chosen) for chosen in scores.values()]
