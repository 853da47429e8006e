"""What stands in for the wires between workers, and for the table in Redis."""

import asyncio
from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing

import msgspec

from baton_router.fleet.affinity import Affinity
from baton_router.fleet.discovery import BATCH_SECONDS
from baton_shared.wire.messages import PrefixQuery, Question, Source
from baton_worker.transfer.provider import BlockProvider

LINK_BYTES_PER_SECOND = 20e9


class Network:
    """A `Transport` in memory. Each worker has one outgoing link, which all its transfers share."""

    def __init__(self, bytes_per_second: float) -> None:
        self._bytes_per_second = bytes_per_second
        self._providers: dict[Source, BlockProvider] = {}
        self._busy_until: dict[Source, float] = {}

    def join(self, source: Source, provider: BlockProvider) -> None:
        self._providers[source] = provider
        self._busy_until[source] = 0.0

    async def ask(self, source: Source, ask: PrefixQuery) -> int:
        async with aclosing(self.request(source, ask)) as frames:
            return sum([msgspec.msgpack.decode(frame, type=int) async for frame in frames])

    async def request(self, source: Source, question: Question) -> AsyncGenerator[memoryview]:
        loop = asyncio.get_running_loop()
        async for body in self._providers[source].answer(question):
            if body:
                now = loop.time()
                arrival = max(now, self._busy_until[source]) + len(body) / self._bytes_per_second
                self._busy_until[source] = arrival
                await asyncio.sleep(arrival - now)
                yield memoryview(body)


class HintTable:
    """Holds the hints that workers have published, until the router's next read puts them into its mirror."""

    def __init__(self, mirror: Affinity) -> None:
        self._mirror = mirror
        self._unread: list[tuple[int, dict[bytes, bool]]] = []

    def write(self, slot: int, changes: dict[bytes, bool]) -> None:
        self._unread.append((slot, changes))

    async def run(self) -> None:
        while True:
            await asyncio.sleep(BATCH_SECONDS)
            for slot, changes in self._unread:
                stored = [hint for hint, is_stored in changes.items() if is_stored]
                evicted = [hint for hint, is_stored in changes.items() if not is_stored]
                self._mirror.update(slot, stored, evicted)
            self._unread.clear()


class HintWriter:
    """One worker's end of a `HintTable`. It has the methods of a `TableWriter`."""

    def __init__(self, table: HintTable, slot: int) -> None:
        self._table = table
        self._slot = slot

    async def rewrite(self, hints: Iterable[bytes]) -> None:
        """This table never loses an entry, so a worker calls this only when it starts."""
        self._table.write(self._slot, dict.fromkeys(hints, True))

    async def update(self, changes: dict[bytes, bool]) -> bool:
        self._table.write(self._slot, changes)
        return True

    async def withdraw(self) -> None:
        pass
