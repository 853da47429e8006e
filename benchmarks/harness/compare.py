"""Plays a workload against running servers, which take turns."""

import asyncio
import time
from typing import Any

from msgspec import Struct

from benchmarks.harness.client import BenchmarkError, Client, open_session
from benchmarks.harness.figures import Figures, measure, take_turns
from benchmarks.harness.processes import cpu_seconds, frozen
from benchmarks.harness.prose import Prose
from benchmarks.harness.workloads import Script, Workload

_WAKE_SECONDS = 30


class Side(Struct, frozen=True, kw_only=True):
    name: str
    url: str
    api_key: str | None = None
    cpu_pids: list[int] = []  # The CPU time of these processes and their descendants is counted.
    freeze_pids: list[int] = []  # These and their descendants are paused while another side is measured.
    reconnect: bool = False  # Whether each request opens a new connection.
    raw: bool = False  # Whether prompts go to Completions, with no chat template.
    rest_seconds: float = 0.0  # How long the side is left idle, and not paused, before each round.


async def compare(
    sides: list[Side], workload: Workload, fields: dict[str, Any], num_rounds: int, prose: Prose
) -> dict[str, list[Figures]]:
    """Each side's figures in each round."""
    if workload.headline.startswith("cpu") and not all(side.cpu_pids for side in sides):
        raise BenchmarkError("This workload compares CPU time. Give --cpu NAME=PID for every side.")
    warm_up = Script(workload.warm_up(), prose)
    for side in sides:
        await _play(side, sides, warm_up, fields)
    rounds: dict[str, list[Figures]] = {side.name: [] for side in sides}
    for number in range(num_rounds):
        script = Script(workload, prose)
        for side in take_turns(sides, number):
            rounds[side.name].append(await _play(side, sides, script, fields))
    return rounds


async def _play(side: Side, sides: list[Side], script: Script, fields: dict[str, Any]) -> Figures:
    with frozen(pid for other in sides if other is not side for pid in other.freeze_pids):
        async with open_session(side.api_key, reconnect=side.reconnect) as session:
            client = Client(session, side.url, fields, raw=side.raw)
            await client.wait_for_answer(_WAKE_SECONDS)
            await asyncio.sleep(side.rest_seconds)
            cpu_before, started = cpu_seconds(side.cpu_pids), time.perf_counter()
            replies = await script.play(client)
            seconds = time.perf_counter() - started
            return measure(replies, seconds, cpu_seconds(side.cpu_pids) - cpu_before if side.cpu_pids else None)
