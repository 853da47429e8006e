"""The giving end of a transfer: answers other workers' questions about this worker's blocks."""

import asyncio
from array import array
from collections.abc import AsyncIterator, Callable, Container
from functools import partial
from itertools import takewhile

import msgspec

from baton_shared.block_keys import Chain, path_tokens
from baton_shared.wire.messages import PoolQuery, PrefixQuery, Pull, Question
from baton_worker.cache.prefixes import longest_prefix
from baton_worker.cache.tree import Tree
from baton_worker.engine.scheduler import Scheduler
from baton_worker.engine.starter import find_leader
from baton_worker.engine.step import Runner
from baton_worker.transfer.shared_memory import Place

_KEEP_ALIVE_SECONDS = 1.0
# A copy through shared memory blocks the puller's event loop, so it must be short.
# Each copy also waits for the GPU once, so it should not be of a single block.
_BLOCKS_PER_COPY = 16


class BlockProvider:
    def __init__(self, runner: Runner, scheduler: Scheduler, request_ids: Container[str]) -> None:
        """`request_ids` always holds the requests that are on this worker."""
        self._runner = runner
        self._scheduler = scheduler
        self._request_ids = request_ids
        self._progress = asyncio.Event()

    def note_progress(self) -> None:
        """Wake the answers that are waiting for a block to be computed."""
        self._progress.set()
        self._progress.clear()

    def answer(self, question: Question) -> AsyncIterator[bytes]:
        """The bodies of the frames that answer a question. An empty body is a keep-alive."""
        match question:
            case PrefixQuery():
                return self._count_prefix(question)
            case PoolQuery():
                return self._describe_pool()
            case Pull():
                return self._give_blocks(question)

    async def _count_prefix(self, query: PrefixQuery) -> AsyncIterator[bytes]:
        scheduler = self._scheduler
        chain = Chain(query.root, array("I", query.prompt), scheduler.pool.kinds[0].block_size)
        limit = len(chain.token_ids) - 1
        while True:
            num_tokens = longest_prefix(scheduler.pool, chain, limit)
            # A waiting sequence that has a source will not compute its prompt, so there is no use in waiting for it.
            computing = scheduler.running + [sequence for sequence in scheduler.waiting if not sequence.source]
            leader = find_leader(chain, num_tokens, limit, computing)
            if leader is None:
                yield msgspec.msgpack.encode(num_tokens)
                return
            async for keep_alive in self._wait_while(leader.is_underway):
                yield keep_alive

    async def _describe_pool(self) -> AsyncIterator[bytes]:
        yield msgspec.msgpack.encode(self._runner.shared and self._runner.shared.introduction)

    async def _give_blocks(self, pull: Pull) -> AsyncIterator[bytes]:
        trees, num_given = self._scheduler.pool.trees, 0
        shared = self._runner.shared if pull.in_place else None
        while wanted := pull.blocks[num_given : num_given + (_BLOCKS_PER_COPY if shared else 1)]:
            kind, path = wanted[0]
            if pull.awaited:
                async for keep_alive in self._wait_while(partial(self._is_to_come, trees[kind], path, pull.awaited)):
                    yield keep_alive
            # There is no await between finding a block and reading it, so it cannot be evicted meanwhile.
            # A block that is in a tree is never written by a step.
            blocks = list(filter(None, takewhile(bool, (trees[kind].find(path) for kind, path in wanted))))
            if not blocks:
                return
            if shared:
                yield msgspec.msgpack.encode([Place(block.pages, shared.epochs[block.pages[0]]) for block in blocks])
            else:
                yield self._runner.read_block(kind, blocks[0].pages, path_tokens(path))
            num_given += len(blocks)
            await asyncio.sleep(0)  # Otherwise a fast puller would keep the event loop from scheduling steps.

    def _is_to_come(self, tree: Tree, path: bytes, request_id: str) -> bool:
        return request_id in self._request_ids and tree.find(path) is None

    async def _wait_while(self, condition: Callable[[], bool]) -> AsyncIterator[bytes]:
        """Yields a keep-alive each second, and ends when `condition` is false."""
        while condition():
            try:
                async with asyncio.timeout(_KEEP_ALIVE_SECONDS):
                    while condition():
                        await self._progress.wait()
            except TimeoutError:
                yield b""
