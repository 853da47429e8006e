"""A light streaming client for Chat Completions, which times each reply and checks its token counts."""

import asyncio
import time
from collections.abc import Callable
from typing import Any

import aiohttp
import msgspec
from msgspec import Struct


class BenchmarkError(Exception):
    """A server did not do the work that was asked, so its figures would mean nothing."""


class _Delta(Struct):
    content: str | None = None
    reasoning_content: str | None = None


class _Choice(Struct):
    delta: _Delta = msgspec.field(default_factory=_Delta)
    text: str | None = None  # Completions has this in place of a delta.


class _PromptDetails(Struct):
    cached_tokens: int | None = None


class _Usage(Struct):
    prompt_tokens: int
    completion_tokens: int
    prompt_tokens_details: _PromptDetails | None = None


class _Chunk(Struct):
    choices: list[_Choice] = []
    usage: _Usage | None = None
    error: Any = None


_decode_chunk = msgspec.json.Decoder(_Chunk).decode


class Reply(Struct, kw_only=True):
    text: str
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    arrivals: list[float]  # seconds from the request to each chunk with text, or to the end if there was none


class Client:
    def __init__(self, session: aiohttp.ClientSession, url: str, fields: dict[str, Any], *, raw: bool = False) -> None:
        """`fields` go into every request. With `raw`, a chat is sent to Completions, as its messages' joined text."""
        self._raw = raw
        self._session = session
        self._url = url.rstrip("/").removesuffix("/v1") + ("/v1/completions" if raw else "/v1/chat/completions")
        self._fields = {"stream": True, "stream_options": {"include_usage": True}, "ignore_eos": True} | fields

    async def chat(
        self,
        messages: list[dict[str, str]],
        *,
        min_prompt_tokens: int,
        output_tokens: int,
        on_text: Callable[[], None] = lambda: None,
    ) -> Reply:
        content = {"prompt": "\n".join(each["content"] for each in messages)} if self._raw else {"messages": messages}
        body = msgspec.json.encode(self._fields | content | {"max_tokens": output_tokens})
        pieces, arrivals, usage = [], [], None
        sent = time.perf_counter()
        async with self._session.post(self._url, data=body, headers={"Content-Type": "application/json"}) as response:
            if response.status != 200:
                raise BenchmarkError(f"{self._url} answered {response.status}: {(await response.text())[:300]}")
            async for line in response.content:
                if not line.startswith(b"data:") or (data := line[5:].strip()) == b"[DONE]":
                    continue
                chunk = _decode_chunk(data)
                if chunk.error:
                    raise BenchmarkError(f"{self._url} failed in mid-stream: {chunk.error}")
                usage = chunk.usage or usage
                for choice in chunk.choices:
                    if text := choice.text or choice.delta.content or choice.delta.reasoning_content:
                        pieces.append(text)
                        arrivals.append(time.perf_counter() - sent)
                        on_text()
        if not usage or usage.prompt_tokens < min_prompt_tokens:
            raise BenchmarkError(f"{self._url} was sent {min_prompt_tokens} tokens or more, but reports {usage}.")
        if self._fields["ignore_eos"] and usage.completion_tokens != output_tokens:
            raise BenchmarkError(f"{self._url} was asked for {output_tokens} tokens, but reports {usage}.")
        return Reply(
            text="".join(pieces),
            prompt_tokens=usage.prompt_tokens,
            cached_tokens=(usage.prompt_tokens_details or _PromptDetails()).cached_tokens or 0,
            output_tokens=usage.completion_tokens,
            arrivals=arrivals or [time.perf_counter() - sent],
        )

    async def wait_for_answer(self, seconds: float, *, is_alive: Callable[[], bool] = lambda: True) -> None:
        """Ask for one token until the server gives it."""
        deadline = time.monotonic() + seconds
        while True:
            try:
                await self.chat([{"role": "user", "content": "Hello"}], min_prompt_tokens=1, output_tokens=1)
                return
            except (aiohttp.ClientError, BenchmarkError) as error:
                if time.monotonic() > deadline or not is_alive():
                    raise BenchmarkError(f"{self._url} gives no answer: {error}") from error
            await asyncio.sleep(0.05)


def open_session(api_key: str | None, *, reconnect: bool = False) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, force_close=reconnect),
        timeout=aiohttp.ClientTimeout(sock_read=600),
        headers={"Authorization": f"Bearer {api_key}"} if api_key else {},
    )
