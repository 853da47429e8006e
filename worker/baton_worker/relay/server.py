"""A worker's port: the relay for routers, blocks for peers, and health and metrics for operators."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator

import msgspec
from aiohttp import WSCloseCode, WSMsgType, web
from prometheus_client.aiohttp import make_aiohttp_handler

from baton_shared.wire.capabilities import StrictDecoder
from baton_shared.wire.messages import (
    MAX_MESSAGE_BYTES,
    STATUS_SECONDS,
    Command,
    Failed,
    Heartbeat,
    Open,
    Question,
    Serving,
    Status,
    Waiting,
    differences,
)
from baton_shared.wire.signing import Receiver, SignatureError
from baton_worker import metrics
from baton_worker.relay.admission import Admission
from baton_worker.relay.connection import Connection
from baton_worker.relay.outbox import Outbox
from baton_worker.relay.status import WaitingRequests, serving_of, status_of
from baton_worker.settings import WorkerSettings
from baton_worker.transfer import tcp

log = logging.getLogger(__name__)

_OPEN_SECONDS = 10.0
_TICK_SECONDS = STATUS_SECONDS / 5  # how soon a router hears of load that other routers have caused

_QUESTIONS: StrictDecoder[Question] = StrictDecoder(Question)


class Server:
    """It answers while the model still loads, so that routers can show the worker as starting."""

    def __init__(self, receiver: Receiver, settings: WorkerSettings) -> None:
        self._receiver = receiver
        self._admission: Admission | None = None
        self._settings = settings
        self._serving: Serving | None = None
        self._waiting = WaitingRequests()
        self._connections: dict[Outbox, Connection] = {}
        self.app = web.Application(client_max_size=MAX_MESSAGE_BYTES)
        self.app.add_routes(
            [
                web.get("/relay", self._relay),
                web.post("/blocks", self._blocks),
                web.get("/health", self._health),
                web.get("/ready", self._ready),
                web.get("/metrics", self._metrics),
            ]
        )

    def open(self, admission: Admission) -> None:
        self._admission = admission
        self._announce(serving_of(admission.engine, self._settings, since=time.time()))

    def status(self) -> Status:
        if self._admission and self._serving:
            return status_of(self._admission, self._serving)
        return Status(loads_real_weights=not (self._settings.simulate or self._settings.random_weights))

    def report(self) -> None:
        """Send every router the status now."""
        for outbox in self._connections:
            outbox.has_news.set()

    async def keep_reporting(self) -> None:
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            if self._admission:
                engine = self._admission.engine
                engine.executor.watchdog.tick(_TICK_SECONDS)
                for request in self._waiting.tick(engine, _TICK_SECONDS):
                    if (connection := self._connections.get(request.outbox)) and connection.moves_waiting_requests:
                        request.outbox.notify(Waiting(request.start.request_id))
            status = self.status()
            for connection in self._connections.values():
                connection.tick(_TICK_SECONDS, status)

    @property
    def _is_stalled(self) -> bool:
        return self._admission is not None and self._admission.engine.executor.watchdog.is_stalled

    def _announce(self, serving: Serving) -> None:
        self._serving = serving
        for outbox in self._connections:
            outbox.notify(serving)

    async def _relay(self, request: web.Request) -> web.WebSocketResponse:
        socket = web.WebSocketResponse(max_msg_size=MAX_MESSAGE_BYTES, compress=False, timeout=1.0)
        await socket.prepare(request)
        try:
            first = await socket.receive(_OPEN_SECONDS)
            if first.type in (WSMsgType.BINARY, WSMsgType.TEXT):
                body, replies = self._receiver.open_question(first.data if first.type is WSMsgType.BINARY else b"")
                await self._serve(Connection(socket, msgspec.msgpack.decode(body, type=Open), replies))
        except (SignatureError, msgspec.DecodeError) as error:
            # Nothing in a refused envelope can be believed, so there is no request to answer.
            await socket.close(code=WSCloseCode.POLICY_VIOLATION, message=_refuse(request, error).encode())
        except TimeoutError:
            await socket.close(message=b"the router was silent")
        return socket

    async def _serve(self, connection: Connection) -> None:
        outbox = connection.outbox
        self._connections[outbox] = connection
        outbox.has_news.set()
        if self._serving:
            outbox.notify(self._serving)
        sender = asyncio.create_task(connection.send(self.status, lambda: self._is_stalled))
        try:
            await connection.receive(self._receiver, self._handle)
        finally:
            del self._connections[outbox]
            sender.cancel()
            if self._admission:
                self._admission.hang_up(outbox)

    def _handle(self, command: Command | Heartbeat, outbox: Outbox) -> None:
        if isinstance(command, Heartbeat):
            # The worker takes over its model's seniority, which so outlasts the workers that first served it.
            if self._serving and command.since is not None and command.since < self._serving.since:
                self._announce(msgspec.structs.replace(self._serving, since=command.since))
        elif self._admission:
            self._admission.handle(command, outbox)
        else:
            outbox.notify(Failed(command.request_id, 503, "The worker is starting."))

    async def _blocks(self, request: web.Request) -> web.StreamResponse:
        try:
            body, replies = self._receiver.open_question(await request.read())
            question = _QUESTIONS.decode(body)
        except (SignatureError, msgspec.DecodeError) as error:
            return web.Response(status=403, text=_refuse(request, error))
        if self._admission is None or self._is_stalled:
            return web.Response(status=503, text="not ready")
        engine = self._admission.engine
        if question.format != engine.format:
            return web.Response(status=409, text=f"the workers differ in {differences(question.format, engine.format)}")
        return await tcp.answer(request, replies, self._until_stalled(engine.provider.answer(question)))

    async def _until_stalled(self, bodies: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
        """A peer must not go on waiting for blocks from a step that hangs."""
        async for body in bodies:
            if self._is_stalled:
                return
            yield body

    async def _health(self, request: web.Request) -> web.Response:
        return web.Response(status=503, text="a step hangs") if self._is_stalled else web.Response(text="ok")

    async def _ready(self, request: web.Request) -> web.Response:
        state = "stalled" if self._is_stalled else self.status().state
        return web.Response(status=200 if state == "ready" else 503, text=state)

    async def _metrics(self, request: web.Request) -> web.StreamResponse:
        metrics.observe(self.status(), len(self._admission.engine.leases) if self._admission else 0)
        response: web.StreamResponse = await make_aiohttp_handler(metrics.REGISTRY)(request)
        return response


def _refuse(request: web.Request, error: SignatureError | msgspec.DecodeError) -> str:
    reason = error.reason if isinstance(error, SignatureError) else "unknown format"
    metrics.SIGNATURE_REFUSALS.labels(reason).inc()
    log.warning("Refused an envelope from %s: %s", request.remote, reason)
    return reason
