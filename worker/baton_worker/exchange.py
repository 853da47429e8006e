"""Which blocks a worker takes from its peers, and which it gives them."""

import asyncio
import time
from array import array
from collections.abc import AsyncIterator
from contextlib import aclosing

import msgspec

from baton_shared.block_keys import Chain, path_tokens
from baton_shared.messages import Ask, CacheFormat, Pull, Source, Start
from baton_worker import metrics
from baton_worker.cache.prefixes import longest_prefix
from baton_worker.pace import Rate
from baton_worker.scheduler import Scheduler
from baton_worker.sequence import Sequence
from baton_worker.step import Runner
from baton_worker.transfer import Peers

_POLL_SECONDS = 0.005
_POLLS_PER_FRAME = 200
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
                    block = holding.block(*sequence.missing[0])
                    self._runner.write_block(block.kind, block.pages, data)
                    self._scheduler.pulled(sequence)
                    metrics.PULLED_BLOCKS.inc()
        finally:
            if sequence.missing:  # a sequence that has been removed misses nothing
                metrics.FAILED_PULLS.inc()
                self._scheduler.pull_failed(sequence)
        if num_blocks >= _MIN_TIMED_BLOCKS and holding.num_computed:
            self.rate.add(num_tokens, time.perf_counter() - began)

    async def offer(self, ask: Ask) -> AsyncIterator[bytes]:
        scheduler = self._scheduler
        chain = Chain(ask.root, array("I", ask.prompt), self.format.block_size)
        limit = len(chain.token_ids) - 1
        num_polls = 0
        while True:
            num_tokens = longest_prefix(scheduler.pool, chain, limit)
            leader = scheduler.find_leader(chain, num_tokens, limit, scheduler.running + scheduler.waiting)
            if leader is None:
                yield msgspec.msgpack.encode(num_tokens)
                return
            while scheduler.is_underway(leader):
                await asyncio.sleep(_POLL_SECONDS)
                if (num_polls := num_polls + 1) % _POLLS_PER_FRAME == 0:
                    yield msgspec.msgpack.encode(None)

    async def give(self, pull: Pull) -> AsyncIterator[bytes]:
        for kind, path in pull.blocks:
            # Found and read with no await between, so it cannot be evicted meanwhile. No step writes a found block.
            block = self._scheduler.pool.trees[kind].find(path)
            if block is None:
                return
            yield self._runner.read_block(kind, block.pages, path_tokens(path))
            await asyncio.sleep(0)  # a fast reader must not keep the loop from its steps
