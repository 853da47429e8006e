"""A request that waits for room leaves its worker only for one at which it can start. The test plays the workers."""

import asyncio
from array import array
from contextlib import ExitStack, closing

import pytest

from baton_router.dispatch.driver import RequestDriver
from baton_router.fleet.link import Link
from baton_router.fleet.view import FleetView
from baton_router.placement.planner import RoutePlanner
from baton_shared.sampling import Sampling
from baton_shared.table import Model, Registration
from baton_shared.wire.capabilities import CAPABILITIES
from baton_shared.wire.messages import (
    Accepted,
    BlockCounts,
    CacheFormat,
    Frame,
    Serving,
    StartRequest,
    Status,
    TokenOutput,
    Waiting,
)

FULL = Status("ready", running=1, blocks=BlockCounts(total=1000, active=1000))


class Worker(Link):
    def __init__(self, slot, status, max_running=100):
        super().__init__(Registration(bytes([slot]), str(slot), "generation", "", Model(None, "", "")), slot, bool)
        self.commands = []
        serving = Serving(CacheFormat("w", "float32", 16, (1,)), 10_000, 30, CAPABILITIES, max_running=max_running)
        self.receive(Frame(status, [serving], []))

    def send(self, command):
        self.commands.append(command)

    def kinds(self):
        return [type(command).__name__ for command in self.commands]


async def settle():
    for _ in range(5):
        await asyncio.sleep(0)


async def start_on(worker, num_requests, exits):
    """Returns the view, and the ids under which `worker`, the only one so far, has accepted the requests."""
    view = FleetView()
    view.regroup([worker])
    for number in range(num_requests):
        prompt = array("I", [number] * 32)
        start = StartRequest(
            request_id=str(number),
            phase="both",
            prompt=prompt.tobytes(),
            outputs={0: []},
            sampling=Sampling(max_tokens=5000),
            root=bytes(32),
        )
        exits.enter_context(closing(RequestDriver(start, RoutePlanner(view, start.root, prompt, number, True))))
    await settle()
    request_ids = [command.request_id for command in worker.commands]
    worker.receive(Frame(FULL, [Accepted(request_id) for request_id in request_ids], []))
    worker.commands.clear()
    await settle()
    return view, request_ids


async def test_one_free_place_draws_one_request_and_the_others_keep_their_turn():
    full = Worker(0, FULL)
    other = Worker(1, Status("ready", running=1, blocks=BlockCounts(total=1000, free=1000)), max_running=2)
    with ExitStack() as exits:
        view, request_ids = await start_on(full, 4, exits)
        view.regroup([full, other])
        full.receive(Frame(FULL, [Waiting(request_id) for request_id in request_ids], []))
        await settle()
        assert (full.kinds(), other.kinds()) == (["Cancel"], ["StartRequest"])


@pytest.mark.parametrize(("num_free", "num_moves"), [(50, 0), (150, 1), (250, 2)])
async def test_a_preempted_request_moves_only_to_where_its_answer_so_far_fits_too(num_free, num_moves):
    full = Worker(0, FULL)
    other = Worker(1, Status("ready", running=1, blocks=BlockCounts(1000, num_free, 0, 1000 - num_free)))
    with ExitStack() as exits:
        view, request_ids = await start_on(full, 2, exits)
        a_hundred_blocks_each = [TokenOutput(request_id, 0, 7) for request_id in request_ids for _ in range(1600)]
        full.receive(Frame(FULL, [], a_hundred_blocks_each))
        view.regroup([full, other])
        full.receive(Frame(FULL, [Waiting(request_id) for request_id in request_ids], []))
        await settle()
        assert (full.kinds(), other.kinds()) == (["Cancel"] * num_moves, ["StartRequest"] * num_moves)
