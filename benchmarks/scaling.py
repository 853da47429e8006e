"""Measures how the costs of a scheduler step, a placement and the table in Redis grow with the cache and fleet."""

import asyncio
import random
import statistics
import subprocess
import tempfile
import time
from array import array
from collections.abc import Callable
from pathlib import Path

from baton_deploy.up.private_redis import private_redis
from baton_router.fleet.view import FleetView
from baton_router.fleet.worker_state import WorkerState
from baton_router.placement.planner import RoutePlanner
from baton_shared import table
from baton_shared.block_keys import HINT_BYTES, Chain
from baton_shared.sampling import Sampling
from baton_shared.wire.messages import CacheFormat, Serving, StartRequest, Status
from baton_shared.wire.signing import Keyring
from baton_worker.cache.kinds import Attention
from baton_worker.cache.pool import Pool
from baton_worker.cache.prompt import Prompt
from baton_worker.engine.scheduler import Scheduler
from baton_worker.engine.sequence import Sequence
from baton_worker.engine.step import Result
from baton_worker.settings import WorkerSettings

BLOCK = 64
ROOT = bytes(32)
RANDOM = random.Random(0)


def _tokens(count: int) -> "array[int]":
    return array("I", RANDOM.randbytes(4 * count))


def stepper(num_blocks: int) -> Callable[[], None]:
    """Steps of 32 sequences, 1,000 tokens in and 100 out, in a full cache: each new block evicts one."""
    pool = Pool([Attention(block_size=BLOCK)], num_blocks)
    for _ in range(num_blocks):
        pool.release(pool.commit(pool.allocate(0), RANDOM.randbytes(32 + 4 * BLOCK)))
    scheduler = Scheduler(pool, WorkerSettings(model="none"))
    system = _tokens(500)

    def step() -> None:
        if len(scheduler.running) + len(scheduler.waiting) < 32:
            prompt, sampling = (system + _tokens(500)).tobytes(), Sampling(max_tokens=100)
            start = StartRequest(request_id="", phase="both", prompt=prompt, outputs={}, sampling=sampling, root=ROOT)
            scheduler.add(Sequence(pool, start, Prompt(ROOT, prompt, BLOCK), 0, []))
        plan = scheduler.schedule()
        for sequence, _ in scheduler.record(plan, [Result(1 if span.draw else None) for span in plan.step.spans]):
            if sequence.finish_reason():
                scheduler.remove(sequence)
        pool.take_hint_changes()

    return step


def placer(num_workers: int, num_tokens: int) -> Callable[[], None]:
    """Time hashing a prompt and placing both of its phases.

    Every worker holds the prompt's first quarter, and two workers also hold the next half.
    """
    view: FleetView[WorkerState] = FleetView()
    members = [WorkerState(str(slot), "context" if slot % 2 else "generation", slot) for slot in range(num_workers)]
    system = _tokens(num_tokens // 4)
    prompts = [system + _tokens(num_tokens - len(system)) for _ in range(2000)]
    for member in members:
        member.update_serving(Serving(CacheFormat("weights", "", BLOCK, ()), 2**20, 0))
        member.update_status(
            Status("ready", RANDOM.randrange(30), 0, RANDOM.randrange(8000), compute_rate=3e4, fetch_rate=2e5)
        )
        view.affinity.update(member.slot, Chain(ROOT, system, BLOCK).hints(), ())
    for prompt in prompts:
        for member in RANDOM.sample(members, 2):
            view.affinity.update(member.slot, Chain(ROOT, prompt[: 3 * len(system)], BLOCK).hints(), ())
    view.regroup(members)

    def place() -> None:
        planner = RoutePlanner(view, ROOT, RANDOM.choice(prompts), RANDOM.getrandbits(16), may_skip_context=False)
        route = planner.route()
        assert route and planner.context(route)

    return place


def report(title: str, actions: dict[str, Callable[[], None]]) -> None:
    """The median of nine rounds of 1,000 calls, in which the actions take turns."""
    rounds: dict[str, list[float]] = {name: [] for name in actions}
    for _ in range(9):
        for name, action in actions.items():
            began = time.thread_time()
            for _ in range(1000):
                action()
            rounds[name].append((time.thread_time() - began) * 1000)
    print(title, *(f"  {name:<32}{statistics.median(times):7.0f} µs" for name, times in rounds.items()), sep="\n")


async def report_redis(url: str, num_writes: int = 2000) -> None:
    """Redis's own CPU time for a worker's write, and for a router's read of it as part of a batch.

    Each write evicts as many hints as it stores.
    """
    keyring = Keyring("a secret for this benchmark")
    async with table.connect(url) as redis:

        async def microseconds() -> float:
            usage = await redis.info("cpu")
            return float(usage["used_cpu_sys"] + usage["used_cpu_user"]) * 1e6 / num_writes

        writer = table.TableWriter(
            redis, keyring, table.Registration(bytes(16), "", "context", "", table.Model("", "", ""))
        )
        reader = table.TableReader(redis, keyring)
        held = [RANDOM.randbytes(HINT_BYTES) for _ in range(16_000)]
        await writer.rewrite(held)
        print("Redis, for one change")
        for num_blocks in (1, 128):
            await reader.skip_to_now()
            before = await microseconds()
            for _ in range(num_writes):
                evicted, stored = held[:num_blocks], [RANDOM.randbytes(HINT_BYTES) for _ in range(num_blocks)]
                held = held[num_blocks:] + stored
                await writer.update(dict.fromkeys(evicted, False) | dict.fromkeys(stored, True))
            written = await microseconds()
            while await reader.changes(0.01):
                pass
            read = await microseconds()
            print(
                f"  {f'{num_blocks * BLOCK:,} new tokens':<32}{written - before:7.0f} µs, {read - written:.1f} to read"
            )


if __name__ == "__main__":
    report("A scheduler step", {f"{size:,} blocks": stepper(size) for size in (10_000, 1_000_000)})
    shapes = [(8, 2048), (1000, 2048), (1000, 8192)]
    report("A placement", {f"{size:,} workers, {length:,} tokens": placer(size, length) for size, length in shapes})
    with tempfile.TemporaryDirectory() as folder:
        program, redis_url = private_redis(Path(folder))
        with subprocess.Popen(program.command, stdout=subprocess.DEVNULL) as server:
            try:
                time.sleep(1)
                asyncio.run(report_redis(redis_url))
            finally:
                server.terminate()
