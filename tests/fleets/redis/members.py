"""A worker's publisher and a router's discovery, each with its own real client, and nothing else of either."""

import asyncio
import os
from contextlib import asynccontextmanager
from types import SimpleNamespace

from baton_router.fleet.discovery import Discovery
from baton_shared import table
from baton_shared.wire import network
from baton_shared.wire.signing import Keyring
from baton_worker.relay.publisher import Publisher
from tests.fleet import PATIENCE_SECONDS, SECRET

KEYRING = Keyring(SECRET)
MODEL = table.Model("model", "config", "tokenizer")


async def until(condition):
    """The limit only keeps a broken test from hanging."""
    async with asyncio.timeout(PATIENCE_SECONDS):
        while not condition():
            await asyncio.sleep(0.02)


@asynccontextmanager
async def _running(loop):
    task = asyncio.create_task(loop)
    try:
        yield
    finally:
        if task.done():
            task.result()
        await network.cancel([task])


class Worker:
    """Stands in for the pool."""

    def __init__(self, num_hints):
        self.boot_id = os.urandom(16)
        self.key, self.hints_key = (f"baton:1:{kind}:{self.boot_id.hex()}" for kind in ("worker", "hints"))
        self.held = {os.urandom(8) for _ in range(num_hints)}
        self._changes = {}

    def store(self):
        self.held.add(hint := os.urandom(8))
        self._changes[hint] = True

    def hints(self):
        return list(self.held)

    def take_hint_changes(self):
        changes, self._changes = self._changes, {}
        return changes


class Router:
    """Stands in for the registry. A worker's slot is its boot id."""

    def __init__(self, redis):
        self.redis, self.links, self.hints = redis, {}, {}
        self.view = SimpleNamespace(affinity=self)

    def add(self, registration):
        self.links[registration.boot_id] = SimpleNamespace(slot=registration.boot_id, status="answers")

    def replace(self, slot, hints):
        self.hints[slot] = hints

    def update(self, slot, stored, evicted):
        self.hints[slot] = (self.hints[slot] | set(stored)) - set(evicted)

    def mirrors(self, worker):
        return self.hints.get(worker.boot_id) == worker.held


@asynccontextmanager
async def publishing(url, num_hints=10):
    worker = Worker(num_hints)
    async with table.connect(url) as redis:

        async def make_writer():
            return table.TableWriter(redis, KEYRING, table.Registration(worker.boot_id, "w", "context", "", MODEL))

        publisher = Publisher(make_writer)
        publisher.pool = worker
        async with _running(publisher.run()):
            yield worker


@asynccontextmanager
async def discovering(url):
    async with table.connect(url) as redis:
        router = Router(redis)
        async with _running(Discovery(table.TableReader(redis, KEYRING), router, MODEL).run()):
            yield router
