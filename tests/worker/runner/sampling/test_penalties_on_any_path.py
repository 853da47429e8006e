import asyncio

import pytest
import torch

from baton_worker.settings import WorkerSettings
from tests import checkpoints, steps
from tests.engines import generate, running

NUM_TOKENS = 60
PROMPTS = [steps.random_tokens(40, seed) for seed in range(4)]


@pytest.mark.parametrize("kv_cache_tokens", [4096, 208], ids=["with room", "preempted"])
async def test_a_penalized_batch_gives_the_tokens_of_transformers(tmp_path, kv_cache_tokens):
    folder = checkpoints.build("llama", tmp_path)
    prompts = torch.tensor(PROMPTS)
    expected = checkpoints.model(folder).generate(
        prompts,
        attention_mask=torch.ones_like(prompts),
        max_new_tokens=NUM_TOKENS,
        repetition_penalty=1.5,
        eos_token_id=None,
    )
    settings = WorkerSettings(model="", block_size=steps.BLOCK_SIZE)
    async with running(steps.load(folder, kv_cache_tokens=kv_cache_tokens), settings) as engine:
        answers = await asyncio.gather(*(generate(engine, p, NUM_TOKENS, repetition_penalty=1.5) for p in PROMPTS))
    assert [answer.tokens for answer in answers] == expected[:, prompts.shape[1] :].tolist()
    assert (engine.scheduler.num_preemptions > 0) == (kv_cache_tokens == 208)
