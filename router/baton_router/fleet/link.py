"""The one connection between this router and one worker, and the requests that are on it."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress

import aiohttp
import msgspec

from baton_router.fleet.view import WorkerState
from baton_shared.errors import RequestError
from baton_shared.messages import (
    MAX_MESSAGE_BYTES,
    Accepted,
    Cancel,
    Command,
    Drain,
    Failed,
    Frame,
    Open,
    Reset,
    Reuse,
    Serving,
    Source,
    StartRequest,
    TokenOutput,
)
from baton_shared.signing import Keyring, SignatureError, seal_envelope, seal_question
from baton_shared.table import Registration

log = logging.getLogger(__name__)

SILENT_TICKS = 5  # A worker that is silent for this many ticks, of about a second each, is frozen or cut off.
_CONNECT_SECONDS = 3.0
_CLOSE_SECONDS = 0.1
_RETRY_SECONDS = (0.02, 0.1, 0.25, 0.5)
_FRAMES = msgspec.msgpack.Decoder(Frame)


class PendingCommand:
    """A request, reset or drain that was sent to a worker. `changed` is set when it is accepted or fails."""

    def __init__(self, request_id: str, changed: asyncio.Event, num_tokens: int = 0, num_sequences: int = 0) -> None:
        self.request_id = request_id
        self.changed = changed
        self.num_tokens = num_tokens  # Its load. The worker's status includes this only once it is accepted.
        self.num_sequences = num_sequences
        self.is_accepted = False
        self.error: RequestError | None = None

    def on_reuse(self, reuse: Reuse) -> None:
        pass

    def on_output(self, output: TokenOutput) -> None:
        pass


class Link(WorkerState):
    """`run` connects it to the worker by a WebSocket. Any other wire needs only `next_command` and `receive`."""

    def __init__(self, registration: Registration, slot: int, on_change: Callable[[], None]) -> None:
        super().__init__(registration.name, registration.role, slot)
        self.source = Source(registration.url, registration.boot_id)
        self.is_replaced = False  # Whether a restarted or different worker now answers at this address.
        self._on_change = on_change
        self._pending_commands: dict[str, PendingCommand] = {}
        self._unaccepted: set[PendingCommand] = set()
        self._commands: asyncio.Queue[Command] = asyncio.Queue()
        self._silent_ticks = 0
        self._deadline: asyncio.Timeout | None = None

    def begin(self, pending: PendingCommand, command: StartRequest | Reset | Drain) -> None:
        self._pending_commands[pending.request_id] = pending
        self._unaccepted.add(pending)
        self.add_load(pending.num_tokens, pending.num_sequences)
        self.send(command)

    def end(self, pending: PendingCommand, *, cancel: bool) -> None:
        self._unaccepted.discard(pending)
        if self._pending_commands.pop(pending.request_id, None) and cancel:
            self.send(Cancel(pending.request_id))

    def send(self, command: Command) -> None:
        if self.status:
            self._commands.put_nowait(command)

    def next_command(self) -> Awaitable[Command]:
        """Wait for the next command that has to go to the worker."""
        return self._commands.get()

    def tick(self) -> None:
        """Silence is counted in ticks and not by the clock, so time in which the router was suspended is left out."""
        self._silent_ticks += 1
        if self._silent_ticks > SILENT_TICKS and self._deadline and not self._deadline.expired():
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
        envelope, replies = seal_question(keyring, self.source.boot_id, msgspec.msgpack.encode(Open()))
        sender = asyncio.create_task(self._send_commands(socket, keyring, envelope))
        self._silent_ticks = 0
        try:
            async with asyncio.timeout(None) as self._deadline:
                while (message := await socket.receive()).type is aiohttp.WSMsgType.BINARY:
                    self.receive(_FRAMES.decode(replies.verify(message.data)))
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
        pending_commands = self._pending_commands
        for notice in frame.notices:
            if isinstance(notice, Serving):
                self.serving = notice
            elif pending := pending_commands.get(notice.request_id):
                self._notify(pending, notice)
        for output in frame.outputs:
            if pending := pending_commands.get(output.request_id):
                pending.on_output(output)

        previous = self.status
        self.update_status(frame.status)
        for pending in self._unaccepted:
            self.add_load(pending.num_tokens, pending.num_sequences)
        if previous is None or previous.state != frame.status.state:
            self._on_change()

    def _notify(self, pending: PendingCommand, notice: Accepted | Failed | Reuse) -> None:
        self._unaccepted.discard(pending)
        if isinstance(notice, Accepted):
            pending.is_accepted = True
        elif isinstance(notice, Failed):
            pending.error = RequestError(notice.message, status=notice.status, param=notice.param)
        else:
            pending.on_reuse(notice)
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
        if self.status:
            self.status = None
            self._on_change()
