"""The one connection between this router and one worker, and the requests that are on it."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress

import aiohttp
import msgspec

from baton_router import metrics
from baton_router.fleet.worker_state import Load, WorkerState
from baton_shared.errors import RequestError
from baton_shared.table import Registration
from baton_shared.wire.capabilities import CAPABILITIES, capability_of
from baton_shared.wire.messages import (
    MAX_MESSAGE_BYTES,
    SILENCE_SECONDS,
    Accepted,
    Cancel,
    Command,
    Drain,
    Failed,
    Frame,
    Heartbeat,
    Open,
    PromptScores,
    RequestNotice,
    Reset,
    Reuse,
    Serving,
    Source,
    StartRequest,
    TokenOutput,
    Waiting,
)
from baton_shared.wire.signing import Keyring, SignatureError, seal_envelope, seal_question

log = logging.getLogger(__name__)

TICK_SECONDS = 1.0
_LARGE_FRAME_BYTES = 2**14
_CONNECT_SECONDS = 3.0
_CLOSE_SECONDS = 0.1
_RETRY_SECONDS = (0.02, 0.1, 0.25, 0.5)
_FRAMES = msgspec.msgpack.Decoder(Frame)


class PendingCommand:
    """A request, reset or drain that was sent to a worker. `changed` is set when it is accepted or fails."""

    def __init__(self, request_id: str, changed: asyncio.Event, load: Load | None = None) -> None:
        self.request_id = request_id
        self.changed = changed
        self.load = load or Load()  # The worker's status includes this only once it is accepted.
        self.is_accepted = False
        self.error: RequestError | None = None

    def on_notice(self, notice: Reuse | PromptScores | Waiting) -> None:
        pass

    def on_output(self, output: TokenOutput) -> bool:
        """Returns whether the token goes to a client."""
        return False


class Link(WorkerState):
    """`run` connects it to the worker by a WebSocket. Any other wire needs only `next_command` and `receive`."""

    def __init__(self, registration: Registration, slot: int, on_change: Callable[[], None]) -> None:
        super().__init__(registration.name, registration.role, slot, registration.model.hub_name)
        self.source = Source(registration.url, registration.boot_id)
        self.is_replaced = False  # Whether a restarted or different worker now answers at this address.
        self.is_untried = True  # Whether the first attempt to connect has neither succeeded nor failed yet.
        self._on_change = on_change
        self._pending_commands: dict[str, PendingCommand] = {}
        self._unaccepted: set[PendingCommand] = set()
        self._commands: asyncio.Queue[Command | Heartbeat] = asyncio.Queue()
        self._silent_ticks = 0
        self._deadline: asyncio.Timeout | None = None

    def begin(self, pending: PendingCommand, command: StartRequest | Reset | Drain) -> None:
        self._pending_commands[pending.request_id] = pending
        self._unaccepted.add(pending)
        self.add_load(pending.load)
        self.send(command)

    def end(self, pending: PendingCommand, *, cancel: bool) -> None:
        self._unaccepted.discard(pending)
        if self._pending_commands.pop(pending.request_id, None) and cancel:
            self.send(Cancel(pending.request_id))

    def send(self, command: Command | Heartbeat) -> None:
        if self.status:
            self._commands.put_nowait(command)

    def next_command(self) -> Awaitable[Command | Heartbeat]:
        """Wait for the next command that has to go to the worker."""
        return self._commands.get()

    def tick(self, since: float | None) -> None:
        """Show the worker that this router is alive, and check that the worker is. `since` is as in `Heartbeat`.

        Silence is counted in ticks and not by the clock, so time in which the router was suspended is left out.
        """
        if capability_of(Heartbeat) in self.capabilities:
            self.send(Heartbeat(since if self.is_serving else None))
        self._silent_ticks += 1
        if self._silent_ticks * TICK_SECONDS > SILENCE_SECONDS and self._deadline and not self._deadline.expired():
            self._deadline.reschedule(0)

    async def run(self, session: aiohttp.ClientSession, keyring: Keyring) -> None:
        """Keep connected, until cancelled."""
        num_failures = 0
        while not self.is_replaced:
            cause = None  # It stays None if the router itself ends the link, which needs no warning.
            try:
                cause = await self._serve_connection(session, keyring)
            except (aiohttp.ClientError, OSError, SignatureError, msgspec.DecodeError) as error:
                cause = str(error) or "it does not answer"
            finally:
                num_failures = 1 if self.status else num_failures + 1
                self._lose(cause or "the router let go of it", should_warn=cause is not None and num_failures == 1)
            await asyncio.sleep(_RETRY_SECONDS[min(num_failures, len(_RETRY_SECONDS)) - 1])

    async def _serve_connection(self, session: aiohttp.ClientSession, keyring: Keyring) -> str:
        """Connect, and exchange commands and frames until the worker ends the connection. Returns its reason."""
        async with asyncio.timeout(_CONNECT_SECONDS):
            socket = await session.ws_connect(f"{self.source.url}/relay", max_msg_size=MAX_MESSAGE_BYTES)
        envelope, replies = seal_question(keyring, self.source.boot_id, msgspec.msgpack.encode(Open(CAPABILITIES)))
        sender = asyncio.create_task(self._send_commands(socket, keyring, envelope))
        self._silent_ticks = 0
        try:
            async with asyncio.timeout(None) as self._deadline:
                while (message := await socket.receive()).type is aiohttp.WSMsgType.BINARY:
                    self.receive(_FRAMES.decode(replies.verify(message.data)))
                    if len(message.data) > _LARGE_FRAME_BYTES:  # `receive` does not yield while frames are queued.
                        await asyncio.sleep(0)
        finally:
            self._deadline = None
            sender.cancel()
            with suppress(TimeoutError):  # A frozen worker must not hold up the failover of its requests.
                await asyncio.wait_for(socket.close(), _CLOSE_SECONDS)
        self.is_replaced = message.extra == "misaddressed"
        return f"it closed the connection: {message.extra!r}" if message.extra else "the connection closed"

    async def _send_commands(self, socket: aiohttp.ClientWebSocketResponse, keyring: Keyring, envelope: bytes) -> None:
        try:
            while True:
                await socket.send_bytes(envelope)
                body = msgspec.msgpack.encode(await self.next_command())
                envelope = seal_envelope(keyring, self.source.boot_id, body)
        except ConnectionError:
            pass  # The task that receives frames sees this too, and handles it.

    def receive(self, frame: Frame) -> None:
        """Pass a frame's notices and tokens to their requests, and take in the worker's status."""
        self._silent_ticks = 0
        pending_commands, previous, previous_serving = self._pending_commands, self.status, self.serving
        for notice in frame.notices:
            if isinstance(notice, Serving):
                self.update_serving(notice)
            elif pending := pending_commands.get(notice.request_id):
                self._notify(pending, notice)
        num_tokens = 0
        for output in frame.outputs:
            if pending := pending_commands.get(output.request_id):
                num_tokens += pending.on_output(output)
        if num_tokens:  # Counting costs as much as passing a token on, so it is done once for the frame.
            metrics.OUTPUT_TOKENS.inc(num_tokens)

        self.update_status(frame.status)
        for pending in self._unaccepted:
            self.add_load(pending.load)
        if previous is None or previous.state != frame.status.state or self.serving is not previous_serving:
            self.is_untried = False
            self._on_change()

    def _notify(self, pending: PendingCommand, notice: RequestNotice) -> None:
        self._unaccepted.discard(pending)
        if isinstance(notice, Accepted):
            pending.is_accepted = True
        elif isinstance(notice, Failed):
            pending.error = RequestError(notice.message, status=notice.status, param=notice.param)
        else:
            pending.on_notice(notice)
            return
        pending.changed.set()

    def _lose(self, cause: str, should_warn: bool) -> None:
        if should_warn and (self._pending_commands or not self.status or self.status.state != "draining"):
            log.warning("Worker %s is out of reach: %s", self.name, cause)
        for pending in self._pending_commands.values():
            pending.error = RequestError(f"Worker {self.name} was lost: {cause}.", status=502)
            pending.changed.set()
        self._pending_commands.clear()
        self._unaccepted.clear()
        self._commands = asyncio.Queue()
        if self.status or self.is_untried:
            self.status, self.is_untried = None, False
            self._on_change()
