"""Hand-off and peer fetch between two real engines, for every layer kind."""

import asyncio
import random
from contextlib import suppress

import pytest

from baton_worker import metrics
from baton_worker.engine.loop import MAX_FAILED_STEPS
from tests.engines import generate, running
from tests.worker.engine.toy_model import BLOCK, KINDS, WINDOWED, ToyRunner, expected, settings

PROMPT = random.Random(0).choices(range(50), k=61)


def engine(kinds):
    return running(ToyRunner(kinds, 1000), settings())


@pytest.mark.parametrize("kinds", KINDS.values(), ids=KINDS)
async def test_each_token_of_a_split_conversation_is_computed_once(kinds):
    async with engine(kinds) as context, engine(kinds) as generation:
        first = await generate(generation, PROMPT, 20, context=context)
        history = [*PROMPT, *first.tokens, 1, 2, 3]
        second = await generate(generation, history, 5, context=context, peer=generation)
    assert (first.tokens, second.tokens) == (expected(kinds, PROMPT, 20), expected(kinds, history, 5))
    assert (first.num_cached_tokens, second.num_cached_tokens) == (0, 61 + 19)
    assert context.runner.num_computed + generation.runner.num_computed == len(history) + 4


@pytest.mark.parametrize("kinds", KINDS.values(), ids=KINDS)
async def test_a_peer_that_is_still_computing_a_prefix_is_waited_for(kinds):
    async with engine(kinds) as one, engine(kinds) as other:
        leader = asyncio.create_task(generate(one, [*PROMPT, 1, 1, 1, 1], 2))
        await asyncio.sleep(0)
        follower = await generate(other, [*PROMPT, 2, 2, 2, 2], 9, peer=one, num_choices=2)
        await leader
    assert follower.num_cached_tokens >= 60
    assert follower.choices[0] == follower.choices[1] == expected(kinds, [*PROMPT, 2, 2, 2, 2], 9)


async def test_a_prefetch_fills_the_cache_as_the_prompt_is_computed_and_leaves_go_first():
    kinds = KINDS["full"]
    async with engine(kinds) as context, running(ToyRunner(kinds, 20), settings()) as generation:
        computing = asyncio.create_task(generate(context, PROMPT, 1))
        await asyncio.sleep(0)
        (request,) = context.requests.values()
        await generation.puller.prefetch(context.source, request.start, request.start.request_id)
        await computing
        await generate(generation, [49 - PROMPT[0], *PROMPT[:27]], 1)  # its 7 blocks evict 2 of the 15
        answer = await generate(generation, PROMPT, 4)
    assert (answer.tokens, answer.num_cached_tokens) == (expected(kinds, PROMPT, 4), 13 * BLOCK)


async def test_a_worker_whose_every_step_fails_gives_up():
    with pytest.RaisesGroup(ZeroDivisionError):
        async with engine(KINDS["full"]) as worker:
            worker.runner.run = lambda step: 1 / 0
            for _ in range(MAX_FAILED_STEPS):
                with suppress(AssertionError):
                    await generate(worker, PROMPT, 3)


async def test_only_the_live_window_is_handed_off():
    before = metrics.REGISTRY.get_sample_value("baton_worker_pulled_blocks_total")
    async with engine((WINDOWED,)) as context, engine((WINDOWED,)) as generation:
        await generate(generation, PROMPT, 3, context=context)
    assert metrics.REGISTRY.get_sample_value("baton_worker_pulled_blocks_total") - before == -(
        -WINDOWED.window // BLOCK
    )


async def test_a_step_that_raises_fails_its_requests_and_not_the_worker():
    async with engine(KINDS["full"]) as worker:
        run, worker.runner.run = worker.runner.run, lambda step: 1 / 0
        with pytest.raises(AssertionError, match="status=500"):
            await generate(worker, PROMPT, 3)
        worker.runner.run = run
        answer = await generate(worker, PROMPT, 3)
    assert (answer.tokens, answer.num_cached_tokens) == (expected(KINDS["full"], PROMPT, 3), 0)
