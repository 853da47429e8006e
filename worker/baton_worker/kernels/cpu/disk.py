"""A cache on disk for bytes that are slow to make, shared by a user's workers.

Each file ends with a checksum of its content. A file that is missing or damaged is made again, and if it cannot be
written, the bytes are kept in memory. Any file may be deleted, even while it is in use.
"""

import contextlib
import fcntl
import functools
import logging
import os
import time
from collections.abc import Callable
from pathlib import Path

import torch
import xxhash

log = logging.getLogger(__name__)

_KEEP_SECONDS = 7 * 24 * 3600
_CHECKSUM_BYTES = 16


def cached_bytes(name: str, make: Callable[[], bytes | memoryview]) -> memoryview:
    """The bytes that `make` returns, mapped from the file `name`, so that all workers of a host share one copy.

    If several workers miss the file at the same time, one makes it and the others wait.
    """
    path = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "baton" / name
    if content := _read(path):
        return content
    make = functools.cache(make)
    try:
        _write_if_unreadable(path, make)
    except OSError as error:
        _warn_once(path.parent, error.strerror)
    return _read(path) or memoryview(make())


def _read(path: Path) -> memoryview | None:
    try:
        # Python's own mmap would keep a descriptor open for each of a model's hundreds of files.
        mapped = torch.from_file(str(path), shared=False, size=path.stat().st_size, dtype=torch.uint8).numpy().data
    except (OSError, RuntimeError):
        return None
    with contextlib.suppress(OSError):  # A read-only cache is still of use.
        os.utime(path)
    content, checksum = mapped[:-_CHECKSUM_BYTES], mapped[-_CHECKSUM_BYTES:]
    return content if xxhash.xxh3_128_digest(content) == checksum else None


def _write_if_unreadable(path: Path, make: Callable[[], bytes | memoryview]) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    draft, folder = path.with_name("draft"), os.open(path.parent, os.O_RDONLY)
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(os.close, folder)
        fcntl.flock(folder, fcntl.LOCK_EX)
        if _read(path):  # Another worker has made it meanwhile.
            return
        _delete_unused(path.parent)
        cleanup.callback(draft.unlink, missing_ok=True)
        with draft.open("wb") as file:
            file.writelines([content := make(), xxhash.xxh3_128_digest(content)])
        draft.replace(path)


def _delete_unused(folder: Path) -> None:
    for path in folder.iterdir():
        if path.stat().st_mtime < time.time() - _KEEP_SECONDS:
            path.unlink()


@functools.cache
def _warn_once(folder: Path, cause: str | None) -> None:
    log.warning(
        "Nothing can be cached in %s (%s). Set XDG_CACHE_HOME to start sooner and use less memory.", folder, cause
    )
