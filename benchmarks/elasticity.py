"""Measures what clients see while `baton up` scales or suffers faults. Its simulated workers set the pace."""

import argparse
import asyncio
import itertools
import signal
import subprocess
import time

from benchmarks.harness.client import Reply
from benchmarks.harness.own_fleet import BATON, Fleet, running
from benchmarks.harness.processes import frozen

# A worker gives at most 400 tokens a second, so four leave the router, the clients and two cores far from busy.
_PACE = {"step_ms": 20, "max_running": 8}
_NUM_CLIENTS = 64  # This is twice as many as four workers run at once.
_OUTPUT_TOKENS = 24
_SETTLE_SECONDS = 1.5
_WINDOW_SECONDS = 3.0
_SLEEP_SECONDS = 12.0  # This outlasts every timeout, and the workers' entries in Redis.


async def scaling(fleet: Fleet) -> None:
    """Scale the generation workers from 1 to 4 to 1, under a load that never pauses. A failed request ends the run."""
    arrivals: list[tuple[float, float]] = []  # When each chunk came, and its share of its reply's tokens.
    numbers, is_over = itertools.count(), asyncio.Event()

    async def keep_asking() -> None:
        while not is_over.is_set():
            sent, reply = time.perf_counter(), await fleet.ask(f"{next(numbers)} is a number.", _OUTPUT_TOKENS)
            arrivals.extend((sent + seconds, reply.output_tokens / len(reply.arrivals)) for seconds in reply.arrivals)

    windows = []
    async with asyncio.TaskGroup() as group:
        for _ in range(_NUM_CLIENTS):
            group.create_task(keep_asking())
        for count in (1, 4, 1):
            began, command = (
                time.perf_counter(),
                [*BATON, "scale", "generation", str(count), "--url", fleet.router.url],
            )
            await asyncio.to_thread(subprocess.run, command, check=True, stdout=subprocess.DEVNULL)
            scaled = time.perf_counter()
            windows.append((count, scaled - began, scaled + _SETTLE_SECONDS))
            await asyncio.sleep(_SETTLE_SECONDS + _WINDOW_SECONDS)
        is_over.set()

    rates = []
    for count, seconds, start in windows:
        rates.append(sum(tokens for at, tokens in arrivals if start <= at < start + _WINDOW_SECONDS) / _WINDOW_SECONDS)
        print(f"baton scale generation {count} took {seconds:.1f} s, then {rates[-1]:,.0f} output tokens/s")
    print(f"Four give {rates[1] / max(rates[0], rates[2]):.2f} times the better run of one.")
    print(f"All {next(numbers):,} requests were answered in full.")


async def faults(fleet: Fleet) -> None:
    """Time a stream's longest pause when its worker is killed or frozen.

    Then freeze every process, and time the first answer after they resume.
    """
    usual = await fleet.ask("Undisturbed.", 50)
    print(f"Longest pause in a stream with no fault: {_longest_pause(usual):.3f} s")
    for fault in (signal.SIGKILL, signal.SIGSTOP):
        stream = asyncio.create_task(fleet.ask("Disturbed.", 100))
        await asyncio.sleep(1)
        (name,) = (worker["name"] for worker in await asyncio.to_thread(fleet.router.workers) if worker["running"])
        (worker,) = (child for child in fleet.process.children() if name in child.cmdline())
        worker.send_signal(fault)
        print(f"Longest pause after {fault.name} of its generation worker: {_longest_pause(await stream):.3f} s")
        if fault is signal.SIGSTOP:
            worker.resume()
        while name not in await asyncio.to_thread(fleet.router.names, "ready"):
            await asyncio.sleep(0.1)
    with frozen([fleet.process.pid]):
        await asyncio.sleep(_SLEEP_SECONDS)
    resumed = time.perf_counter()
    await fleet.client.wait_for_answer(60)
    print(f"First answer after the whole fleet was stopped for {_SLEEP_SECONDS:.0f} s: ", end="")
    print(f"{time.perf_counter() - resumed:.3f} s")


def _longest_pause(reply: Reply) -> float:
    return max(later - earlier for earlier, later in itertools.pairwise(reply.arrivals))


async def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.elasticity", description=__doc__)
    parser.add_argument("scenario", choices=["scaling", "faults"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="Only its tokenizer is used.")
    options = parser.parse_args()
    scenario, generation = (scaling, 1) if options.scenario == "scaling" else (faults, 2)
    async with running(options.model, generation=generation, **_PACE) as fleet:
        await scenario(fleet)


if __name__ == "__main__":
    asyncio.run(main())
