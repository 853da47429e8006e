"""Two ways to talk to a fleet: as a client of its router, and as a router to one of its workers."""

import json
import random
from array import array
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, closing
from http.client import HTTPConnection

import aiohttp
import msgspec

from baton_shared import table
from baton_shared.sampling import Sampling
from baton_shared.wire.messages import Frame, Open, Source, StartRequest
from baton_shared.wire.signing import Keyring, seal_envelope, seal_question
from tests.fleet import PATIENCE_SECONDS, SECRET

KEYRING = Keyring(SECRET)


def prompt(length, seed=0):
    """Token ids that any of the tiny models takes. The first differs from seed to seed, for 300 seeds."""
    return [3 + seed % 300, *random.Random(seed).choices(range(3, 320), k=length - 1)]


def completion(token_ids, max_tokens, **fields):
    defaults = {"model": "any", "temperature": 0, "ignore_eos": True, "return_token_ids": True}
    return {"prompt": token_ids, "max_tokens": max_tokens} | defaults | fields


class Reply:
    def __init__(self, headers, body):
        self.body = body
        self.id = headers["x-request-id"]
        self.context, self.generation = headers["x-baton-context-worker"], headers["x-baton-generation-worker"]
        self.choices = [choice["token_ids"] for choice in body["choices"]]
        self.tokens = self.choices[0]
        self.cached = body["usage"]["prompt_tokens_details"]["cached_tokens"]


def complete(router, token_ids, max_tokens, headers=None, **fields):
    status, reply_headers, text = router.request(
        "/v1/completions", completion(token_ids, max_tokens, **fields), headers
    )
    assert status == 200, text
    return Reply(reply_headers, json.loads(text))


def at_once(function, items):
    items = list(items)
    with ThreadPoolExecutor(len(items)) as threads:
        return list(threads.map(function, items))


class Call(closing):
    """A request that is sent and whose reply is read at the test's pace. Closing it hangs up."""

    def __init__(self, router, token_ids, max_tokens, headers=None, stream=True, **fields):
        self._connection = HTTPConnection(router.url.removeprefix("http://"), timeout=PATIENCE_SECONDS)
        body = json.dumps(completion(token_ids, max_tokens, stream=stream, **fields))
        self._connection.request(
            "POST", "/v1/completions", body, {"content-type": "application/json"} | (headers or {})
        )
        self._response = None
        self.choices = {}
        self.error = None
        super().__init__(self)

    def close(self):
        self._connection.close()
        if self._response:
            self._response.close()

    @property
    def response(self):
        self._response = self._response or self._connection.getresponse()
        return self._response

    @property
    def generation(self):
        return self.response.headers["x-baton-generation-worker"]

    def read(self, num_tokens=None):
        """The first choice's tokens, once it has `num_tokens` or the stream has ended."""
        assert self.response.status == 200, self.response.read()
        for line in self.response:
            if line.startswith(b"data: {"):
                event = json.loads(line[6:])
                self.error = event.get("error")
                for choice in event.get("choices", ()):
                    self.choices.setdefault(choice["index"], []).extend(choice.get("token_ids") or ())
                if num_tokens and len(self.choices.get(0, ())) >= num_tokens:
                    break
        return self.choices.get(0, [])


async def registration_of(fleet, name):
    async with table.connect(fleet.redis.url) as redis:
        reader = table.TableReader(redis, KEYRING)
        registrations = [await reader.registration(boot_id) for boot_id in await reader.boot_ids()]
    return next(registration for registration in registrations if registration.name == name)


class Relay:
    def __init__(self, socket, replies, registration):
        self.socket = socket
        self.source = Source(registration.url, registration.boot_id)
        self._replies = replies
        self._renderer = registration.model.tokenizer_and_template

    def start(self, request_id, token_ids, max_tokens, phase="both", **fields):
        defaults = {"outputs": {0: []}, "root": bytes(32), "renderer": self._renderer}
        sampling = Sampling(max_tokens=max_tokens, temperature=0)
        prompt = array("I", token_ids).tobytes()
        return StartRequest(request_id=request_id, phase=phase, prompt=prompt, sampling=sampling, **defaults | fields)

    def seal(self, command):
        return seal_envelope(KEYRING, self.source.boot_id, msgspec.msgpack.encode(command))

    async def send(self, command):
        await self.socket.send_bytes(self.seal(command))

    async def frame(self):
        return msgspec.msgpack.decode(self._replies.verify(await self.socket.receive_bytes()), type=Frame)

    async def notice(self, kind):
        while True:
            for notice in (await self.frame()).notices:
                if isinstance(notice, kind):
                    return notice

    async def tokens(self, count):
        tokens = []
        while len(tokens) < count:
            tokens += [output.token_id for output in (await self.frame()).outputs]
        return tokens

    async def refusal(self):
        while (message := await self.socket.receive()).type is aiohttp.WSMsgType.BINARY:
            pass
        return message.extra


@asynccontextmanager
async def relay(fleet, name, capabilities=frozenset()):
    registration = await registration_of(fleet, name)
    async with aiohttp.ClientSession() as session, session.ws_connect(f"{registration.url}/relay") as socket:
        envelope, replies = seal_question(KEYRING, registration.boot_id, msgspec.msgpack.encode(Open(capabilities)))
        await socket.send_bytes(envelope)
        yield Relay(socket, replies, registration)
