"""The ways in which the heavy tenant sends its requests. A play returns its outcome, in a few words."""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from typing import Any
from urllib.parse import urlsplit

import aiohttp
import msgspec
import psutil

from baton_deploy.client.router_client import RouterClient
from benchmarks.harness.client import Client, open_session
from benchmarks.neighbours.fleets import KEYS, Fleet

Play = Callable[[Fleet], Awaitable[str]]
Body = dict[str, Any]

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"

_POLL_SECONDS = 0.05
_DRAIN_SECONDS = 0.5


def post(path: str, *bodies: Body) -> Play:
    """Send all the bodies at once, and read the replies."""
    encoded = [msgspec.json.encode(body) for body in bodies]

    async def play(fleet: Fleet) -> str:
        async with open_session(KEYS["heavy"]) as session:
            replies = await asyncio.gather(*(_post(session, fleet.urls[-1] + path, data) for data in encoded))
        return f"{sum(size for _, size in replies) / 1e6:.1f} MB: {_tally(status for status, _ in replies)}"

    return play


def with_newcomer(heavy: Play, after_seconds: float, prompt: str = "Hello") -> Play:
    """While the heavy requests run, a third tenant asks for five tokens. Then the heavy tenant hangs up."""

    async def play(fleet: Fleet) -> str:
        async with _meanwhile(heavy, fleet) as task, open_session(KEYS["newcomer"]) as session:
            await asyncio.sleep(after_seconds)
            if task.done():
                return f"over before the newcomer came: {task.result()}"
            began, messages = time.monotonic(), [{"role": "user", "content": prompt}]
            await Client(session, fleet.urls[0], {}).chat(messages, min_prompt_tokens=1, output_tokens=5)
            return f"a newcomer is served in {time.monotonic() - began:.2f} s"

    return play


def with_frozen_router(heavy: Play, num_sequences: int) -> Play:
    """Freeze the heavy tenant's router once its sequences run, and wait until the workers have released them."""

    async def play(fleet: Fleet) -> str:
        admin = RouterClient(fleet.urls[0], KEYS["admin"])

        async def until_held(count: int) -> None:
            while sum(each["running"] + each["waiting"] for each in await asyncio.to_thread(admin.workers)) != count:
                await asyncio.sleep(_POLL_SECONDS)

        num_innocent = sum(worker["role"] == "generation" for worker in admin.workers())
        async with _meanwhile(heavy, fleet):
            await until_held(num_innocent + num_sequences)
            router, began = psutil.Process(fleet.router_pids[-1]), time.monotonic()
            router.suspend()
            try:
                await until_held(num_innocent)
            finally:
                router.resume()
            outcome = f"released in {time.monotonic() - began:.1f} s"
        async with open_session(KEYS["heavy"]) as session:  # The next play needs this router to have reconnected.
            await Client(session, fleet.urls[-1], {}).wait_for_answer(10)
        return outcome

    return play


def request_bytes(path: str, body: Body) -> bytes:
    data = msgspec.json.encode(body)
    head = f"POST {path} HTTP/1.1\r\nHost: 127.0.0.1\r\nAuthorization: Bearer {KEYS['heavy']}\r\n"
    return f"{head}Content-Length: {len(data)}\r\n\r\n".encode() + data


def send_and_stall(data: bytes, num_connections: int, seconds: float) -> Play:
    """Send these bytes on each connection, do nothing for a while, and hang up."""

    async def stall(url: str) -> str:
        address = urlsplit(url)
        reader, writer = await asyncio.open_connection(address.hostname, address.port)
        with contextlib.closing(writer):
            try:
                writer.write(data)
                await writer.drain()
                await asyncio.sleep(seconds)
                status_line = await asyncio.wait_for(reader.readline(), _POLL_SECONDS)
                if b" 200 " in status_line:
                    rest = await asyncio.wait_for(reader.read(), _DRAIN_SECONDS)
                    return "200" if rest.endswith(b"\r\n0\r\n\r\n") else "cut off"
            except ConnectionError:
                return "cut off"
            except TimeoutError:
                return "still open"
            return status_line.split()[1].decode() if status_line else "closed"

    async def play(fleet: Fleet) -> str:
        return _tally(await asyncio.gather(*(stall(fleet.urls[0]) for _ in range(num_connections))))

    return play


async def _post(session: aiohttp.ClientSession, url: str, data: bytes) -> tuple[str, int]:
    """The status of the reply, and its size."""
    num_bytes, tail = 0, b""
    try:
        async with session.post(url, data=_in_pieces(data), headers={"Content-Length": str(len(data))}) as reply:
            async for piece in reply.content.iter_any():
                num_bytes, tail = num_bytes + len(piece), (tail + piece[-1024:])[-1024:]
    except aiohttp.ClientError:
        return "cut off", num_bytes
    if reply.status == 400:
        return f"400 {msgspec.json.decode(tail)['error']['message']:.40}...", num_bytes
    return "failed in mid-stream" if b'data: {"error"' in tail else str(reply.status), num_bytes


async def _in_pieces(data: bytes) -> AsyncIterator[bytes]:
    for start in range(0, len(data), 2**20):
        yield data[start : start + 2**20]


@contextlib.asynccontextmanager
async def _meanwhile(play: Play, fleet: Fleet) -> AsyncIterator[asyncio.Future[str]]:
    task = asyncio.ensure_future(play(fleet))
    try:
        yield task
    finally:
        task.cancel()
        await asyncio.wait([task])


def _tally(outcomes: Iterable[str]) -> str:
    counts = Counter(outcomes).most_common()
    return ", ".join(outcome if count == 1 else f"{outcome} ({count:,})" for outcome, count in counts)
