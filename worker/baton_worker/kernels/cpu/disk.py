"""Files that are costly to make and that all of a user's workers share."""

import atexit
import fcntl
import functools
import logging
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

logger = logging.getLogger(__name__)


def cached_file(name: str, make: Callable[[Path], None]) -> Path:
    """The file of this name. Of the workers that miss it at once, one makes it and the others wait."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "baton"
    try:
        return _make_once(folder / name, make)
    except OSError as error:
        logger.warning("Cannot write to %s (%s). Point XDG_CACHE_HOME elsewhere for quicker starts.", folder, error)
        return _make_once(_temporary_folder() / name, make)


def _make_once(path: Path, make: Callable[[Path], None]) -> Path:
    if os.access(path, os.R_OK):
        return path
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with path.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            draft = path.with_suffix(".draft")
            try:
                make(draft)
                with draft.open("rb") as written:
                    os.fsync(written.fileno())  # or a power cut could leave the name without the content
                draft.replace(path)
            finally:
                draft.unlink(missing_ok=True)
    return path


@functools.cache
def _temporary_folder() -> Path:
    folder = tempfile.mkdtemp(prefix="baton-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)
