"""A worker's port: the relay for routers, blocks for peers, and health and metrics for operators."""

import asyncio
import logging
from collections.abc import AsyncIterator

import msgspec
from aiohttp import WSCloseCode, WSMsgType, web
from prometheus_client.aiohttp import make_aiohttp_handler

from baton_shared.messages import (
    MAX_MESSAGE_BYTES,
    STATUS_SECONDS,
    Command,
    Failed,
    Frame,
    Open,
    Question,
    Serving,
    Status,
    differences,
)
from baton_shared.signing import Receiver, Replies, SignatureError
from baton_worker import metrics
from baton_worker.relay.admission import Admission
from baton_worker.relay.outbox import Outbox
from baton_worker.relay.status import status_of
from baton_worker.transfer import tcp

log = logging.getLogger(__name__)

_OPEN_SECONDS = 10.0
_TICK_SECONDS = STATUS_SECONDS / 5  # how soon a router hears of load that other routers have caused

_COMMANDS: msgspec.msgpack.Decoder[Command] = msgspec.msgpack.Decoder(Command)
_QUESTIONS: msgspec.msgpack.Decoder[Question] = msgspec.msgpack.Decoder(Question)


class Server:
    """It answers while the model still loads, so that routers can show the worker as starting."""

    def __init__(self, receiver: Receiver) -> None:
        self._receiver = receiver
        self._admission: Admission | None = None
        self._outboxes: set[Outbox] = set()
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
        for outbox in self._outboxes:
            self._introduce(outbox)

    def status(self) -> Status:
        return status_of(self._admission) if self._admission else Status()

    def report(self) -> None:
        """Send every router the status now."""
        for outbox in self._outboxes:
            outbox.has_news.set()

    async def keep_reporting(self) -> None:
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            if self._admission:
                self._admission.engine.executor.watchdog.tick(_TICK_SECONDS)
            status = self.status()
            for outbox in self._outboxes:
                outbox.quiet_seconds += _TICK_SECONDS
                if status != outbox.last_status or outbox.quiet_seconds >= STATUS_SECONDS:
                    outbox.has_news.set()

    @property
    def _is_stalled(self) -> bool:
        return self._admission is not None and self._admission.engine.executor.watchdog.is_stalled

    def _introduce(self, outbox: Outbox) -> None:
        outbox.has_news.set()
        if self._admission:
            engine = self._admission.engine
            outbox.notify(Serving(engine.format, engine.runner.max_model_len, engine.leases.seconds))

    async def _relay(self, request: web.Request) -> web.WebSocketResponse:
        socket = web.WebSocketResponse(max_msg_size=MAX_MESSAGE_BYTES, compress=False, timeout=1.0)
        await socket.prepare(request)
        outbox = Outbox()
        sender = None
        try:
            first = await socket.receive(_OPEN_SECONDS)
            if first.type not in (WSMsgType.BINARY, WSMsgType.TEXT):
                return socket
            body, replies = self._receiver.open_question(first.data if first.type is WSMsgType.BINARY else b"")
            msgspec.msgpack.decode(body, type=Open)
            self._outboxes.add(outbox)
            self._introduce(outbox)
            sender = asyncio.create_task(self._send(socket, outbox, replies))
            async for message in socket:
                command = _COMMANDS.decode(
                    self._receiver.open(message.data if message.type is WSMsgType.BINARY else b"")
                )
                if self._admission:
                    self._admission.handle(command, outbox)
                else:
                    outbox.notify(Failed(command.request_id, 503, "The worker is starting."))
        except (SignatureError, msgspec.DecodeError) as error:
            # Nothing in a refused envelope can be believed, so there is no request to answer.
            await socket.close(code=WSCloseCode.POLICY_VIOLATION, message=_refuse(request, error).encode())
        except TimeoutError:
            await socket.close()
        finally:
            self._outboxes.discard(outbox)
            if sender:
                sender.cancel()
            if self._admission:
                self._admission.hang_up(outbox)
        return socket

    async def _send(self, socket: web.WebSocketResponse, outbox: Outbox, replies: Replies) -> None:
        while await outbox.has_news.wait() and not self._is_stalled:
            outbox.last_status, outbox.quiet_seconds = self.status(), 0.0
            body = msgspec.msgpack.encode(Frame(outbox.last_status, *outbox.take()))
            try:
                await socket.send_bytes(body + replies.mac(body))
            except ConnectionError:
                return
        await socket.close(code=WSCloseCode.TRY_AGAIN_LATER, message=b"a step hangs")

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
