"""The command line of the benchmarks."""

import argparse
import asyncio
import json
import os
import secrets
import signal
import sys
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import aiohttp
import msgspec
import psutil
from tokenizers import Tokenizer

from baton_shared.checkpoint import Checkpoint
from baton_shared.errors import StartupError
from benchmarks.harness.client import BenchmarkError
from benchmarks.harness.compare import Side, compare
from benchmarks.harness.figures import Figures, Result, summarize, take_turns
from benchmarks.harness.launch import launch
from benchmarks.harness.prose import Prose
from benchmarks.harness.workloads import WORKLOADS, Script, Workload


def main() -> None:
    options = _parser().parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Paused servers are then resumed on the way out.
    try:
        asyncio.run(_report(options))
    except* (BenchmarkError, StartupError, aiohttp.ClientError, psutil.Error, msgspec.ValidationError) as failures:
        print(f"error: {failures.exceptions[0]}", file=sys.stderr)
    else:
        return
    sys.exit(1)


def _parser() -> argparse.ArgumentParser:
    def add_pairs(parser: argparse.ArgumentParser, flag: str, metavar: str, text: str) -> None:
        parser.add_argument(flag, metavar=metavar, help=text, type=_pair, action="append", default=[])

    shared = argparse.ArgumentParser(add_help=False)
    add_pairs(shared, "--side", "NAME=URL", "A server. Ratios are the first side's figure over each other's.")
    add_pairs(shared, "--set", "FIELD=N", "Change the workloads' shape, as in clients=1 or prompt_tokens=8000.")
    shared.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="Its name and its tokenizer.")
    shared.add_argument("--body", type=json.loads, default={}, metavar="JSON", help="More fields for every request.")
    shared.add_argument("--rounds", type=int, default=3, choices=range(1, 100), metavar="N")
    shared.add_argument("--seed", default=secrets.token_hex(4), help="By default new, so that no cache knows the text.")
    shared.add_argument("--json", type=Path, metavar="FILE", help="Write every round's figures here too.")

    parser = argparse.ArgumentParser(prog="benchmarks/run")
    commands = parser.add_subparsers(required=True)
    comparing = commands.add_parser("compare", parents=[shared], help="Play workloads against running servers.")
    comparing.set_defaults(results=_compare)
    comparing.add_argument("workloads", nargs="+", choices=WORKLOADS)
    comparing.add_argument("--temperature", type=float, action="append", help="Repeatable. By default 0.")
    add_pairs(comparing, "--cpu", "NAME=PID", "Count this process's CPU time, with its descendants'.")
    add_pairs(comparing, "--freeze", "NAME=PID", "Pause this process and its descendants while other sides play.")
    comparing.add_argument("--rest", type=float, default=0, metavar="SECONDS", help="Idle time before a side's round.")
    comparing.add_argument("--reconnect", action="store_true", help="Open a new connection for each request.")
    comparing.add_argument("--raw", action="store_true", help="Send prompts to Completions, with no chat template.")
    launching = commands.add_parser("launch", parents=[shared], help="Time servers' launches and weigh their memory.")
    launching.set_defaults(results=_launch, cpu=[], freeze=[], rest=0, reconnect=False, raw=False)
    add_pairs(launching, "--command", "NAME=COMMAND", "What starts this side.")
    return parser


def _pair(text: str) -> tuple[str, str]:
    name, _, value = text.partition("=")
    if not value:
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form NAME=VALUE")
    return name, value


async def _report(options: argparse.Namespace) -> None:
    tokenizer = Tokenizer.from_file(str(Checkpoint.open(options.model).folder / "tokenizer.json"))
    results = []
    print(f"{options.model}, seed {options.seed}, medians of {options.rounds} rounds", flush=True)
    async for result in options.results(options, _sides(options), tokenizer):
        print(result, flush=True)
        results.append(result)
        if options.json:  # It is written after each workload, so that a later failure loses nothing.
            report = {name: getattr(options, name) for name in ("model", "seed", "set", "body")} | {"results": results}
            options.json.write_bytes(msgspec.json.format(msgspec.json.encode(report)))


def _sides(options: argparse.Namespace) -> list[Side]:
    urls = dict(options.side)
    if not urls or {name for name, _ in options.cpu + options.freeze} - urls.keys():
        raise BenchmarkError("Give --side NAME=URL for each server, and use those names in the other flags.")

    def pids(pairs: list[tuple[str, str]], side: str) -> list[int]:
        return msgspec.convert([pid for name, pid in pairs if name == side], list[int], strict=False)

    key = os.environ.get("BENCHMARK_API_KEY")
    return [
        Side(
            name=name,
            url=url,
            api_key=key,
            cpu_pids=pids(options.cpu, name),
            freeze_pids=pids(options.freeze, name),
            reconnect=options.reconnect,
            raw=options.raw,
            rest_seconds=options.rest,
        )
        for name, url in urls.items()
    ]


def _workload(name: str, options: argparse.Namespace) -> Workload:
    return msgspec.convert(msgspec.to_builtins(WORKLOADS[name]) | dict(options.set), Workload, strict=False)


def _fields(options: argparse.Namespace, temperature: float) -> dict[str, Any]:
    return {"model": options.model, "temperature": temperature, **options.body}


async def _compare(options: argparse.Namespace, sides: list[Side], tokenizer: Tokenizer) -> AsyncIterator[Result]:
    for name in options.workloads:
        workload = _workload(name, options)
        for temperature in options.temperature or [0]:
            label = f"{name} at temperature {temperature:g}"
            prose = Prose(tokenizer, f"{options.seed} {label}")
            rounds = await compare(sides, workload, _fields(options, temperature), options.rounds, prose)
            yield summarize(label, workload.headline, rounds)


async def _launch(options: argparse.Namespace, sides: list[Side], tokenizer: Tokenizer) -> AsyncIterator[Result]:
    commands = dict(options.command)
    rounds: dict[str, list[Figures]] = {side.name: [] for side in sides}
    if commands.keys() != rounds.keys():
        raise BenchmarkError("Give one --command NAME=COMMAND for each side.")
    load = Script(_workload("agent", options).warm_up(), Prose(tokenizer, options.seed))
    for number in range(options.rounds):
        for side in take_turns(sides, number):
            rounds[side.name].append(await launch(side, commands[side.name], load, _fields(options, 0)))
    yield summarize("launch", "first_answer_s", rounds)


main()
