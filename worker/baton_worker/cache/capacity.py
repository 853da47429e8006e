"""How large the pool is, and how long a sequence may be in it."""

import logging
import math
from bisect import bisect_right
from collections.abc import Sequence
from pathlib import Path

import psutil

from baton_shared.errors import StartupError
from baton_worker.cache.kinds import LayerKind
from baton_worker.settings import GPU_MEMORY_FRACTION, HOST_CACHE_SHARE, WorkerSettings

log = logging.getLogger(__name__)


UNLIMITED_POSITIONS = 2**20
_TOKENS_PER_SNAPSHOT = 1024
_CGROUP_FILES = (("memory.max", "memory.stat", "anon"), ("memory/memory.limit_in_bytes", "memory/memory.stat", "rss"))


def host_memory(cgroup: Path = Path("/sys/fs/cgroup")) -> tuple[int, int]:
    """Total and available bytes, within a container's limit if there is one."""
    memory = psutil.virtual_memory()
    for limit_file, stat_file, used_field in _CGROUP_FILES:
        if (cgroup / limit_file).is_file() and (limit := (cgroup / limit_file).read_text().strip()).isdigit():
            stat = dict(line.split() for line in (cgroup / stat_file).read_text().splitlines())
            used = int(stat[used_field]) + int(stat.get("shmem", 0))  # Other workers' pools count as shared memory.
            return min(memory.total, int(limit)), min(memory.available, int(limit) - used)
    return memory.total, memory.available


def core_quota(cgroup: Path = Path("/sys/fs/cgroup")) -> float:
    """The cores' worth of time that a container may use. Threads beyond that are throttled at every barrier."""
    quota, period = (cgroup / "cpu.max").read_text().split() if (cgroup / "cpu.max").is_file() else ("max", "")
    return math.inf if quota == "max" else int(quota) / int(period)


def pages_for_tokens(kinds: Sequence[LayerKind], num_tokens: int) -> int:
    """A pool that keeps `num_tokens` in every attention layer, and a few recurrent states to go with them."""
    return sum(
        kind.num_pages
        * (len(kind.written(0, num_tokens)) + 1 if kind.divisible else 4 + num_tokens // _TOKENS_PER_SNAPSHOT)
        for kind in kinds
    )


def fit(
    settings: WorkerSettings,
    kinds: Sequence[LayerKind],
    *,
    page_bytes: int,
    max_positions: int | None,
    total_bytes: int,
    available_bytes: int,
    weight_bytes: int,
    on_host: bool = True,
) -> tuple[int, int]:
    """The number of pages and the longest sequence. `available_bytes` is what is left with the weights loaded."""
    if on_host:  # A host supplies pages only on first use, so the other workers' pools still look like free memory.
        available_bytes //= settings.device_sharers
    if settings.kv_cache_tokens:
        num_pages = pages_for_tokens(kinds, settings.kv_cache_tokens)
        if num_pages * page_bytes > available_bytes:
            raise StartupError(
                f"--kv-cache-tokens {settings.kv_cache_tokens} takes {_gib(num_pages * page_bytes)}, "
                f"and {_gib(available_bytes)} is available to this worker. Lower it."
            )
    elif on_host and not settings.memory_fraction:
        num_pages = int(available_bytes * HOST_CACHE_SHARE) // page_bytes
    else:
        share = total_bytes * (settings.memory_fraction or GPU_MEMORY_FRACTION) / settings.device_sharers
        num_pages = int(min(share - weight_bytes, available_bytes)) // page_bytes

    max_model_len = longest_sequence(settings, kinds, num_pages, max_positions)
    num_tokens = bisect_right(range(1, 2**40), num_pages, key=lambda tokens: pages_for_tokens(kinds, tokens))
    log.info("KV cache: %s tokens in %s", f"{num_tokens:,}", _gib(num_pages * page_bytes))
    return num_pages, max_model_len


def longest_sequence(
    settings: WorkerSettings, kinds: Sequence[LayerKind], num_pages: int, max_positions: int | None
) -> int:
    max_positions = max_positions or UNLIMITED_POSITIONS

    def peak_pages(num_tokens: int) -> int:
        return sum(kind.num_pages * kind.peak_blocks(num_tokens, settings.step_budget) for kind in kinds)

    longest = bisect_right(range(1, max_positions + 1), num_pages, key=peak_pages)
    if longest < 2:
        raise StartupError(
            "There is no memory left for a KV cache. Raise --memory-fraction, run fewer workers or use a smaller model."
        )
    if settings.max_model_len is None:
        if longest < max_positions:
            log.warning("The cache holds sequences of %d tokens, so that is --max-model-len", longest)
        return longest
    if settings.max_model_len > max_positions:
        raise StartupError(f"--max-model-len {settings.max_model_len} is past the model's {max_positions}. Lower it.")
    if settings.max_model_len > longest:
        raise StartupError(
            f"--max-model-len {settings.max_model_len} does not fit the cache, which holds {longest} tokens. "
            "Lower it, or raise --kv-cache-tokens or --memory-fraction."
        )
    return settings.max_model_len


def _gib(num_bytes: int) -> str:
    return f"{num_bytes / 2**30:.2f} GiB"
