"""Which blocks a worker takes from its peers, and which it gives them."""

import asyncio
import time
from array import array
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing
from functools import partial
from itertools import count

import msgspec

from baton_shared.block_keys import Chain, path_tokens
from baton_shared.messages import Ask, CacheFormat, Pull, Source, Start
from baton_worker import metrics
from baton_worker.cache.prefixes import longest_prefix, shared_blocks
from baton_worker.cache.tree import Block, Tree
from baton_worker.pace import Rate
from baton_worker.scheduler import Scheduler
from baton_worker.sequence import Sequence
from baton_worker.step import Runner
from baton_worker.transfer import Peers

_POLL_SECONDS = 0.005
_MIN_TIMED_BLOCKS = 4  # a smaller pull measures only the round trip


class Exchange:
    def __init__(self, runner: Runner, scheduler: Scheduler, peers: Peers) -> None:
        block_bytes = tuple(runner.block_bytes(kind) for kind in range(len(runner.kinds)))
        self.format = CacheFormat(runner.weights, runner.dtype, runner.kinds[0].block_size, block_bytes)
        self.rate = Rate()
        self._runner = runner
        self._scheduler = scheduler
        self._peers = peers

    async def ask(self, source: Source, start: Start) -> int:
        """How many of a request's prompt tokens `source` can give, once it has computed what it is computing."""
        return await self._peers.ask(source, Ask(self.format, start.root, start.prompt))

    async def pull(self, source: Source, sequence: Sequence) -> None:
        """Fill a sequence's missing blocks, or else send it back to wait."""
        began, num_blocks, holding = time.perf_counter(), len(sequence.missing), sequence.holding
        paths = [(kind, sequence.chain.path(index, holding.num_computed)) for kind, index in sequence.missing]
        num_tokens = len({index for _, index in sequence.missing}) * self.format.block_size
        try:
            async with aclosing(self._peers.request(source, Pull(self.format, paths))) as blocks:
                async for data in blocks:
                    self._write(holding.block(*sequence.missing[0]), data)
                    self._scheduler.pulled(sequence)
        finally:
            if sequence.missing:  # a sequence that has been removed misses nothing
                metrics.FAILED_PULLS.inc()
                self._scheduler.pull_failed(sequence)
        if num_blocks >= _MIN_TIMED_BLOCKS and holding.num_computed:
            self.rate.add(num_tokens, time.perf_counter() - began)

    async def prefetch(self, source: Source, start: Start, awaited: str) -> None:
        """Bring a prompt's full blocks into the cache while `source` computes them, so that the hand-off finds them
        here. Only full attention is sure to need them all.
        """
        pool, chain = self._scheduler.pool, Chain(start.root, array("I", start.prompt), self.format.block_size)
        num_tokens = len(chain.token_ids)
        indexes = range(shared_blocks(pool, chain, num_tokens), num_tokens // chain.block_size)
        paths = [chain.path(index, num_tokens) for index in indexes]
        if not paths:
            return
        pull, arriving = Pull(self.format, [(0, path) for path in paths], awaited), iter(paths)
        async with aclosing(self._peers.request(source, pull)) as blocks:
            async for data in blocks:
                if pool.num_available < pool.kinds[0].num_pages:
                    return
                block = pool.allocate(0)
                try:
                    self._write(block, data)
                    block = pool.commit(block, next(arriving), start.tenant)
                finally:
                    pool.release(block)

    async def offer(self, ask: Ask) -> AsyncIterator[bytes]:
        scheduler = self._scheduler
        chain = Chain(ask.root, array("I", ask.prompt), self.format.block_size)
        limit = len(chain.token_ids) - 1
        while True:
            num_tokens = longest_prefix(scheduler.pool, chain, limit)
            leader = scheduler.find_leader(chain, num_tokens, limit, scheduler.running + scheduler.waiting)
            if leader is None:
                yield msgspec.msgpack.encode(num_tokens)
                return
            async for sign_of_life in _waiting(partial(scheduler.is_underway, leader)):
                yield sign_of_life

    async def give(self, pull: Pull) -> AsyncIterator[bytes]:
        for kind, path in pull.blocks:
            tree = self._scheduler.pool.trees[kind]
            if pull.awaited:
                async for sign_of_life in _waiting(partial(self._is_to_come, tree, path, pull.awaited)):
                    yield sign_of_life
            # Found and read with no await between, so it cannot be evicted meanwhile. No step writes a found block.
            block = tree.find(path)
            if block is None:
                return
            yield self._runner.read_block(kind, block.pages, path_tokens(path))
            await asyncio.sleep(0)  # a fast reader must not keep the loop from its steps

    def _is_to_come(self, tree: Tree, path: bytes, request_id: str) -> bool:
        sequences = self._scheduler.running + self._scheduler.waiting
        return tree.find(path) is None and any(sequence.request_id == request_id for sequence in sequences)

    def _write(self, block: Block, data: memoryview) -> None:
        self._runner.write_block(block.kind, block.pages, data)
        metrics.PULLED_BLOCKS.inc()


async def _waiting(condition: Callable[[], bool]) -> AsyncIterator[bytes]:
    """Lasts while `condition` holds, with an empty body about every second."""
    for num_polls in count(1):
        if not condition():
            return
        await asyncio.sleep(_POLL_SECONDS)
        if num_polls % round(1 / _POLL_SECONDS) == 0:
            yield b""
