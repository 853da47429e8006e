"""A cache of files that are slow to make, shared by a user's workers. Any may be deleted, even while in use."""

import contextlib
import fcntl
import os
import time
from collections.abc import Callable
from pathlib import Path

_KEEP_SECONDS = 7 * 24 * 3600


def cached_file(name: str, make: Callable[[Path], None]) -> Path:
    """The path of the cached file, which `make` writes if it is missing. Raises `OSError` if it cannot be written.

    If several workers miss the file at the same time, one makes it and the others wait.
    """
    path = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "baton" / name
    if os.access(path, os.R_OK):
        with contextlib.suppress(OSError):  # a read-only cache is still of use
            os.utime(path)
        return path
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        fcntl.flock(folder, fcntl.LOCK_EX)
        if not path.exists():
            _delete_unused(path.parent)
            _write(path, make)
    finally:
        os.close(folder)
    return path


def _write(path: Path, make: Callable[[Path], None]) -> None:
    draft = path.with_name("draft")
    try:
        make(draft)
        with draft.open("rb") as written:
            os.fsync(written.fileno())  # otherwise a power cut could leave an empty file under the final name
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _delete_unused(folder: Path) -> None:
    for path in folder.iterdir():
        if path.stat().st_mtime < time.time() - _KEEP_SECONDS:
            path.unlink()
