"""Constrained requests through a worker's admission and engine, beside other tenants' streams."""

import asyncio
import threading
import weakref
from array import array
from contextlib import asynccontextmanager
from itertools import count
from types import SimpleNamespace

import numpy as np
import pytest

from baton_shared.sampling import Sampling
from baton_shared.wire.messages import Failed, StartRequest
from baton_worker.engine.grammar import Grammars
from baton_worker.relay.admission import Admission
from baton_worker.relay.outbox import Outbox
from tests.engines import running
from tests.templates import EOS, small_tokenizer
from tests.worker.engine.toy_model import KINDS, ToyRunner, settings

TOKENIZER = small_tokenizer("", style="byte_level")
END = TOKENIZER.token_to_id(EOS)
SLOW = "// slow\n"
_IDS = count()


class MaskedRunner(ToyRunner):
    """Draws one of the allowed tokens, chosen by the position and the choice alone."""

    vocab_size = TOKENIZER.get_vocab_size()

    def run(self, step):
        results = super().run(step)
        for span, result in zip(step.spans, results, strict=True):
            if span.draw and span.draw.sampling.grammar:
                result.token_id = pick(span.draw.allowed, span.draw.position, span.draw.choice)
        return results


def pick(mask, position, choice):
    allowed = np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little"))
    return int(allowed[hash((position, choice)) % len(allowed)])


class WatchedGrammars(Grammars):
    """The masks of a grammar that starts with `SLOW` take until `gate` is set."""

    def __init__(self):
        super().__init__(TOKENIZER, MaskedRunner.vocab_size, frozenset({END}))
        self.gate, self.is_held = threading.Event(), threading.Event()
        self.alive = weakref.WeakSet()
        self.most_alive = self.num_compiled = 0

    def compile(self, grammar, *limits):
        self.alive.add(matcher := super().compile(grammar, *limits))
        self.most_alive = max(self.most_alive, len(self.alive))
        self.num_compiled += 1
        return self._gated(matcher) if grammar.startswith(SLOW) else matcher

    def _gated(self, matcher):
        def allowed():
            self.is_held.set()
            assert self.gate.wait(5)
            return matcher.allowed()

        return SimpleNamespace(allowed=allowed, consume=matcher.consume, copy=lambda: self._gated(matcher.copy()))


@asynccontextmanager
async def worker(**changes):
    """Yields the grammars, and a function that serves a request and returns its choices or its failure."""
    grammars, options = WatchedGrammars(), settings(**{"step_tokens": 128} | changes)
    async with running(MaskedRunner(KINDS["recurrent"], 2000), options) as engine:
        admission = Admission(engine, SimpleNamespace(fingerprint=""), grammars, options)

        async def serve(grammar, max_tokens, tenant=b"", num_choices=1, priority=0):
            outbox, choices = Outbox(), [[] for _ in range(num_choices)]
            start = StartRequest(
                request_id=str(next(_IDS)),
                phase="both",
                prompt=array("I", [1, 2, 3]).tobytes(),
                outputs={choice: [] for choice in range(num_choices)},
                sampling=Sampling(
                    max_tokens=max_tokens, grammar=grammar, stop_token_ids=frozenset({END} if grammar else ())
                ),
                root=tenant.ljust(32),
                tenant=tenant,
                priority=priority,
            )
            admission.handle(start, outbox)
            while start.request_id in engine.requests:
                await outbox.has_news.wait()
                notices, outputs = outbox.take()
                if failures := [notice for notice in notices if isinstance(notice, Failed)]:
                    return failures[0]
                for output in outputs:
                    choices[output.choice].append(output.token_id)
            return choices

        yield grammars, serve


def walk(grammar, max_tokens, choice=0):
    """What the runner draws, by one matcher with nothing around it."""
    matcher, output = Grammars(TOKENIZER, MaskedRunner.vocab_size, frozenset({END})).compile(grammar), []
    while len(output) < max_tokens and END not in output:
        output.append(pick(matcher.allowed(), 3 + len(output), choice))
        matcher.consume(output[-1:])
    return output


async def test_other_streams_go_on_while_a_tenants_masks_are_not_ready():
    grammar = "start: /[a-z]{30}/"
    async with worker(max_running=8) as (grammars, serve):
        heavy = asyncio.gather(*(serve(SLOW + grammar, 5, b"a") for _ in range(20)))
        await asyncio.to_thread(grammars.is_held.wait)
        plain, constrained = await asyncio.gather(serve(None, 20, b"b"), serve(grammar, 20, b"c"))
        assert (len(plain[0]), constrained) == (20, [walk(grammar, 20)])
        assert not heavy.done()
        grammars.gate.set()
        assert await heavy == [[walk(grammar, 5)]] * 20


async def test_a_grammar_that_outgrows_its_memory_gives_the_same_tokens():
    grammar = "start: /[a-z ]{4500}/"
    async with worker() as (grammars, serve):
        assert await serve(grammar, 5000, num_choices=2) == [walk(grammar, 5000, choice) for choice in range(2)]
        assert grammars.num_compiled > 1


@pytest.mark.parametrize("max_running", [2, 128])
async def test_only_so_many_of_a_tenants_large_grammars_are_in_memory_at_once(max_running):
    grammar = f"// {'padding' * 150_000}\nstart: /[a-z]{{300}}/"
    async with worker(max_running=max_running) as (grammars, serve):
        answers = await asyncio.gather(*(serve(grammar, 100, priority=-number) for number in range(16)))
        assert answers == [[walk(grammar, 100)]] * 16
        assert grammars.most_alive < 10


async def test_a_grammar_that_cannot_be_compiled_fails_its_own_request():
    async with worker() as (_, serve):
        failure, plain = await asyncio.gather(serve("start: <[999999]>", 5), serve(None, 5))
        assert (failure.status, len(plain[0])) == (400, 5)
