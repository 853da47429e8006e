"""What a router costs and how it holds up, over simulated workers."""

import argparse
import asyncio
import itertools
import random
import statistics
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import psutil
from prometheus_client.parser import text_string_to_metric_families
from tokenizers import Tokenizer

from baton_shared.checkpoint import Checkpoint
from baton_shared.wire.network import allow_many_connections
from benchmarks.harness.client import BenchmarkError
from benchmarks.harness.figures import take_turns
from benchmarks.harness.own_fleet import Fleet, running
from benchmarks.harness.processes import cpu_seconds
from benchmarks.harness.prose import Prose
from benchmarks.harness.stand_in import write_stand_in

_CHAT = "/v1/chat/completions"
_MAX_TOKENS = 2**21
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


async def _post(fleet: Fleet, path: str, body: dict[str, Any]) -> None:
    async with fleet.session.post(fleet.router.url + path, data=msgspec.json.encode(body)) as reply:
        if reply.status != 200:
            raise BenchmarkError(f"{path} answered {reply.status}: {(await reply.text())[:300]}")
        async for _ in reply.content.iter_any():
            pass


def _child(fleet: Fleet, word: str) -> psutil.Process:
    return next(child for child in fleet.process.children() if word in child.cmdline())


def _cpu_seconds(fleet: Fleet) -> float:
    """The CPU time of the router and Redis together."""
    redis = (child.pid for child in fleet.process.children() if child.name().endswith("-server"))
    return cpu_seconds([_child(fleet, "router").pid, *redis])


def _num_output_tokens(fleet: Fleet) -> float:
    families = text_string_to_metric_families(fleet.router.ask("/metrics").decode())
    return next(family.samples[0].value for family in families if family.name == "baton_output_tokens")


async def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.router", description=__doc__)
    parser.add_argument("scenario", choices=["soak", "growth", "routes"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="Only its tokenizer is used.")
    parser.add_argument("--minutes", type=float, default=10, help="How long the soak lasts, once all streams are open.")
    parser.add_argument("--streams", type=int, default=5000, choices=range(1, 8001), metavar="N", help="In the soak.")
    options = parser.parse_args()
    allow_many_connections()
    checkpoint = Checkpoint.open(options.model)
    with tempfile.TemporaryDirectory() as folder:
        model = write_stand_in(checkpoint, Path(folder), max_position_embeddings=_MAX_TOKENS)
        if options.scenario == "soak":
            await soak(model, options.streams, options.minutes)
        else:
            prose = Prose(Tokenizer.from_file(str(checkpoint.folder / "tokenizer.json")), options.scenario)
            await {"growth": growth, "routes": routes}[options.scenario](model, prose)


if __name__ == "__main__":
    asyncio.run(main())
