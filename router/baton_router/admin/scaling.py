"""Asks the `baton up` that started this router for more or fewer workers. Each side sends one line of JSON."""

import asyncio
import os
from contextlib import closing
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from baton_shared.errors import RequestError
from baton_shared.wire.messages import Role

SOCKET_VARIABLE = "BATON_SUPERVISOR_SOCKET"  # `baton up` sets it, to a socket that no other user can reach
MAX_WORKERS = 64  # in one role, on one host


class Scale(Struct, forbid_unknown_fields=True):
    """Asks for `count` workers in a role."""

    role: Role
    count: Annotated[int, Meta(ge=0, le=MAX_WORKERS)]


class Scaled(Struct):
    """The answer of `baton up` to a `Scale`."""

    workers: list[str] = []  # the names of all workers that now have the role
    refusal: str | None = None


async def scale(change: Scale) -> list[str]:
    """Returns once the new workers are ready, or the old ones have left."""
    if not (path := os.environ.get(SOCKET_VARIABLE)):
        raise RequestError(
            "This router was not started by `baton up`, so it cannot start workers. Add one with `baton worker` and "
            "remove one with `baton drain`, or use what runs them, as in `kubectl scale`.",
            status=409,
        )
    try:
        reader, writer = await asyncio.open_unix_connection(path)
        with closing(writer):
            writer.write(msgspec.json.encode(change) + b"\n")
            scaled = msgspec.json.decode(await reader.read(), type=Scaled)
    except (OSError, msgspec.DecodeError) as error:
        raise RequestError("`baton up` gave no answer. It may be stopping.", status=503) from error
    if scaled.refusal:
        raise RequestError(scaled.refusal, status=409)
    return scaled.workers
