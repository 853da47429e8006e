"""The real routes, renderer, parsers and Redis, over a fleet that says exactly what a test tells it to."""

import asyncio
import json
from collections import deque
from contextlib import asynccontextmanager
from functools import cache
from itertools import zip_longest
from pathlib import Path

import anthropic
import httpx2
import openai
from aiohttp import web
from redis.asyncio import Redis

from baton_router.apis.routes import add_routes
from baton_router.intake.tenants import Tenants
from baton_router.settings import RouterSettings
from baton_shared.checkpoint import Checkpoint
from baton_shared.sampling import Logprobs
from baton_shared.wire.messages import TokenOutput
from baton_shared.wire.signing import Keyring
from tests.templates import TEMPLATE_NAMES, real_template, small_renderer

END = "<|im_end|>"
HELLO = [{"role": "user", "content": "Hello"}]

CHAT, COMPLETIONS, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/messages", "/v1/responses"
COUNT, TOKENIZE = "/v1/messages/count_tokens", "/tokenize"
BODIES = {
    CHAT: {"messages": HELLO},
    COMPLETIONS: {"prompt": "Hello", "max_tokens": 500},
    MESSAGES: {"messages": HELLO, "max_tokens": 500},
    RESPONSES: {"input": HELLO},
    COUNT: {"messages": HELLO},
    TOKENIZE: {"messages": HELLO},
}
GENERATING = [CHAT, COMPLETIONS, MESSAGES, RESPONSES]
RENDERING = [CHAT, MESSAGES, RESPONSES, COUNT, TOKENIZE]

WEATHER = {
    "name": "get_weather",
    "description": "The weather in a city.",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
}
CLOCK = {"name": "get_time", "description": "The time.", "parameters": {"type": "object", "properties": {}}}


def tools_for(path, *functions):
    """The same functions, as each API spells them."""
    if path in (MESSAGES, COUNT):
        return [
            {"name": f["name"], "description": f["description"], "input_schema": f["parameters"]} for f in functions
        ]
    if path == RESPONSES:
        return [{"type": "function", **function, "strict": False} for function in functions]
    return [{"type": "function", "function": function} for function in functions]


def qwen_call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def events_of(text):
    """The data of a stream's events, less the closing [DONE]."""
    lines = (line.removeprefix("data: ") for line in text.split("\n") if line.startswith("data: "))
    return [json.loads(line) for line in lines if line != "[DONE]"]


class ScriptedRequest:
    """A step is a list of outputs, an exception to raise, or an event to wait for."""

    context_worker, generation_worker = "context-1", "generation-1"
    weights = "scripted"

    def __init__(self, rendered, steps, num_cached_tokens):
        self.num_cached_tokens = num_cached_tokens
        self.prompt_scores = [
            logprobs_of(each, rendered.sampling) for each in rendered.prompt[1:] if rendered.sampling.score_prompt
        ]
        self.stopped = set()
        self.closed = asyncio.Event()
        self._steps = deque(steps)

    async def outputs(self):
        while self._steps:
            await (self._steps[0].wait() if isinstance(self._steps[0], asyncio.Event) else asyncio.sleep(0))
            step = self._steps.popleft()
            if isinstance(step, Exception):
                raise step
            if isinstance(step, list) and (outputs := [each for each in step if each.choice not in self.stopped]):
                return outputs
        return []

    def stop(self, choice):
        self.stopped.add(choice)

    def close(self):
        self.closed.set()

    def log_fields(self):
        return {}


def logprobs_of(token_id, sampling):
    if sampling.num_logprobs is None:
        return None
    return Logprobs(-token_id / 8, [(40 + rank, -rank / 64) for rank in range(sampling.num_logprobs)])


class ScriptedFleet:
    def __init__(self, renderer):
        self.max_model_len = 8192
        self.num_cached_tokens = 0
        self.tokens_per_step = 1
        self.interruptions = {}  # steps to insert, by their place
        self.refusals = {}  # errors to raise, by the number of requests so far
        self.rendered_requests, self.dispatched_requests = [], []
        self._renderer = renderer
        self.say("Hi there.")

    def say(self, *replies):
        """Choices take these in turn. Each is a text or token ids, and is followed by end-of-text."""
        encode = self._renderer.encode
        self._replies = deque([*(encode(r, False) if isinstance(r, str) else r), *encode(END, False)] for r in replies)

    async def start(self, rendered):
        if refusal := self.refusals.get(len(self.rendered_requests)):
            raise refusal
        choices = [self._outputs(rendered, choice) for choice in range(rendered.sampling.num_choices)]
        rows, size = [[each for each in row if each] for row in zip_longest(*choices)], self.tokens_per_step
        steps = [[each for row in rows[at : at + size] for each in row] for at in range(0, len(rows), size)]
        for place, step in self.interruptions.items():
            steps.insert(place, step)
        self.rendered_requests.append(rendered)
        self.dispatched_requests.append(ScriptedRequest(rendered, steps, self.num_cached_tokens))
        return self.dispatched_requests[-1]

    def _outputs(self, rendered, choice):
        token_ids, sampling = self._replies[0], rendered.sampling
        self._replies.rotate(-1)
        for number in range(1, sampling.max_tokens + 1):
            token_id = token_ids[(number - 1) % len(token_ids)]
            stops = token_id in sampling.stop_token_ids
            reason = "stop" if stops else "length" if number == sampling.max_tokens else None
            yield TokenOutput(rendered.id, choice, token_id, reason, logprobs_of(token_id, sampling))
            if stops:
                return


class Router:
    def __init__(self, url, http, renderer, fleet, redis):
        self.url, self.http, self.renderer, self.fleet, self.redis = url, http, renderer, fleet, redis
        # With strict validation, the clients check every reply against their own types.
        options = {"api_key": "key", "max_retries": 0, "http_client": http, "_strict_response_validation": True}
        self.openai = openai.AsyncOpenAI(base_url=f"{url}/v1", **options)
        self.anthropic = anthropic.AsyncAnthropic(base_url=url, **options)

    async def post(self, path, headers=None, **fields):
        """A small valid request, changed by `fields`."""
        return await self.http.post(self.url + path, json=BODIES.get(path, {}) | fields, headers=headers)

    async def accepted(self, path, **fields):
        reply = await self.post(path, **fields)
        assert reply.status_code == 200, reply.text
        return events_of(reply.text) if fields.get("stream") else reply.json()

    async def refused(self, path, status=400, **fields):
        num_requests, reply = len(self.fleet.rendered_requests), await self.post(path, **fields)
        assert (reply.status_code, len(self.fleet.rendered_requests)) == (status, num_requests), reply.text
        return reply.json()["error"]

    @property
    def rendered(self):
        return self.fleet.rendered_requests[-1]

    @property
    def prompt(self):
        return self.renderer.decode(self.rendered.prompt)


@cache
def _renderer(template):
    """`template` is a real one's name, Jinja, or pairs of a name and Jinja."""
    source = real_template(template) if template in TEMPLATE_NAMES else template
    return small_renderer(source if isinstance(source, str) else dict(source), eos=END)


@asynccontextmanager
async def scripted_router(redis_url, template="qwen3", generation_config=None, keyring=None, config=None, **settings):
    renderer = _renderer(template)
    settings = RouterSettings(**{"model": "tiny", "served_model_name": ("tiny", "*")} | settings)
    generation_config = {"eos_token_id": renderer.tokenizer.token_to_id(END)} | (generation_config or {})
    config = {"max_position_embeddings": 16384} | (config or {})
    checkpoint = Checkpoint(folder=Path(), hub_name=None, config=config, generation_config=generation_config)
    fleet, app = ScriptedFleet(renderer), web.Application(client_max_size=settings.max_body_bytes)
    async with (
        Redis.from_url(redis_url) as redis,
        httpx2.AsyncClient(verify=False, trust_env=False, timeout=60) as http,
    ):
        add_routes(
            app,
            settings=settings,
            checkpoint=checkpoint,
            renderer=renderer,
            dispatcher=fleet,
            tenants=Tenants(settings),
            redis=redis,
            keyring=keyring or Keyring("a secret for tests only"),
        )
        runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=1)
        await runner.setup()
        try:
            await web.TCPSite(runner, "127.0.0.1", 0).start()
            yield Router(f"http://127.0.0.1:{runner.addresses[0][1]}", http, renderer, fleet, redis)
        finally:
            await runner.cleanup()
    assert all(dispatched.closed.is_set() for dispatched in fleet.dispatched_requests), "a request was left open"
