"""One router's connection to this worker: commands come in, and frames go out."""

import asyncio
import logging
from collections.abc import Callable

import msgspec
from aiohttp import WSCloseCode, WSMsgType, web

from baton_shared.wire.capabilities import CAPABILITIES, StrictDecoder, capability_of
from baton_shared.wire.messages import (
    SILENCE_SECONDS,
    STATUS_SECONDS,
    Cancel,
    Command,
    Failed,
    Frame,
    Heartbeat,
    Open,
    PromptScores,
    StartRequest,
    Status,
    Waiting,
)
from baton_shared.wire.signing import Receiver, Replies
from baton_worker.relay.outbox import Outbox

log = logging.getLogger(__name__)

# A router takes longer to read prompt scores than we to send them. Without a pause, tokens would queue behind them.
_BETWEEN_SCORES_SECONDS = 0.001

_COMMANDS: StrictDecoder[Command | Heartbeat] = StrictDecoder(Command | Heartbeat)


class _Addressee(msgspec.Struct):
    """The request that a command is about. This much can be read even of a command from a later version."""

    request_id: str


class Connection:
    def __init__(self, socket: web.WebSocketResponse, router: Open, replies: Replies) -> None:
        self.outbox = Outbox(splits_scores=capability_of(PromptScores) in router.capabilities)
        self.moves_waiting_requests = capability_of(Waiting) in router.capabilities
        self._sends_heartbeats = capability_of(Heartbeat) in router.capabilities
        self._is_same_version = router.capabilities == CAPABILITIES
        self._socket = socket
        self._replies = replies
        self._last_status: Status | None = None
        self._seconds_since_sent = self._seconds_since_heard = 0.0
        self._deadline: asyncio.Timeout | None = None

    def tick(self, seconds: float, status: Status) -> None:
        """Time is counted in ticks and not by the clock, so time in which the worker was suspended is left out."""
        self._seconds_since_sent += seconds
        if status.state != "starting":  # Until then the router does not know that this worker takes heartbeats.
            self._seconds_since_heard += seconds
        if status != self._last_status or self._seconds_since_sent >= STATUS_SECONDS:
            self.outbox.has_news.set()
        if self._sends_heartbeats and self._seconds_since_heard > SILENCE_SECONDS and self._deadline:
            log.warning("A router has been silent for %g s, so its requests are cancelled", SILENCE_SECONDS)
            self._deadline.reschedule(0)
            self._deadline = None

    async def receive(self, receiver: Receiver, handle: Callable[[Command | Heartbeat, Outbox], None]) -> None:
        """Pass on commands until the router hangs up. Raises `TimeoutError` if it is frozen or cut off."""
        async with asyncio.timeout(None) as self._deadline:
            async for message in self._socket:
                body = receiver.open(message.data if message.type is WSMsgType.BINARY else b"")
                self._seconds_since_heard = 0.0
                try:
                    command = _COMMANDS.decode(body)
                except msgspec.ValidationError as error:
                    command = self._refuse(msgspec.msgpack.decode(body, type=_Addressee).request_id, error)
                if isinstance(command, StartRequest) and not self._is_same_version:
                    command.chat = b""  # Another version may rightly render a chat otherwise, so it is not checked.
                handle(command, self.outbox)

    async def send(self, status: Callable[[], Status], is_stalled: Callable[[], bool]) -> None:
        """Send a frame whenever there is news, until the router is gone or a step hangs."""
        outbox = self.outbox
        while await outbox.has_news.wait() and not is_stalled():
            self._last_status, self._seconds_since_sent = status(), 0.0
            body = msgspec.msgpack.encode(Frame(self._last_status, *outbox.take()))
            try:
                await self._socket.send_bytes(body + self._replies.mac(body))
            except ConnectionError:
                return
            if outbox.has_news.is_set():  # Neither `wait` nor `send_bytes` would let the engine run in between.
                await asyncio.sleep(_BETWEEN_SCORES_SECONDS if outbox.has_unsent_scores else 0)
        await self._socket.close(code=WSCloseCode.TRY_AGAIN_LATER, message=b"a step hangs")

    def _refuse(self, request_id: str, error: msgspec.ValidationError) -> Cancel:
        """A command is signed, but says something that this version does not know. Only its request ends."""
        log.warning("Request %s is refused, because its router is newer than this worker: %s", request_id, error)
        self.outbox.notify(Failed(request_id, 501, f"The worker is too old for this request: {error}."))
        return Cancel(request_id)
