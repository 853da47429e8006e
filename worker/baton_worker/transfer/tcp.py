"""Moves blocks between workers over TCP. One worker posts an envelope, and the other answers with signed frames."""

import logging
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from typing import Protocol

import aiohttp
import msgspec
from aiohttp import web

from baton_shared.wire.messages import MAX_MESSAGE_BYTES, PrefixQuery, Question, Source
from baton_shared.wire.signing import MAC_BYTES, Keyring, Replies, SignatureError, seal_question

log = logging.getLogger(__name__)

SILENCE_SECONDS = 5.0  # A transfer is abandoned if the peer sends nothing for this long.
_LENGTH_BYTES = 4


class Transport(Protocol):
    """How a worker asks other workers for blocks.

    A transfer that fails in any way just ends early, and the caller computes what is missing.
    """

    async def ask(self, source: Source, ask: PrefixQuery) -> int:
        """How many of the query's tokens `source` can give."""

    def request(self, source: Source, question: Question) -> AsyncGenerator[memoryview]:
        """The bodies of the frames that answer a question, without the keep-alives."""


class Peers:
    """The `Transport` over TCP."""

    def __init__(self, session: aiohttp.ClientSession, keyring: Keyring) -> None:
        self._session = session
        self._keyring = keyring

    async def ask(self, source: Source, ask: PrefixQuery) -> int:
        async with aclosing(self.request(source, ask)) as frames:
            return sum([msgspec.msgpack.decode(frame, type=int) async for frame in frames])

    async def request(self, source: Source, question: Question) -> AsyncGenerator[memoryview]:
        envelope, replies = seal_question(self._keyring, source.boot_id, msgspec.msgpack.encode(question))
        timeout = aiohttp.ClientTimeout(sock_connect=SILENCE_SECONDS, sock_read=SILENCE_SECONDS)
        try:
            async with self._session.post(
                f"{source.url}/blocks", data=envelope, timeout=timeout, allow_redirects=False
            ) as response:
                if response.status != 200:
                    log.warning("%s gives no blocks: %r", source.url, await response.content.read(500))
                    return
                while length := int.from_bytes(await response.content.readexactly(_LENGTH_BYTES)):
                    if length > 4 * MAX_MESSAGE_BYTES:
                        raise SignatureError("altered")
                    if body := replies.verify(await response.content.readexactly(length)):
                        yield body
                await response.read()  # The connection is reused only if the response is read to its end.
        except (aiohttp.ClientError, EOFError, TimeoutError, SignatureError) as error:
            log.warning("A transfer from %s broke off: %r", source.url, error)


async def answer(request: web.Request, replies: Replies, bodies: AsyncIterator[bytes]) -> web.StreamResponse:
    """Send the answer to a peer's question.

    Each frame has its length in front, and a length of zero ends the answer. A frame with no body is a keep-alive.
    """
    response = web.StreamResponse()
    await response.prepare(request)
    async for body in bodies:
        await response.write(b"".join(((len(body) + MAC_BYTES).to_bytes(_LENGTH_BYTES), body, replies.mac(body))))
    await response.write_eof(bytes(_LENGTH_BYTES))
    return response
