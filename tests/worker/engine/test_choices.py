"""What the choices of one request share."""

import tracemalloc
from array import array
from itertools import product

from baton_shared.sampling import Sampling
from baton_shared.wire.messages import StartRequest
from baton_worker.cache.prompt import TokenIds
from baton_worker.relay.outbox import Outbox
from tests.engines import generate, running
from tests.worker.engine.toy_model import KINDS, ToyRunner, settings


async def test_choices_share_their_prompt():
    prompt = list(range(25_000))
    async with running(ToyRunner(KINDS["full"], 2000), settings()) as engine:
        start = StartRequest(
            request_id="",
            phase="both",
            prompt=array("I", prompt).tobytes(),
            outputs={choice: [] for choice in range(128)},
            sampling=Sampling(max_tokens=1),
            root=bytes(32),
        )
        tracemalloc.start()
        engine.submit(engine.admit(start, Outbox()), start.outputs, None, 0)
        num_bytes, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        num_queued_tokens = engine.scheduler.num_queued_tokens
        engine.cancel("")
    assert num_bytes < 20 * len(start.prompt)
    assert num_queued_tokens < 2 * len(prompt)


async def test_a_prompt_is_scored_once_for_all_its_choices():
    async with running(runner := ToyRunner(KINDS["full"], 2000), settings()) as engine:
        answer = await generate(engine, range(101), 1, num_choices=16, score_prompt=True)
    assert [score.chosen for score in answer.prompt_scores] == list(range(100))
    assert runner.num_computed == 100 + 16


def test_a_shared_prompt_and_an_output_read_like_one_array():
    token_ids, whole = TokenIds(array("I", [1, 2, 3]), [4, 5]), array("I", [1, 2, 3, 4, 5])
    assert [token_ids[index] for index in range(-5, 5)] == [*token_ids] * 2 == [*whole] * 2
    bounds = [None, *range(-7, 8)]
    for start, stop, stride in product(bounds, bounds, [None, 2, -1]):
        assert token_ids[start:stop:stride] == whole[start:stop:stride]
