"""Starts a server, times its first answer, and measures its processes' memory."""

import contextlib
import shlex
import subprocess
import sys
import time
from collections.abc import Iterator
from typing import Any

import psutil

from benchmarks.harness.client import BenchmarkError, Client, open_session
from benchmarks.harness.compare import Side
from benchmarks.harness.figures import Figures
from benchmarks.harness.processes import memory_mib, with_descendants
from benchmarks.harness.workloads import Script

_LAUNCH_SECONDS = 900
_STOP_SECONDS = 20


async def launch(side: Side, command: str, load: Script, fields: dict[str, Any]) -> Figures:
    async with open_session(side.api_key) as session:
        client = Client(session, side.url, fields)
        if await _answers(client):
            raise BenchmarkError(f"{side.url} answers already. Stop that server, so that this one's launch is timed.")
        started = time.perf_counter()
        with running(command) as server:
            await client.wait_for_answer(_LAUNCH_SECONDS, is_alive=lambda: server.poll() is None)
            figures = {"first_answer_s": time.perf_counter() - started, "idle_mib": memory_mib([server.pid])}
            await load.play(client)
            return figures | {"loaded_mib": memory_mib([server.pid])}


async def _answers(client: Client) -> bool:
    try:
        await client.wait_for_answer(0)
    except BenchmarkError:
        return False
    return True


@contextlib.contextmanager
def running(command: str) -> Iterator[subprocess.Popen[bytes]]:
    with subprocess.Popen(shlex.split(command), stdin=subprocess.DEVNULL, stdout=sys.stderr) as server:
        try:
            yield server
        finally:
            if server.poll() is None:
                processes = with_descendants([server.pid])
                server.terminate()
                for survivor in psutil.wait_procs(processes, timeout=_STOP_SECONDS)[1]:
                    survivor.kill()
