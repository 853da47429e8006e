"""Passes a router's commands to the engine, and refuses requests that are invalid or for which there is no room."""

import asyncio
import logging
import signal
from array import array
from functools import partial

import msgspec
import numpy as np

from baton_shared.block_keys import TOKEN_BYTES
from baton_shared.errors import PromptTooLongError, RequestError
from baton_shared.rendering.chat import Chat, Controls
from baton_shared.rendering.renderer import Renderer
from baton_shared.wire.messages import (
    Accepted,
    Cancel,
    Command,
    Drain,
    Failed,
    Prefetch,
    Renew,
    Reset,
    Resume,
    StartRequest,
    Stop,
)
from baton_worker import metrics
from baton_worker.engine.grammar import Grammars
from baton_worker.engine.lanes import Lanes
from baton_worker.engine.loop import Engine
from baton_worker.engine.masks import RequestGrammar
from baton_worker.engine.request import EngineRequest
from baton_worker.relay.outbox import Outbox
from baton_worker.settings import WorkerSettings

log = logging.getLogger(__name__)

# One tenant may use at most three quarters of the places that other tenants have left, so that they can still get in.
_TENANT_SHARE = 0.75


class Admission:
    def __init__(self, engine: Engine, renderer: Renderer, grammars: Grammars, settings: WorkerSettings) -> None:
        self.engine = engine
        self.is_draining = False
        self._renderer = renderer
        self._grammars = grammars
        self._lanes = Lanes("admission")
        self._num_places = settings.max_running + settings.max_waiting

    def handle(self, command: Command, outbox: Outbox) -> None:
        engine, request_id = self.engine, command.request_id
        match command:
            case StartRequest():
                try:
                    self._check(command)
                except RequestError as error:
                    outbox.notify(Failed(request_id, error.status, error.message, error.param))
                else:
                    admitted = engine.admit(self._fitted(command), outbox)
                    admitted.preparation = asyncio.create_task(self._prepare(admitted))
            case Prefetch():
                if (request := engine.requests.get(request_id)) and not request.sequences:
                    engine.prefetch(request, command.source, command.awaited)
            case Resume():
                if (request := engine.requests.get(request_id)) and not request.sequences:
                    engine.submit(request, command.outputs, command.source, None)
            case Stop():
                engine.stop(request_id, command.choice)
            case Cancel():
                engine.cancel(request_id)
            case Renew():
                engine.leases.renew(request_id)
            case Reset():
                engine.reset(command.tenant)
                outbox.notify(Accepted(request_id))
            case Drain():
                self.is_draining = True
                outbox.notify(Accepted(request_id))
                signal.raise_signal(signal.SIGTERM)

    def hang_up(self, outbox: Outbox) -> None:
        """A router has disconnected. Its clients are gone too, so cancel all of its requests."""
        for request_id in [key for key, request in self.engine.requests.items() if request.outbox is outbox]:
            self.engine.cancel(request_id)
        self.engine.leases.release_all(outbox)

    def _check(self, start: StartRequest) -> None:
        runner = self.engine.runner
        if self.is_draining:
            raise RequestError("The worker is draining.", status=503)
        if start.request_id in self.engine.requests or start.request_id in self.engine.leases:
            raise RequestError("The request's id is in use.", status=409)
        if start.renderer != self._renderer.fingerprint:
            raise RequestError("The router's renderer (tokenizer or template) is not the worker's.", status=409)
        if start.controls:
            self._renderer.guard(msgspec.json.decode(start.controls, type=Controls))
        num_tokens = len(start.prompt) // TOKEN_BYTES + max(map(len, start.outputs.values()))
        if num_tokens >= runner.max_model_len:
            raise PromptTooLongError(num_tokens, runner.max_model_len)
        largest = max([int(np.frombuffer(start.prompt, np.uint32).max()), *start.sampling.logit_bias])
        if largest >= runner.vocab_size:
            raise RequestError(f"Token {largest} is in the tokenizer, but the model has only {runner.vocab_size}.")
        if not start.is_retry and not self._has_room_for(start):
            raise RequestError("The server is at capacity. Try again shortly.", status=429)

    def _fitted(self, start: StartRequest) -> StartRequest:
        """Cut `max_tokens` to this worker's limit. After a failover, it may have been set for a larger worker."""
        room = self.engine.runner.max_model_len - len(start.prompt) // TOKEN_BYTES
        if start.sampling.max_tokens > room:
            start.sampling = msgspec.structs.replace(start.sampling, max_tokens=room)
        return start

    def _has_room_for(self, start: StartRequest) -> bool:
        """Each choice takes one place. An idle worker takes any request, however many choices it has."""
        if not self.engine.requests:
            return True
        num_free = self._num_places - self._num_places_taken()
        return len(start.outputs) <= num_free and self._is_within_share(start, num_free)

    def _is_within_share(self, start: StartRequest, num_free: int) -> bool:
        """Whether the tenant would still be under its share when the last of the request's choices comes."""
        if not start.tenant:  # On a router without keys there is no other tenant to leave room for.
            return True
        num_own = self._num_places_taken(start.tenant)
        return num_own + len(start.outputs) - 1 < _TENANT_SHARE * (num_own + num_free)

    def _num_places_taken(self, tenant: bytes | None = None) -> int:
        requests = self.engine.requests.values()
        return sum(len(request.choices) for request in requests if tenant in (None, request.start.tenant))

    async def _prepare(self, request: EngineRequest) -> None:
        """The slow part of admission. The request may be cancelled at any await."""
        start = request.start
        try:
            if start.chat and not await self._lanes.run(start.tenant, partial(self._renders_the_same, start)):
                metrics.RENDER_MISMATCHES.inc()
                raise RequestError("The worker renders this chat to other tokens than the router does.", status=409)
            if text := start.sampling.grammar:
                grammar = RequestGrammar(self._grammars, text, start.tenant, request.sequences.values())
                await self._lanes.run(start.tenant, grammar.check)
                request.grammar = grammar
                self.engine.masks.adopt(grammar)
            request.outbox.notify(Accepted(start.request_id))
            if start.phase != "generation":
                num_at_source = await self.engine.puller.count_tokens_at(start.source, start) if start.source else 0
                self.engine.submit(request, start.outputs, start.source, num_at_source)
        except RequestError as error:
            self.engine.fail(start.request_id, error)
        except Exception:
            log.exception("Request %s could not be taken in", start.request_id)
            self.engine.fail(start.request_id, RequestError("The worker failed on this request.", status=500))

    def _renders_the_same(self, start: StartRequest) -> bool:
        chat = msgspec.json.decode(start.chat, type=Chat)
        return self._renderer.render(chat, start.tenant.hex()) == array("I", start.prompt)
