"""What stands in for the model and its GPU: the assumed costs of an H100 that runs an 8B Llama."""

import asyncio
from collections import deque
from collections.abc import Callable
from concurrent.futures import Executor
from functools import cache, partial
from typing import Any

from baton_worker.cache import capacity
from baton_worker.cache.kinds import Attention, LayerKind
from baton_worker.engine.step import Pages, Result, SharedPool, Step
from baton_worker.settings import WorkerSettings

FLOPS = 550e12
READ_BYTES_PER_SECOND = 2.7e12

WEIGHT_BYTES = 16e9
FLOP_PER_TOKEN = 14e9
FLOP_PER_TOKEN_PAIR = 4 * 32 * 4096
KV_BYTES_PER_TOKEN = 131_072

OUTPUT_TOKEN = 0  # No prompt contains it.


def step_seconds(step: Step) -> float:
    """The matrix products take as long as their arithmetic or their reads, whichever is slower. So does attention."""
    num_tokens, attention_seconds = 0, 0.0
    for span in step.spans:
        length = len(span.token_ids)
        num_tokens += length
        flop = length * (span.start + length / 2) * FLOP_PER_TOKEN_PAIR
        attention_seconds += max(flop / FLOPS, (span.start + length) * KV_BYTES_PER_TOKEN / READ_BYTES_PER_SECOND)
    return max(num_tokens * FLOP_PER_TOKEN / FLOPS, WEIGHT_BYTES / READ_BYTES_PER_SECOND) + attention_seconds


class CostModel:
    """A `Runner` that computes nothing, and notes how long each step would have taken."""

    dtype = "bfloat16"
    weights = "simulated"
    vocab_size = 2**32
    shared: SharedPool | None = None

    def __init__(self, settings: WorkerSettings) -> None:
        assert settings.kv_cache_tokens
        self.kinds: tuple[LayerKind, ...] = (Attention(block_size=settings.block_size),)
        self.num_pages = capacity.pages_for_tokens(self.kinds, settings.kv_cache_tokens)
        self.max_model_len = settings.kv_cache_tokens
        self.num_computed = 0
        self.last_step_seconds = 0.0
        self._block = _zeros(settings.block_size * KV_BYTES_PER_TOKEN)

    def run(self, step: Step) -> list[Result]:
        self.last_step_seconds = step_seconds(step)
        results = []
        for span in step.spans:
            self.num_computed += len(span.token_ids)
            results.append(Result(OUTPUT_TOKEN if span.draw else None))
        return results

    def block_bytes(self, kind: int) -> int:
        return len(self._block)

    def read_block(self, kind: int, pages: Pages, num_tokens: int) -> bytes:
        """A block has its true size, since the network charges by the byte."""
        return self._block

    def write_block(self, kind: int, pages: Pages, data: bytes | memoryview) -> None:
        pass


@cache
def _zeros(num_bytes: int) -> bytes:
    return bytes(num_bytes)


class VirtualThread(Executor):
    """Stands in for the model's thread. It runs steps in order, and each ends when the cost model says it would."""

    def __init__(self, model: CostModel) -> None:
        self._model = model
        self._loop = asyncio.get_running_loop()
        self._steps: deque[tuple[Callable[[], object], asyncio.Future[object]]] = deque()  # The first is running.

    def submit(self, fn: Callable[..., object], /, *args: Any, **kwargs: Any) -> Any:
        """The future is asyncio's own. The engine awaits it like a thread's, and it needs no lock."""
        future = self._loop.create_future()
        self._steps.append((partial(fn, *args, **kwargs), future))
        if len(self._steps) == 1:
            self._begin()
        return future

    def _begin(self) -> None:
        results = self._steps[0][0]()
        self._loop.call_at(self._loop.time() + self._model.last_step_seconds, self._end, results)

    def _end(self, results: object) -> None:
        _, future = self._steps.popleft()
        if future.cancelled():  # The engine has been stopped.
            return
        future.set_result(results)
        if self._steps:
            self._begin()
