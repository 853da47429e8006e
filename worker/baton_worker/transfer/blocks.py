"""Which blocks a worker takes from its peers, and which it gives them."""

import asyncio
import time
from array import array
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Container
from contextlib import aclosing
from functools import partial
from itertools import takewhile

import msgspec
from msgspec import structs

from baton_shared.block_keys import Chain, path_tokens
from baton_shared.messages import CacheFormat, PoolQuery, PrefixQuery, Pull, Question, Source, StartRequest
from baton_worker import metrics
from baton_worker.cache.prefixes import longest_prefix, shared_blocks, touch
from baton_worker.cache.tree import Block, Tree
from baton_worker.engine.scheduler import Scheduler
from baton_worker.engine.sequence import Sequence
from baton_worker.engine.step import Runner
from baton_worker.engine.watchdog import Rate
from baton_worker.transfer.shared_memory import LocalPeers, Place, copy_blocks
from baton_worker.transfer.tcp import Peers

_SIGN_OF_LIFE_SECONDS = 1.0
_MIN_TIMED_BLOCKS = 4  # a smaller pull measures only the round trip
_BLOCKS_PER_COPY = 16  # the event loop waits for each copy, and each wait for a GPU has its own cost

# How many blocks have come, and what fills blocks of the pool with the first of them. That tells how many were good.
_Delivery = tuple[int, Callable[[list[Block]], int]]


class Exchange:
    def __init__(self, runner: Runner, scheduler: Scheduler, peers: Peers, request_ids: Container[str]) -> None:
        block_bytes = tuple(runner.block_bytes(kind) for kind in range(len(runner.kinds)))
        self.format = CacheFormat(runner.weights, runner.dtype, runner.kinds[0].block_size, block_bytes)
        self.rate = Rate()
        self._runner = runner
        self._scheduler = scheduler
        self._peers = peers
        self._request_ids = request_ids
        self._local_peers = LocalPeers()
        self._progress = asyncio.Event()

    def note_progress(self) -> None:
        """Let the peers that wait for blocks look again."""
        self._progress.set()
        self._progress.clear()

    async def ask(self, source: Source, start: StartRequest) -> int:
        """How many of a request's prompt tokens `source` can give, once it has computed what it is computing."""
        return await self._peers.ask(source, PrefixQuery(self.format, start.root, start.prompt))

    async def pull(self, source: Source, sequence: Sequence) -> None:
        """Fill a sequence's missing blocks, or else send it back to wait."""
        began, num_blocks, block_table = time.perf_counter(), len(sequence.missing), sequence.block_table
        paths = [(kind, sequence.chain.path(index, block_table.num_computed)) for kind, index in sequence.missing]
        num_tokens = len({index for _, index in sequence.missing}) * self.format.block_size
        try:
            async with aclosing(self._deliveries(source, Pull(self.format, paths))) as deliveries:
                async for num_come, fill in deliveries:
                    num_good = fill([block_table.block(*place) for place in sequence.missing[:num_come]])
                    for _ in range(num_good):
                        self._scheduler.pulled(sequence)
                    if num_good < num_come:
                        break
        finally:
            if sequence.missing:  # a sequence that has been removed misses nothing
                metrics.FAILED_PULLS.inc()
                self._scheduler.pull_failed(sequence)
        if num_blocks >= _MIN_TIMED_BLOCKS and block_table.num_computed:
            self.rate.add(num_tokens, time.perf_counter() - began)

    async def prefetch(self, source: Source, start: StartRequest, awaited: str) -> None:
        """Bring a prompt's full blocks into the cache while `source` computes them, so that the hand-off finds them
        here. Only full attention is sure to need them all.
        """
        pool, chain = self._scheduler.pool, Chain(start.root, array("I", start.prompt), self.format.block_size)
        num_tokens = len(chain.token_ids)
        indexes = range(shared_blocks(pool, chain, num_tokens), num_tokens // chain.block_size)
        paths = [chain.path(index, num_tokens) for index in indexes]
        if not paths:
            return
        touch(pool, chain)  # or the new blocks might evict their own ancestors
        try:
            await self._fetch_into_cache(source, paths, awaited, start.tenant)
        finally:
            touch(pool, chain)

    async def _fetch_into_cache(self, source: Source, paths: list[bytes], awaited: str, tenant: bytes) -> None:
        pool = self._scheduler.pool
        pull, arriving = Pull(self.format, [(0, path) for path in paths], awaited), iter(paths)
        async with aclosing(self._deliveries(source, pull)) as deliveries:
            async for num_come, fill in deliveries:
                blocks = [pool.allocate(0) for _ in range(min(num_come, pool.num_available // pool.kinds[0].num_pages))]
                try:
                    num_good = fill(blocks) if blocks else 0
                    blocks[:num_good] = [pool.commit(one, next(arriving), tenant) for one in blocks[:num_good]]
                finally:
                    for block in blocks:
                        pool.release(block)
                if num_good < num_come:
                    return

    def answer(self, question: Question) -> AsyncIterator[bytes]:
        match question:
            case PrefixQuery():
                return self.offer(question)
            case PoolQuery():
                return self._introduce()
            case Pull():
                return self.give(question)

    async def offer(self, ask: PrefixQuery) -> AsyncIterator[bytes]:
        scheduler = self._scheduler
        chain = Chain(ask.root, array("I", ask.prompt), self.format.block_size)
        limit = len(chain.token_ids) - 1
        while True:
            num_tokens = longest_prefix(scheduler.pool, chain, limit)
            # A hand-off that waits for room may wait for long, and its prompt is already computed elsewhere.
            computing = scheduler.running + [sequence for sequence in scheduler.waiting if not sequence.source]
            leader = scheduler.find_leader(chain, num_tokens, limit, computing)
            if leader is None:
                yield msgspec.msgpack.encode(num_tokens)
                return
            async for sign_of_life in self._waiting(partial(scheduler.is_underway, leader)):
                yield sign_of_life

    async def give(self, pull: Pull) -> AsyncIterator[bytes]:
        trees, num_given = self._scheduler.pool.trees, 0
        shared = self._runner.shared if pull.in_place else None
        while wanted := pull.blocks[num_given : num_given + (_BLOCKS_PER_COPY if shared else 1)]:
            kind, path = wanted[0]
            if pull.awaited:
                async for sign_of_life in self._waiting(partial(self._is_to_come, trees[kind], path, pull.awaited)):
                    yield sign_of_life
            # Found and read with no await between, so they cannot be evicted meanwhile. No step writes a found block.
            blocks = list(filter(None, takewhile(bool, (trees[kind].find(path) for kind, path in wanted))))
            if not blocks:
                return
            if shared:
                yield msgspec.msgpack.encode([Place(block.pages, shared.epochs[block.pages[0]]) for block in blocks])
            else:
                yield self._runner.read_block(kind, blocks[0].pages, path_tokens(path))
            num_given += len(blocks)
            await asyncio.sleep(0)  # a fast reader must not keep the loop from its steps

    async def _introduce(self) -> AsyncIterator[bytes]:
        yield msgspec.msgpack.encode(self._runner.shared and self._runner.shared.introduction)

    async def _deliveries(self, source: Source, pull: Pull) -> AsyncGenerator[_Delivery]:
        """Through shared memory if `source` is a neighbour, and otherwise in the frames themselves."""
        pool = self._local_peers.pools.get(source.boot_id)
        if (shared := self._runner.shared) and source.boot_id not in self._local_peers.pools:
            answers = [frame async for frame in self._peers.request(source, PoolQuery(self.format))]
            if not answers:
                return
            introduction = msgspec.msgpack.decode(answers[0], type=bytes | None)
            pool = shared.open(introduction) if introduction else None
        self._local_peers.keep(source.boot_id, pool)
        async with aclosing(self._peers.request(source, structs.replace(pull, in_place=pool is not None))) as frames:
            async for frame in frames:
                if pool is None:
                    yield 1, partial(self._write, frame)
                else:
                    places = msgspec.msgpack.decode(frame, type=list[Place])
                    yield len(places), partial(copy_blocks, pool, places)
                    await asyncio.sleep(0)  # these frames are small, so many may be waiting

    def _is_to_come(self, tree: Tree, path: bytes, request_id: str) -> bool:
        return request_id in self._request_ids and tree.find(path) is None

    async def _waiting(self, condition: Callable[[], bool]) -> AsyncIterator[bytes]:
        """Lasts while `condition` holds, with an empty body now and then."""
        while condition():
            try:
                async with asyncio.timeout(_SIGN_OF_LIFE_SECONDS):
                    while condition():
                        await self._progress.wait()
            except TimeoutError:
                yield b""

    def _write(self, data: memoryview, blocks: list[Block]) -> int:
        self._runner.write_block(blocks[0].kind, blocks[0].pages, data)
        metrics.PULLED_BLOCKS.inc()
        return 1
