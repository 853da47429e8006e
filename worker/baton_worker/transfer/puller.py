"""The receiving end of a transfer: takes blocks from another worker into this worker's pool."""

import asyncio
from array import array
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from functools import partial

import msgspec
from msgspec import structs

from baton_shared import clock
from baton_shared.block_keys import Chain
from baton_shared.wire.messages import CacheFormat, PoolQuery, PrefixQuery, Pull, Source, StartRequest
from baton_worker import metrics
from baton_worker.cache.prefixes import shared_blocks, touch
from baton_worker.cache.tree import Block
from baton_worker.engine.scheduler import Scheduler
from baton_worker.engine.sequence import Sequence, SequenceStatus
from baton_worker.engine.step import Runner
from baton_worker.rate import Rate
from baton_worker.transfer.shared_memory import LocalPeers, Place, copy_blocks
from baton_worker.transfer.tcp import Transport

_MIN_TIMED_BLOCKS = 4  # A smaller pull would measure the round trip and not the rate.

# The number of blocks that have arrived, and a function that writes them into blocks of this worker's pool.
# The function may be given fewer blocks than have arrived. It returns how many of them, from the first on, are good.
_Delivery = tuple[int, Callable[[list[Block]], int]]


class BlockPuller:
    def __init__(self, runner: Runner, scheduler: Scheduler, peers: Transport, cache_format: CacheFormat) -> None:
        self.rate = Rate()
        self._runner = runner
        self._scheduler = scheduler
        self._peers = peers
        self._format = cache_format
        self._local_peers = LocalPeers()

    async def count_tokens_at(self, source: Source, start: StartRequest) -> int:
        """How many of a request's prompt tokens `source` can give. If it is still computing them, this waits."""
        return await self._peers.ask(source, PrefixQuery(self._format, start.root, start.prompt))

    async def pull(self, source: Source, sequence: Sequence) -> None:
        """Fill a sequence's missing blocks. If some do not arrive, the sequence goes back to waiting."""
        began, num_blocks, block_table = clock.now(), len(sequence.missing), sequence.block_table
        paths = [(kind, sequence.chain.path(index, block_table.num_computed)) for kind, index in sequence.missing]
        num_tokens = len({index for _, index in sequence.missing}) * self._format.block_size
        try:
            async with aclosing(self._deliveries(source, Pull(self._format, paths))) as deliveries:
                async for num_arrived, fill in deliveries:
                    num_good = fill([block_table.block(*place) for place in sequence.missing[:num_arrived]])
                    for _ in range(num_good):
                        self._scheduler.pulled(sequence)
                    if num_good < num_arrived:
                        break
        finally:
            if sequence.status is SequenceStatus.PULLING:
                metrics.FAILED_PULLS.inc()
                self._scheduler.pull_failed(sequence)
        if num_blocks >= _MIN_TIMED_BLOCKS and block_table.num_computed:
            self.rate.add(num_tokens, clock.now() - began)

    async def prefetch(self, source: Source, start: StartRequest, awaited: str) -> None:
        """Bring a prompt's full blocks into the cache while `source` is still computing the prompt.

        The hand-off then finds them here. Only the first layer kind is fetched, because only full attention is sure to
        need every block.
        """
        pool, chain = self._scheduler.pool, Chain(start.root, array("I", start.prompt), self._format.block_size)
        num_tokens = len(chain.token_ids)
        indexes = range(shared_blocks(pool, chain, num_tokens), num_tokens // chain.block_size)
        paths = [chain.path(index, num_tokens) for index in indexes]
        if not paths:
            return
        touch(pool, chain)  # Otherwise the new blocks might evict their own ancestors.
        try:
            await self._fetch_into_cache(source, paths, awaited, start.tenant)
        finally:
            touch(pool, chain)

    async def _fetch_into_cache(self, source: Source, paths: list[bytes], awaited: str, tenant: bytes) -> None:
        pool = self._scheduler.pool
        pull, arriving = Pull(self._format, [(0, path) for path in paths], awaited), iter(paths)
        async with aclosing(self._deliveries(source, pull)) as deliveries:
            async for num_arrived, fill in deliveries:
                num_that_fit = min(num_arrived, pool.num_available // pool.kinds[0].num_pages)
                blocks = [pool.allocate(0, tenant) for _ in range(num_that_fit)]
                try:
                    num_good = fill(blocks) if blocks else 0
                    blocks[:num_good] = [pool.commit(one, next(arriving)) for one in blocks[:num_good]]
                finally:
                    for block in blocks:
                        pool.release(block)
                if num_good < num_arrived:
                    return

    async def _deliveries(self, source: Source, pull: Pull) -> AsyncGenerator[_Delivery]:
        """The blocks come through shared memory if `source` is on this host, and otherwise over TCP."""
        pool = self._local_peers.pools.get(source.boot_id)
        if (shared := self._runner.shared) and source.boot_id not in self._local_peers.pools:
            answers = [frame async for frame in self._peers.request(source, PoolQuery(self._format))]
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
                    await asyncio.sleep(0)  # Many of these small frames may be waiting, and steps must go on.

    def _write(self, data: memoryview, blocks: list[Block]) -> int:
        self._runner.write_block(blocks[0].kind, blocks[0].pages, data)
        metrics.PULLED_BLOCKS.inc()
        return 1
