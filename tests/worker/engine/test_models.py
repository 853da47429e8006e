"""Every listed architecture through the real scheduler and cache: any path gives the tokens of transformers."""

import asyncio
import functools

import pytest
from msgspec import structs

from baton_shared.checkpoint import Checkpoint
from baton_worker.runner.loading.load import load_runner
from baton_worker.settings import WorkerSettings
from tests import checkpoints
from tests.checkpoints import WINDOW
from tests.engines import generate, running
from tests.steps import random_tokens

SETTINGS = WorkerSettings(
    model="", device="cpu", dtype="float32", threads=1, block_size=16, step_tokens=100, kv_cache_tokens=4096
)
NUM_TOKENS = 20
SHARED = random_tokens(3 * WINDOW + 1)
PROMPTS = [
    SHARED + random_tokens(30, seed=1),
    SHARED + random_tokens(7, seed=2),
    random_tokens(2 * WINDOW, seed=3),
    [9],
]
HYBRIDS = ["lfm2", "granitemoehybrid", "qwen3_next", "qwen3_5_text"]
# One of each mix of layer kinds. The others run with the slow tests.
QUICK = {"llama", "mistral", "gpt_oss", "gemma4", "granitemoehybrid", "qwen3_5"}


class Model:
    def __init__(self, folder):
        self.folder = folder
        self.greedy = functools.cache(lambda *prompt: checkpoints.greedy(folder, prompt, NUM_TOKENS))

    def engine(self, **changes):
        settings = structs.replace(SETTINGS, **changes)
        return running(load_runner(settings, Checkpoint.open(str(self.folder))), settings)

    async def check(self, engine, prompts, **route):
        answers = await asyncio.gather(*(generate(engine, prompt, NUM_TOKENS, **route) for prompt in prompts))
        assert [answer.tokens for answer in answers] == [self.greedy(*prompt) for prompt in prompts]
        return answers


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return functools.cache(lambda name: Model(checkpoints.build(name, tmp_path_factory.mktemp(name))))


@pytest.fixture(
    params=[pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in checkpoints.ARCHITECTURES]
)
def model(request, models):
    return models(request.param)


async def test_batched_and_then_warm(model):
    next_turn = PROMPTS[0] + model.greedy(*PROMPTS[0]) + random_tokens(5)
    async with model.engine() as engine:
        await model.check(engine, PROMPTS)
        again, _, later = await model.check(engine, [PROMPTS[0], SHARED[:60], next_turn])
    assert again.num_cached_tokens >= len(PROMPTS[0]) - SETTINGS.block_size
    assert later.num_cached_tokens > len(PROMPTS[0])


async def test_split_cold_and_warm(model):
    async with model.engine() as context, model.engine() as generation:
        for _ in range(2):
            await model.check(generation, PROMPTS, context=context)


async def test_preempted_under_a_tiny_pool(model):
    prompts = [random_tokens(length, seed=length) for length in (3 * WINDOW + 5, 15, 14, 13, 12, 11, 10, 9, 8, 7)]
    async with model.engine(kv_cache_tokens=160) as engine:
        await model.check(engine, prompts)
        assert engine.scheduler.num_preemptions > 0


async def test_reset_in_mid_flight(model):
    async with model.engine() as engine:
        await model.check(engine, PROMPTS[:1])
        runs = engine.runner.run
        loop, steps = asyncio.get_running_loop(), []

        def run_and_reset(step):
            steps.append(step)
            if len(steps) in (1, 8):
                loop.call_soon_threadsafe(engine.reset, None)
            return runs(step)

        engine.runner.run = run_and_reset
        await model.check(engine, PROMPTS)
        [afterwards] = await model.check(engine, PROMPTS[:1])
    assert afterwards.num_cached_tokens == 0


async def test_seeded_choices_are_the_same_split_or_not(model):
    sampling = {"temperature": 1.0, "top_p": 0.9, "seed": 5, "num_choices": 3, "frequency_penalty": 0.5}
    async with model.engine() as context, model.engine() as generation:
        split = await generate(generation, PROMPTS[2], 8, context=context, **sampling)
        whole = await generate(context, PROMPTS[2], 8, root=b"\1" * 32, **sampling)
    assert split.choices == whole.choices
    assert len({tuple(tokens) for tokens in whole.choices.values()}) == 3


@pytest.mark.parametrize("name", HYBRIDS)
async def test_each_token_enters_a_state_once_and_reused_slots_start_clean(name, models):
    model = models(name)
    async with model.engine(kv_cache_tokens=64) as context, model.engine(kv_cache_tokens=64) as generation:
        # Prompts that end just before, at and just after a block's end dirty every page of these small pools.
        for prompt in [*(random_tokens(length, seed=length) for length in (15, 16, 17, 32, 33)), [9], [10]]:
            await model.check(generation, [prompt], context=context)


async def reuse_on_agent_traffic(model, echoes):
    """Eight conversations of four turns on one cold system prompt. A client `echoes` answers, or rewrites them."""
    system = random_tokens(1500)

    async def converse(engine, number):
        history, reused = system, 0
        for turn in range(4):
            history = history + random_tokens(150, seed=f"{number} {turn}")
            answer = await generate(engine, history, 48)
            history += answer.tokens if echoes else random_tokens(48, seed=f"answer {number} {turn}")
            reused += answer.num_cached_tokens
        return reused

    async with model.engine(block_size=64, step_tokens=512, kv_cache_tokens=65536) as engine:
        return sum(await asyncio.gather(*(converse(engine, number) for number in range(8))))


@pytest.mark.slow
@pytest.mark.parametrize("echoes", [True, False])
async def test_a_hybrid_reuses_nearly_as_much_of_agent_traffic_as_full_attention(models, echoes):
    full = await reuse_on_agent_traffic(models("llama"), echoes)
    hybrid = await reuse_on_agent_traffic(models("qwen3_5_text"), echoes)
    assert full > 31 * 1400
    assert hybrid >= 0.9 * full


async def test_a_windowed_models_active_blocks_stop_growing_at_its_window(models):
    async with models("mistral").engine(step_tokens=16) as engine:
        runs, active = engine.runner.run, []
        engine.runner.run = lambda step: active.append(engine.scheduler.pool.num_active) or runs(step)
        await generate(engine, random_tokens(10 * WINDOW), 2 * WINDOW)
    assert 0 < max(active) <= (WINDOW + 16) // 16 + 2
