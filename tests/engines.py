"""Real engines in the test's own process, joined without a network."""

import asyncio
from array import array
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from itertools import count

import msgspec

from baton_shared.sampling import Sampling
from baton_shared.wire.messages import Failed, Reuse, Source, StartRequest
from baton_worker.engine.loop import Engine
from baton_worker.relay.outbox import Outbox

_NUMBERS = count()
_ENGINES = {}


class Answer(msgspec.Struct):
    choices: dict[int, list[int]]
    num_cached_tokens: int = 2**31
    prompt_scores: list = []

    @property
    def tokens(self):
        return self.choices[0]


class _Peers:
    async def ask(self, source, ask):
        return msgspec.msgpack.decode([answer async for answer in _ENGINES[source].provider.answer(ask)][-1])

    def request(self, source, question):
        return _ENGINES[source].provider.answer(question)


@asynccontextmanager
async def running(runner, settings):
    """An engine around `runner`. On leaving, it must hold nothing."""
    with ThreadPoolExecutor(1) as thread:
        engine = Engine(runner, thread, _Peers(), settings)
        engine.source = Source("", b"%d" % next(_NUMBERS))
        _ENGINES[engine.source] = engine
        try:
            async with asyncio.TaskGroup() as group:
                loop = group.create_task(engine.run())
                yield engine
                loop.cancel()
        finally:
            del _ENGINES[engine.source]
    assert not engine.requests
    assert not engine.unsubmitted
    assert engine.scheduler.pool.num_active == 0


async def generate(engine, prompt, max_tokens, *, context=None, peer=None, root=bytes(32), **sampling):
    """Greedy unless told otherwise.

    If `context` is given, that engine does the context phase and hands off. If `peer` is given, the first phase
    fetches what that engine has cached.
    """
    sampling = Sampling(**{"max_tokens": max_tokens, "temperature": 0.0} | sampling)
    answer = Answer({choice: [] for choice in range(sampling.num_choices)})
    start = StartRequest(
        request_id=str(next(_NUMBERS)),
        phase="context" if context else "both",
        prompt=array("I", prompt).tobytes(),
        outputs={choice: [] for choice in answer.choices},
        sampling=sampling,
        root=root,
    )
    first = context or engine
    num_at_peer = await first.puller.count_tokens_at(peer.source, start) if peer else 0
    unfinished = await _run(first, start, answer, peer and peer.source, num_at_peer)
    if unfinished:
        start = msgspec.structs.replace(start, phase="generation", outputs=unfinished)
        await _run(engine, start, answer, context.source, None)
        context.cancel(start.request_id)
    return answer


async def _run(engine, start, answer, source, num_at_source):
    """Returns the choices that are left open."""
    outbox = Outbox()
    request = engine.admit(start, outbox)
    engine.submit(request, start.outputs, source, num_at_source)
    unfinished = set(start.outputs)
    while request.choices:
        await outbox.has_news.wait()
        notices, outputs = outbox.take()
        for notice in notices:
            assert not isinstance(notice, Failed), notice
            if isinstance(notice, Reuse):
                answer.num_cached_tokens = min(answer.num_cached_tokens, notice.num_cached_tokens)
                answer.prompt_scores = answer.prompt_scores or notice.prompt_scores
        for output in outputs:
            answer.choices[output.choice].append(output.token_id)
            if output.finish_reason:
                unfinished.remove(output.choice)
    return {choice: answer.choices[choice].copy() for choice in unfinished}
