"""Plays one scenario in a process of its own, while this process times the innocent tenant's streams."""

import asyncio
import os
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import accumulate, pairwise
from multiprocessing import get_context

from msgspec import Struct

from benchmarks.harness.client import BenchmarkError, Client, open_session
from benchmarks.neighbours.fleets import KEYS, STEP_SECONDS, Fleet, PeakMemory
from benchmarks.neighbours.scenarios import SCENARIOS

_PLAY_SECONDS = 90
_AFTERMATH_SECONDS = 0.15  # Members free a request's memory after its reply, which can pause a stream too.
_SILENCE_SECONDS = 10


class Figures(Struct, kw_only=True):
    outcome: str
    seconds: float
    router_mib: float
    worker_mib: float
    step_ms: float  # the innocent stream's usual gap
    pause_ms: float  # its longest gap, less one step


def heavy_process() -> ProcessPoolExecutor:
    """It has a low priority, since a real client would not take its cores from the fleet. Call this before any I/O."""
    pool = ProcessPoolExecutor(1, get_context("fork"))
    pool.submit(os.nice, 10).result()
    return pool


async def measure(name: str, size: int, fleet: Fleet, heavy: ProcessPoolExecutor) -> Figures:
    """Raises `BenchmarkError` if an innocent stream fails. There is one for each generation worker."""
    shape = SCENARIOS[name].shape
    async with open_session(KEYS["innocent"]) as session:
        streams: list[_Stream] = []
        try:
            for _ in range(shape.num_workers):
                streams.append(_Stream(Client(session, fleet.urls[0], {})))
                await streams[-1].next_token()
            routers, workers = PeakMemory(fleet.router_pids), PeakMemory(fleet.worker_pids)
            outcome, began, ended = await asyncio.wrap_future(heavy.submit(_play, name, size, fleet))
            await asyncio.sleep(_AFTERMATH_SECONDS)
            for stream in streams:
                await stream.next_token()
        finally:
            for stream in streams:
                stream.task.cancel()
    spans = [(start, end) for stream in streams for start, end in pairwise(stream.arrivals) if end > began]
    step = _usual_gap([end - start for start, end in spans if start < ended])
    longest = max(end - start for start, end in spans)
    return Figures(
        outcome=outcome,
        seconds=ended - began,
        router_mib=routers.extra_mib(),
        worker_mib=workers.extra_mib(),
        step_ms=1e3 * step,
        pause_ms=1e3 * max(0, longest - (step if shape.has_model else STEP_SECONDS)),
    )


class _Stream:
    def __init__(self, client: Client) -> None:
        self.arrivals: list[float] = []
        self._has_token = asyncio.Event()
        self.task = asyncio.create_task(self._keep_reading(client))
        self.task.add_done_callback(lambda _: self._has_token.set())

    async def next_token(self) -> None:
        self._has_token.clear()
        try:
            if not self.task.done():
                await asyncio.wait_for(self._has_token.wait(), _SILENCE_SECONDS)
        except TimeoutError:
            raise BenchmarkError(f"It has been silent for {_SILENCE_SECONDS} s.") from None
        if self.task.done():
            raise BenchmarkError(repr(self.task.exception() or "It has run out of tokens."))

    async def _keep_reading(self, client: Client) -> None:
        messages = [{"role": "user", "content": "Undisturbed."}]
        await client.chat(messages, min_prompt_tokens=1, output_tokens=10**5, on_text=self._note)

    def _note(self) -> None:
        self.arrivals.append(time.monotonic())
        self._has_token.set()


def _usual_gap(gaps: list[float]) -> float:
    """Half of the time is spent in gaps up to this long. In a plain median, many short gaps would hide a few long."""
    gaps, half = sorted(gaps), sum(gaps) / 2
    return next(gap for gap, total in zip(gaps, accumulate(gaps), strict=True) if total >= half)


def _play(name: str, size: int, fleet: Fleet) -> tuple[str, float, float]:
    """The outcome, and when the play began and ended. The monotonic clock is the same in all of a host's processes."""
    play = SCENARIOS[name].make(size)
    began = time.monotonic()
    try:
        outcome = asyncio.run(asyncio.wait_for(play(fleet), _PLAY_SECONDS))
    except TimeoutError:
        outcome = "given up"
    return outcome, began, time.monotonic()
