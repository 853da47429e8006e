"""Hands the admin key that `baton up` made to the same user's `baton status`, `scale` and `drain`, through a file."""

import atexit
import logging
import os
import socket
from hashlib import sha256
from pathlib import Path
from typing import Any

from baton_deploy.client.router_client import base_url
from baton_deploy.settings import ClientSettings

logger = logging.getLogger(__name__)


def save_admin_key(url: str, key: str) -> None:
    """The file is removed when this process exits. If it is left behind, its key no longer opens anything."""
    path = _path_for(url)
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.touch(mode=0o600)
        path.write_text(key)
    except OSError as error:
        logger.warning("`baton status` will be refused, since the admin key cannot be saved (%s). Set one.", error)
    else:
        atexit.register(path.unlink, missing_ok=True)


def with_saved_admin_key(values: dict[str, Any]) -> dict[str, Any]:
    """A client command's values, with the key that was saved for its router if none is given."""
    if "admin_key" in values:
        return values
    # The key goes only to the very address that it was saved for. `localhost` might also be some other server on ::1.
    url = base_url(values.get("url", ClientSettings().url)).replace("://localhost:", "://127.0.0.1:")
    try:
        return values | {"url": url, "admin_key": _path_for(url).read_text()}
    except OSError:
        return values


def _path_for(url: str) -> Path:
    state = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state")
    router = f"{socket.gethostname()} {url}"  # several hosts may share a home folder
    return state / "baton" / f"admin-key-{sha256(router.encode(errors='surrogateescape')).hexdigest()[:16]}"
