"""The fleets that the scenarios run on, with several tenants and a memory cap on each member."""

import contextlib
import os
import re
import secrets
import signal
import socket
import subprocess
from collections.abc import AsyncIterator
from pathlib import Path
from typing import IO

import psutil
from msgspec import Struct

from benchmarks.harness.client import Client, open_session
from benchmarks.harness.own_fleet import BATON

VOCAB_SIZE = 152_000
CONTEXT_TOKENS = 2**17
STEP_SECONDS = 0.007
CLIENT_TIMEOUT_SECONDS = 2
MEMORY_CAP_BYTES = 2**30  # what a member may take beyond what it has when idle

KEYS = {name: secrets.token_hex(16) for name in ("innocent", "heavy", "newcomer", "admin")}

_START_SECONDS = 300


class Shape(Struct, frozen=True, kw_only=True):
    num_workers: int = 1
    kv_cache_tokens: int = 160 * 1024
    has_spare_router: bool = False
    has_model: bool = False  # Simulated workers have no sampler, so what strains that needs a model.


class Fleet(Struct, frozen=True):
    urls: list[str]  # of the routers; the innocent tenant uses the first
    router_pids: list[int]
    worker_pids: list[int]


@contextlib.asynccontextmanager
async def running(model: str, shape: Shape, num_context_workers: int, log: IO[str]) -> AsyncIterator[Fleet]:
    variables = dict(
        os.environ,
        BATON_SECRET=secrets.token_hex(32),
        BATON_API_KEY=",".join(key for name, key in KEYS.items() if name != "admin"),
        BATON_ADMIN_KEY=KEYS["admin"],
        BATON_CLIENT_TIMEOUT_SECONDS=str(CLIENT_TIMEOUT_SECONDS),
    )
    async with contextlib.AsyncExitStack() as exits:
        urls = []

        async def start(command: str, *flags: str) -> psutil.Process:
            port = _free_port()
            words = [*BATON, command, model, f"--port={port}", *flags]
            process = exits.enter_context(subprocess.Popen(words, env=variables, stdout=subprocess.DEVNULL, stderr=log))
            exits.callback(process.send_signal, signal.SIGINT)
            urls.append(f"http://127.0.0.1:{port}")
            async with open_session(KEYS["innocent"]) as session:
                client = Client(session, urls[-1], {})
                await client.wait_for_answer(_START_SECONDS, is_alive=lambda: process.poll() is None)
            return psutil.Process(process.pid)

        runner = ["--random-weights", "--device=cpu", "--threads=1"] if shape.has_model else ["--simulate"]
        up = await start(
            "up",
            *runner,
            f"--step-ms={1e3 * STEP_SECONDS}",
            f"--context={num_context_workers}",
            f"--generation={shape.num_workers}",
            f"--kv-cache-tokens={shape.kv_cache_tokens}",
        )
        routers, workers = ([one for one in up.children() if word in one.cmdline()] for word in ("router", "worker"))
        if shape.has_spare_router:
            routers.append(await start("router", f"--redis={routers[0].environ()['BATON_REDIS']}"))
        for member in routers + workers:
            cap = _status_bytes(member.pid, "VmData") + MEMORY_CAP_BYTES
            member.rlimit(psutil.RLIMIT_DATA, (cap, cap))
        yield Fleet(urls, [router.pid for router in routers], [worker.pid for worker in workers])


class PeakMemory:
    """How far the resident memory of any of these processes rises from now on. Linux itself keeps the peak."""

    def __init__(self, pids: list[int]) -> None:
        for pid in pids:
            Path(f"/proc/{pid}/clear_refs").write_text("5")  # This resets the peak.
        self._before = {pid: _status_bytes(pid, "VmRSS") for pid in pids}

    def extra_mib(self) -> float:
        return max(0, *(_status_bytes(pid, "VmHWM") - before for pid, before in self._before.items())) / 2**20


def _status_bytes(pid: int, name: str) -> int:
    (kib,) = re.findall(rf"^{name}:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text(), re.MULTILINE)
    return 1024 * int(kib)


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])
