"""What a router costs and how it holds up, over simulated workers."""

import argparse
import asyncio
import itertools
import json
import random
import shutil
import statistics
import tempfile
import time
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import psutil
from prometheus_client.parser import text_string_to_metric_families
from tokenizers import Tokenizer

from baton_shared.checkpoint import Checkpoint
from baton_shared.network import allow_many_connections
from benchmarks.harness.client import BenchmarkError
from benchmarks.harness.figures import take_turns
from benchmarks.harness.own_fleet import Fleet, running
from benchmarks.harness.processes import cpu_seconds
from benchmarks.harness.prose import Prose

_CHAT = "/v1/chat/completions"
_MAX_TOKENS = 2**21
_TEMPLATE = """
{%- if tools %}<|im_start|>system
<tools>{{ tools | tojson }}</tools> To call one, write <tool_call>{"name": ..., "arguments": ...}</tool_call><|im_end|>
{% endif %}
{%- for message in messages %}<|im_start|>{{ message.role }}
{{ message.content }}<|im_end|>
{% endfor %}<|im_start|>assistant
"""
_TOOL = {"name": "look_up", "parameters": {"type": "object", "properties": {"word": {"type": "string"}}}}
_NEW_STREAMS_PER_SECOND = 80
_NUM_SAMPLES = 10
_NUM_ROUNDS = 5

_numbers = itertools.count()


async def soak(model: str, num_streams: int, minutes: float) -> None:
    """Hold streams open, each replaced by a new one as it ends. A failed request ends the run."""
    num_open = num_answered = 0

    async def keep_streaming(fleet: Fleet, delay_seconds: float) -> None:
        nonlocal num_open, num_answered
        await asyncio.sleep(delay_seconds)
        num_open += 1
        while True:
            await fleet.ask(str(next(_numbers)), random.randint(40, 120))
            num_answered += 1

    async with (
        running(model, context=0, generation=4, step_ms=1500, max_running=2048, step_tokens=2048) as fleet,
        asyncio.TaskGroup() as group,
    ):
        streams = [group.create_task(keep_streaming(fleet, n / _NEW_STREAMS_PER_SECOND)) for n in range(num_streams)]
        while num_open < num_streams:
            await asyncio.sleep(1)
        router = _child(fleet, "router")
        print("minute  generating  answered  router's resident MiB")
        for sample in range(_NUM_SAMPLES + 1):
            await asyncio.sleep(60 * minutes / _NUM_SAMPLES if sample else 0)
            num_running = sum(worker["running"] for worker in await asyncio.to_thread(fleet.router.workers))
            minute, mib = minutes * sample / _NUM_SAMPLES, router.memory_info().rss / 2**20
            print(f"{minute:6.1f}  {num_running:10,}  {num_answered:8,}  {mib:21.1f}", flush=True)
        for stream in streams:
            stream.cancel()


async def growth(model: str, prose: Prose) -> None:
    """The CPU time for new prompts of each size, one at a time."""
    text = prose.write(1_000_000)
    async with running(model, context=0, step_ms=0, step_tokens=65_536, kv_cache_tokens=_MAX_TOKENS) as fleet:
        await fleet.ask(text[:100_000], 1)
        print("prompt tokens  ms a request  ns a token")
        for divisor in (1000, 100, 10, 1):
            began, num_requests, num_tokens = _cpu_seconds(fleet), min(5 * divisor, 1000), 0
            for _ in range(num_requests):
                num_tokens += (await fleet.ask(f"{next(_numbers)} {text[: len(text) // divisor]}", 1)).prompt_tokens
            seconds = _cpu_seconds(fleet) - began
            each_ms, each_ns = 1e3 * seconds / num_requests, 1e9 * seconds / num_tokens
            print(f"{num_tokens // num_requests:13,}  {each_ms:12.2f}  {each_ns:10.0f}")


async def pauses(model: str, prose: Prose) -> None:
    """The longest gap in a stream, while a heavy request goes through the router to the other worker."""
    text = prose.write(250_000)[: 2**20]

    def long_prompt(num_messages: int) -> dict[str, Any]:
        size = len(text) // num_messages
        parts = (f"{next(_numbers)} {text[at : at + size]}" for at in range(0, len(text), size))
        return {"messages": [{"role": "user", "content": part} for part in parts], "max_tokens": 1}

    def heavy_schema() -> dict[str, Any]:
        fields = {f"field_{next(_numbers)}": {"type": "string", "pattern": "^[a-z]{1,20}$"} for _ in range(1000)}
        schema = {"type": "object", "properties": fields, "required": list(fields)}
        return _chat("Fill it in.", 1) | {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}

    unread = _chat("Go on.", 400) | {"n": 32, "logprobs": True, "top_logprobs": 20}
    async with running(model, context=0, generation=2, step_ms=7, kv_cache_tokens=_MAX_TOKENS) as fleet:
        disturbances: dict[str, Callable[[], Awaitable[None]]] = {
            "nothing": lambda: asyncio.sleep(2),
            "1 MB in one message": lambda: _post(fleet, _CHAT, long_prompt(1)),
            "1 MB in 2,000 messages": lambda: _post(fleet, _CHAT, long_prompt(2000)),
            "a schema of 1,000 patterns": lambda: _post(fleet, _CHAT, heavy_schema()),
            "a client that reads 3 s late": lambda: _post(fleet, _CHAT, unread, late_seconds=3),
        }
        print(f"The longest gap in ms, with a step every 7 ms, in each of {_NUM_ROUNDS} rounds")
        for name, disturb in disturbances.items():
            gaps = [await _longest_gap(fleet, disturb) for _ in range(_NUM_ROUNDS)]
            print(f"{name:30}", *(f"{1e3 * gap:6.1f}" for gap in gaps), flush=True)


async def routes(model: str, prose: Prose) -> None:
    """The CPU time of each kind of request, divided by that of a plain chat. The kinds take turns."""
    texts, output_tokens = [prose.write(100) for _ in range(512)], 16
    chat = partial(_chat, output_tokens=output_tokens)

    def response(text: str) -> dict[str, Any]:
        return {"input": text, "max_output_tokens": output_tokens, "stream": True}

    async def cost(fleet: Fleet, path: str, body_of: Callable[[str], dict[str, Any]]) -> float:
        waiting = iter(texts)

        async def keep_asking() -> None:
            for text in waiting:
                await _post(fleet, path, body_of(f"{next(_numbers)} {text}"))

        num_tokens, began = _num_output_tokens(fleet), _cpu_seconds(fleet)
        await asyncio.gather(*(keep_asking() for _ in range(32)))
        seconds = _cpu_seconds(fleet) - began
        if _num_output_tokens(fleet) - num_tokens != len(texts) * output_tokens:
            raise BenchmarkError(f"{path} did not give {output_tokens} tokens for each request.")
        return seconds / len(texts)

    up = partial(running, model, generation=2, step_ms=0)
    async with up(context=0) as whole, up(context=2) as split:
        tools, stops = [{"type": "function", "function": _TOOL}], ["\n\nUser:", "Observation:", " the end."]
        kinds = {
            "chat": partial(cost, whole, _CHAT, chat),
            "Messages": partial(cost, whole, "/v1/messages", chat),
            "Responses": partial(cost, whole, "/v1/responses", response),
            "Responses, not stored": partial(cost, whole, "/v1/responses", lambda t: response(t) | {"store": False}),
            "tool parsing": partial(cost, whole, _CHAT, lambda text: chat(text) | {"tools": tools}),
            "stop strings": partial(cost, whole, _CHAT, lambda text: chat(text) | {"stop": stops}),
            "split": partial(cost, split, _CHAT, chat),
        }
        rounds = [{name: await kinds[name]() for name in take_turns(list(kinds), n)} for n in range(_NUM_ROUNDS)]
    print(f"{'':22}  ms a request  over chat  (medians of {_NUM_ROUNDS} rounds)")
    for name in kinds:
        ratio = statistics.median(costs[name] / costs["chat"] for costs in rounds)
        print(f"{name:22}  {1e3 * statistics.median(costs[name] for costs in rounds):12.2f}  {ratio:9.2f}")


def _chat(text: str, output_tokens: int) -> dict[str, Any]:
    return {"messages": [{"role": "user", "content": text}], "max_tokens": output_tokens, "stream": True}


async def _post(fleet: Fleet, path: str, body: dict[str, Any], late_seconds: float = 0) -> None:
    """The reply is dropped unparsed, since parsing a large one would pause this process's other streams."""
    async with fleet.session.post(fleet.router.url + path, data=msgspec.json.encode(body)) as reply:
        if reply.status != 200:
            raise BenchmarkError(f"{path} answered {reply.status}: {(await reply.text())[:300]}")
        await asyncio.sleep(late_seconds)
        async for _ in reply.content.iter_any():
            pass


async def _longest_gap(fleet: Fleet, disturb: Callable[[], Awaitable[None]]) -> float:
    arrivals: list[float] = []

    def note() -> None:
        arrivals.append(time.perf_counter())

    messages = [{"role": "user", "content": "Undisturbed."}]
    async with asyncio.TaskGroup() as group:
        stream = group.create_task(fleet.client.chat(messages, min_prompt_tokens=1, output_tokens=10**5, on_text=note))
        while len(arrivals) < 10:
            await asyncio.sleep(0.05)
        await disturb()
        await asyncio.sleep(0.1)
        note()
        stream.cancel()
    return max(later - earlier for earlier, later in itertools.pairwise(arrivals))


def _child(fleet: Fleet, word: str) -> psutil.Process:
    return next(child for child in fleet.process.children() if word in child.cmdline())


def _cpu_seconds(fleet: Fleet) -> float:
    """The CPU time of the router and Redis together."""
    redis = (child.pid for child in fleet.process.children() if child.name().endswith("-server"))
    return cpu_seconds([_child(fleet, "router").pid, *redis])


def _num_output_tokens(fleet: Fleet) -> float:
    families = text_string_to_metric_families(fleet.router.ask("/metrics").decode())
    return next(family.samples[0].value for family in families if family.name == "baton_output_tokens")


def _stand_in(checkpoint: Checkpoint, folder: Path) -> str:
    """A model with the same tokenizer, whose context holds any of these prompts and whose template takes tools."""
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(checkpoint.folder / name, folder / name)
    (folder / "config.json").write_text(json.dumps(checkpoint.config | {"max_position_embeddings": _MAX_TOKENS}))
    (folder / "chat_template.jinja").write_text(_TEMPLATE)
    return str(folder)


async def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.router", description=__doc__)
    parser.add_argument("scenario", choices=["soak", "growth", "pauses", "routes"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="Only its tokenizer is used.")
    parser.add_argument("--minutes", type=float, default=10, help="How long the soak lasts, once all streams are open.")
    parser.add_argument("--streams", type=int, default=5000, choices=range(1, 8001), metavar="N", help="In the soak.")
    options = parser.parse_args()
    allow_many_connections()
    checkpoint = Checkpoint.open(options.model)
    with tempfile.TemporaryDirectory() as folder:
        model = _stand_in(checkpoint, Path(folder))
        if options.scenario == "soak":
            await soak(model, options.streams, options.minutes)
        else:
            prose = Prose(Tokenizer.from_file(str(checkpoint.folder / "tokenizer.json")), options.scenario)
            await {"growth": growth, "pauses": pauses, "routes": routes}[options.scenario](model, prose)


if __name__ == "__main__":
    asyncio.run(main())
