"""The command line of `benchmarks/gpu`. Baton is timed by a client, through a router and two workers."""

import argparse
import asyncio
import os
import shlex
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from aiohttp import ClientSession
from msgspec import Struct, structs
from tokenizers import Tokenizer

from baton_shared.errors import StartupError
from baton_worker.runner.device.hardware import choose_device
from benchmarks.accelerator import limits
from benchmarks.accelerator.baseline import baseline
from benchmarks.accelerator.subject import LLAMA_8B, TINY, Subject
from benchmarks.harness.client import BenchmarkError, Client, Reply, open_session
from benchmarks.harness.launch import running
from benchmarks.harness.prose import Prose
from benchmarks.harness.workloads import WORKLOADS, Script, Workload

_LAUNCH_SECONDS = 600
_BATCHES = (1, 32, 128)
_ROUNDS = 3


class _Scale(Struct, frozen=True):
    subject: Subject
    dtype: torch.dtype
    copied_bytes: int
    matrix_side: int
    context_tokens: int
    divisor: int  # All other lengths are divided by this.


_FULL = _Scale(LLAMA_8B, torch.bfloat16, 2 << 30, 8192, 8192, 1)
_REHEARSAL = _Scale(TINY, torch.float32, 64 << 20, 512, 1024, 4)


class _Bench:
    def __init__(self, scale: _Scale, tokenizer: Tokenizer) -> None:
        self._scale = scale
        self._tokenizer = tokenizer
        self._prose = Prose(tokenizer, "steps")

    async def generation_step(self, client: Client, batch: int) -> tuple[float, int]:
        """The seconds that a generation step takes, and the tokens that it attends to.

        It times answers of two lengths, since the difference between them is only generation steps.
        """
        short, long = 64 // self._scale.divisor, 320 // self._scale.divisor
        shape = Workload(headline="", conversations=batch, clients=batch, prompt_tokens=short, output_tokens=short)
        await _play(client, shape, self._prose)
        _, short_seconds = await _play(client, shape, self._prose)
        replies, long_seconds = await _play(client, structs.replace(shape, output_tokens=long), self._prose)
        num_attended = sum(reply.prompt_tokens + (short + long) // 2 for reply in replies)
        return (long_seconds - short_seconds) / (long - short), num_attended

    async def context_phase(self, client: Client) -> tuple[float, float]:
        """The seconds to the first token, and the seconds of the hand-off.

        The hand-off is measured as how much longer the second token takes than the later ones.
        """
        length = self._scale.context_tokens - 32  # The chat template adds a few tokens.
        shape = Workload(headline="", conversations=1 + _ROUNDS, clients=1, prompt_tokens=length, output_tokens=16)
        (_, *replies), _ = await _play(client, shape, self._prose)
        if any(len(reply.arrivals) < 3 for reply in replies):
            raise BenchmarkError("An answer came in too few pieces to time its hand-off.")
        times = [reply.arrivals for reply in replies]
        delays = (second - first - (rest[-1] - second) / len(rest) for first, second, *rest in times)
        return statistics.median(first for first, *_ in times), statistics.median(delays)

    async def throughput(self, client: Client, name: str) -> float:
        """Output tokens a second. Each side is sent the same text."""
        shape, prose = WORKLOADS[name], Prose(self._tokenizer, name)
        lengths = ("system_tokens", "prompt_tokens", "output_tokens")
        shape = structs.replace(shape, **{field: getattr(shape, field) // self._scale.divisor for field in lengths})
        await _play(client, shape.warm_up(), prose)
        replies, seconds = await _play(client, shape, prose)
        return sum(reply.output_tokens for reply in replies) / seconds


async def _play(client: Client, shape: Workload, prose: Prose) -> tuple[list[Reply], float]:
    script = Script(shape, prose)
    began = time.perf_counter()
    return await script.play(client), time.perf_counter() - began


async def _measure(device: torch.device, folder: Path, table: list[str]) -> bool:
    """Adds lines to `table`, and tells whether all its targets are met."""
    scale = _FULL if device.type == "cuda" else _REHEARSAL
    bandwidth = limits.bytes_per_second(device, scale.copied_bytes)
    matrix_rate = limits.operations_per_second(device, scale.dtype, scale.matrix_side)
    torch.cuda.empty_cache()
    table.append(f"{device}: {bandwidth / 1e9:,.0f} GB/s, {matrix_rate / 1e12:.3g} TFLOP/s")
    tokenizer = scale.subject.write(folder)
    bench, verdicts = _Bench(scale, tokenizer.backend_tokenizer), []

    def report(name: str, figure: str, target: str, is_met: bool) -> None:
        verdicts.append(is_met)
        verdict = f"target {target}: {'met' if is_met else 'MISSED'}" if scale is _FULL else "(rehearsal)"
        table.append(f"{name:<28}{figure:<58}{verdict}")

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = {"device": device, "dtype": str(scale.dtype).removeprefix("torch."), "port": port, "context": 1}
    command = [sys.executable, "-P", "-m", "baton_deploy", "up", str(folder), "--random-weights"]
    with running(shlex.join([*command, *(f"--{flag}={value}" for flag, value in flags.items())])) as fleet:
        async with open_session(None) as session:
            client = Client(session, f"http://127.0.0.1:{port}", {"model": str(folder), "temperature": 0})
            await client.wait_for_answer(_LAUNCH_SECONDS, is_alive=lambda: fleet.poll() is None)
            await _wait_for_both_workers(session, port)
            for batch in _BATCHES:
                seconds, num_attended = await bench.generation_step(client, batch)
                share = scale.subject.values_read(num_attended) * scale.dtype.itemsize / seconds / bandwidth
                figure = f"{seconds * 1e3:.2f} ms, {share:.0%} of the memory bandwidth"
                report(f"Generation step, batch {batch}", figure, "80%", share >= 0.8)
            seconds, hand_off = await bench.context_phase(client)
            share = scale.subject.operations(scale.context_tokens) / seconds / matrix_rate
            figure = f"{seconds * 1e3:.1f} ms, {share:.0%} of the matrix rate"
            report(f"Context, {scale.context_tokens:,} tokens", figure, "70%", share >= 0.7)
            figure = f"{hand_off * 1e3:.1f} ms, {hand_off / seconds:.0%} of the context time"
            report("Hand-off", figure, "under 10%", hand_off < 0.1 * seconds)
            rates = {name: await bench.throughput(client, name) for name in ("agent", "batch")}
    with baseline(folder, tokenizer, device, scale.dtype) as client:
        for name, ours in rates.items():
            theirs = await bench.throughput(client, name)
            figure = f"{ours:,.0f} tokens/s, {ours / theirs:.2f} times transformers' {theirs:,.0f}"
            report(name, figure, "2 times", ours >= 2 * theirs)
    return all(verdicts) or scale is _REHEARSAL


async def _wait_for_both_workers(session: ClientSession, port: int) -> None:
    """Wait for every worker, since a fleet already answers when only one is ready."""
    async with asyncio.timeout(_LAUNCH_SECONDS):
        while True:
            async with session.get(f"http://127.0.0.1:{port}/admin/fleet") as response:
                if [worker["state"] for worker in (await response.json())["workers"]] == ["ready", "ready"]:
                    return
            await asyncio.sleep(0.1)


def _run_tests(device: torch.device) -> bool:
    """In a rehearsal without a GPU the kernels are interpreted, so only the quick tests run."""
    selection, variables = ([], {}) if device.type == "cuda" else (["-m", "not slow"], {"TRITON_INTERPRET": "1"})
    command = [sys.executable, "-m", "pytest", "-q", "tests/gpu", *selection]
    return subprocess.run(command, cwd=Path(__file__).parents[2], env=os.environ | variables).returncode == 0


def main() -> None:
    parser = argparse.ArgumentParser(prog="benchmarks/gpu")
    parser.add_argument("--device", default="cuda", help="With cpu, a rehearsal on a tiny model.")
    parser.add_argument("--skip-tests", action="store_true", help="Only measure.")
    options = parser.parse_args()
    table: list[str] = []
    try:
        device = choose_device(options.device)
        have_passed = options.skip_tests or _run_tests(device)
        with tempfile.TemporaryDirectory(prefix="baton-") as folder:
            is_met = asyncio.run(_measure(device, Path(folder), table))
    except* (BenchmarkError, StartupError) as failures:
        sys.exit(f"error: {failures.exceptions[0]}")
    finally:
        print(*table, sep="\n")  # It follows the fleet's log, and shows what was measured before any failure.
    sys.exit("error: the GPU tests failed." if not have_passed else 0 if is_met else "error: a target was missed.")


main()
