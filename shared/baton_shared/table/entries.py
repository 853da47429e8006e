"""The fleet's table in Redis: which workers there are, and which prefixes each holds.

    baton:1:workers          a set of boot ids
    baton:1:worker:{boot}    a hash: the signed registration, and the version of the worker's hints
    baton:1:hints:{boot}     a set of hints
    baton:1:changes          a stream: each entry takes one worker's hints to their next version

It is only a hint. A worker's keys expire unless it keeps writing, and it can write them all again.
"""

from collections.abc import Iterable
from itertools import islice
from typing import Any, Self

import msgspec
from msgspec import Struct
from msgspec.structs import replace
from redis.asyncio.client import Pipeline

from baton_shared.block_keys import HINT_BYTES
from baton_shared.checkpoint import Checkpoint
from baton_shared.rendering.renderer import Renderer
from baton_shared.table.client import Client, diagnose
from baton_shared.wire.messages import Role
from baton_shared.wire.signing import Keyring, SignatureError

HEARTBEAT_SECONDS = 1.0
EXPIRY_SECONDS = 10
CHANGES_PER_READ = 500

_PREFIX = b"baton:1:"
_WORKERS = _PREFIX + b"workers"
_CHANGES = _PREFIX + b"changes"
_KEPT_CHANGES = 10_000  # a router that falls further behind sees a gap in the versions, and takes a snapshot
_HINTS_PER_COMMAND = 10_000

# Only a script with this flag may write to a Redis that is at its maxmemory. It adds a few hundred bytes.
# KEYS: the worker's hash, and the set of workers. ARGV: the registration, version, boot id and seconds until expiry.
_REGISTER = """#!lua flags=allow-oom
redis.call('HSET', KEYS[1], 'registration', ARGV[1], 'version', ARGV[2])
redis.call('SADD', KEYS[2], ARGV[3])
redis.call('EXPIRE', KEYS[1], ARGV[4])
redis.call('EXPIRE', KEYS[2], ARGV[4])
"""


class Model(Struct, frozen=True):
    """What a router and its workers must have in common. Their weights may differ, while new ones roll out."""

    hub_name: str | None  # None for a folder, which may be a copy of any model
    config: str  # a fingerprint
    tokenizer_and_template: str  # the renderer's fingerprint

    @classmethod
    def of(cls, checkpoint: Checkpoint, renderer: Renderer) -> Self:
        return cls(checkpoint.hub_name, checkpoint.fingerprint, renderer.fingerprint)

    def serves(self, other: Self) -> bool:
        names = {name.lower() for name in (self.hub_name, other.hub_name) if name}
        return len(names) < 2 and replace(self, hub_name=None) == replace(other, hub_name=None)


class Registration(Struct, frozen=True):
    boot_id: bytes
    name: str
    role: Role
    url: str
    model: Model


class Change(Struct, array_like=True, frozen=True):
    boot_id: bytes
    version: int
    stored: bytes = b""  # hints, joined
    evicted: bytes = b""


def split_hints(joined: bytes) -> list[bytes]:
    return [joined[start : start + HINT_BYTES] for start in range(0, len(joined), HINT_BYTES)]


def _worker_key(boot_id: bytes) -> bytes:
    return _PREFIX + b"worker:" + boot_id.hex().encode()


def _hints_key(boot_id: bytes) -> bytes:
    return _PREFIX + b"hints:" + boot_id.hex().encode()


class TableWriter:
    """One worker's part of the table."""

    def __init__(self, redis: Client, keyring: Keyring, registration: Registration) -> None:
        self._redis = redis.for_table
        self._boot_id = registration.boot_id
        self._sealed = keyring.seal("registration", msgspec.msgpack.encode(registration))
        self._version = 0
        self._num_hints = 0  # how many Redis should hold

    async def rewrite(self, hints: Iterable[bytes]) -> None:
        self._version += 2  # the gap tells routers to take a snapshot
        pipeline = self._redis.pipeline()
        pipeline.hset(_worker_key(self._boot_id), mapping={"registration": self._sealed, "version": self._version})
        pipeline.unlink(_hints_key(self._boot_id))
        remaining = iter(hints)
        while some := list(islice(remaining, _HINTS_PER_COMMAND)):
            pipeline.sadd(_hints_key(self._boot_id), *some)
        self._announce(pipeline, Change(self._boot_id, self._version))
        *_, self._num_hints = await self._renew(pipeline).execute()

    async def update(self, changes: dict[bytes, bool]) -> bool:
        """A heartbeat, with the hints that were stored (True) or evicted. False if Redis has lost the entries."""
        self._version += bool(changes)
        pipeline = self._redis.pipeline()
        pipeline.hincrby(_worker_key(self._boot_id), "version", int(bool(changes)))
        if stored := [hint for hint, present in changes.items() if present]:
            pipeline.sadd(_hints_key(self._boot_id), *stored)
        if evicted := [hint for hint, present in changes.items() if not present]:
            pipeline.srem(_hints_key(self._boot_id), *evicted)
        if changes:
            self._announce(pipeline, Change(self._boot_id, self._version, b"".join(stored), b"".join(evicted)))
        version, *replies, num_hints = await self._renew(pipeline).execute()
        self._num_hints += replies.pop(0) if stored else 0
        self._num_hints -= replies.pop(0) if evicted else 0
        return bool(version == self._version and num_hints == self._num_hints)

    async def diagnose(self) -> str | None:
        """Why Redis may have lost the entries, if it gives a reason."""
        return await diagnose(self._redis)

    async def make_room(self) -> None:
        """Delete this worker's hints, and the stream of changes. Routers keep their copies."""
        await self._redis.unlink(_hints_key(self._boot_id), _CHANGES)

    async def register(self) -> None:
        """A heartbeat without hints, which even a full Redis takes. Call `rewrite` before the next `update`."""
        keys = (_worker_key(self._boot_id), _WORKERS)
        await self._redis.eval(_REGISTER, len(keys), *keys, self._sealed, self._version, self._boot_id, EXPIRY_SECONDS)

    async def withdraw(self) -> None:
        await self._redis.unlink(_worker_key(self._boot_id), _hints_key(self._boot_id))

    def _announce(self, pipeline: Pipeline, change: Change) -> None:
        pipeline.xadd(_CHANGES, {"change": msgspec.msgpack.encode(change)}, maxlen=_KEPT_CHANGES)

    def _renew(self, pipeline: Pipeline) -> Pipeline:
        """Put off the keys' expiry. The last reply is then the number of hints that Redis holds."""
        pipeline.sadd(_WORKERS, self._boot_id)
        for key in (_WORKERS, _CHANGES, _worker_key(self._boot_id), _hints_key(self._boot_id)):
            pipeline.expire(key, EXPIRY_SECONDS)
        pipeline.scard(_hints_key(self._boot_id))
        return pipeline


class TableReader:
    def __init__(self, redis: Client, keyring: Keyring) -> None:
        self._redis: Any = redis.for_table  # its annotations allow for decoded replies, and these are bytes
        self._keyring = keyring
        self._cursor = b"0"

    async def skip_to_now(self) -> None:
        """Call this before taking snapshots, so that no later change is missed."""
        newest = await self._redis.xrevrange(_CHANGES, count=1)
        self._cursor = newest[0][0] if newest else b"0"

    async def boot_ids(self) -> set[bytes]:
        return set(await self._redis.smembers(_WORKERS))

    async def registration(self, boot_id: bytes) -> Registration | None:
        """None if it has expired. Raises `SignatureError` if it is not from a holder of the secret."""
        sealed = await self._redis.hget(_worker_key(boot_id), "registration")
        if sealed is None:
            await self._redis.srem(_WORKERS, boot_id)
            return None
        _, payload = self._keyring.unseal("registration", sealed)
        registration = msgspec.msgpack.decode(payload, type=Registration)
        if registration.boot_id != boot_id:
            raise SignatureError("misaddressed")
        return registration

    async def diagnose(self) -> str | None:
        """Why workers may be missing from the table, if Redis gives a reason."""
        return await diagnose(self._redis)

    async def is_gone(self, boot_id: bytes) -> bool:
        return not await self._redis.exists(_worker_key(boot_id))

    async def snapshot(self, boot_id: bytes) -> tuple[int, set[bytes]]:
        pipeline = self._redis.pipeline()
        pipeline.hget(_worker_key(boot_id), "version")
        pipeline.smembers(_hints_key(boot_id))
        version, hints = await pipeline.execute()
        return int(version or 0), set(hints)

    async def changes(self, wait_seconds: float) -> list[Change]:
        """The first of the changes since the last call, as soon as there are any."""
        changes = []
        streams = await self._redis.xread({_CHANGES: self._cursor}, CHANGES_PER_READ, block=int(wait_seconds * 1000))
        for _, entries in streams:
            self._cursor = entries[-1][0]
            changes += [msgspec.msgpack.decode(fields.get(b"change", b""), type=Change) for _, fields in entries]
        return changes
