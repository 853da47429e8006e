"""Stored responses. They are kept in Redis, so that any router can continue them.

A record consists of its format version, the id of the fleet's key, a nonce, and its content encrypted with AES-GCM. The
record's name, which holds its model, tenant and id, is authenticated with the content. So someone with access to Redis
can neither read a record nor move it to another name.

Each output item also gets a record of its own, for `item_reference`. Those are small, and have their own queue, so a
conversation's first items are still there when its first responses have been dropped.
"""

import hashlib
import logging
import os
from contextlib import suppress
from typing import Any

import msgspec
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from msgspec import Raw, Struct
from redis.asyncio import Redis

from baton_router.apis.responses.history import Item
from baton_router.apis.responses.records import Queue, Records
from baton_router.intake.threads import run_in_thread
from baton_router.settings import RouterSettings
from baton_shared.errors import RequestError
from baton_shared.wire.signing import Key, Keyring

logger = logging.getLogger(__name__)

_VERSION = b"\x01"
_KEY_ID = slice(1, 5)
_NONCE = slice(5, 17)
_ITEMS_SHARE = 4  # a tenant's items may take a quarter as many bytes as its responses


class _Output(Struct):
    output: list[Item]


class StoredResponse(Struct):
    response: Raw
    history: Raw  # the whole conversation, so that no response depends on an earlier one

    def messages(self) -> list[dict[str, Any]]:
        return msgspec.json.decode(self.history, type=list[dict[str, Any]])


class ResponseStore:
    def __init__(self, settings: RouterSettings, redis: Redis, keyring: Keyring, model_fingerprint: str) -> None:
        self._records = Records(redis, settings.response_store_seconds)
        self._keyring = keyring
        self._model_fingerprint = model_fingerprint
        self._tenant_bytes = settings.response_store_bytes
        self._record_bytes = min(settings.max_body_bytes, settings.response_store_bytes)

    async def save(self, tenant: str, response: dict[str, Any], history: list[dict[str, Any]]) -> bool:
        """Return False if the record is too large, or Redis is full or down. The client still gets its answer."""
        responses, items = self._queues(tenant)
        name = _name(responses, response["id"])
        record, item_records = await run_in_thread(tenant, self._seal_all, name, items, response, history)
        with suppress(RequestError):
            if len(record) <= self._record_bytes and await self._records.save(responses, {name: record}):
                if item_records:
                    await self._records.save(items, item_records)
                return True
        return False

    async def load(self, tenant: str, response_id: str) -> StoredResponse | None:
        name = _name(self._queues(tenant)[0], response_id)
        (record,) = await self._records.load([name])
        return await run_in_thread(tenant, self._open_response, name, record)

    async def load_items(self, tenant: str, item_ids: list[str]) -> list[bytes | None]:
        """Each item as JSON, or None if it is not stored. An item that is named twice is read only once."""
        items = self._queues(tenant)[1]
        names = await run_in_thread(tenant, lambda: {item_id: _name(items, item_id) for item_id in item_ids})
        records = zip(names.items(), await self._records.load(list(names.values())), strict=True)
        opened = await run_in_thread(tenant, lambda: {key: self._open(name, record) for (key, name), record in records})
        return [opened[item_id] for item_id in item_ids]

    async def delete(self, tenant: str, response_id: str) -> bool:
        responses, items = self._queues(tenant)
        if stored := await self.load(tenant, response_id):
            output = await run_in_thread(tenant, msgspec.json.Decoder(_Output).decode, stored.response)
            await self._records.delete(items, [_name(items, item.id or "") for item in output.output])
        return await self._records.delete(responses, [_name(responses, response_id)])

    def _queues(self, tenant: str) -> tuple[Queue, Queue]:
        """The tenant's queue of responses, and its queue of items.

        Their keys include the model, because all fleets without API keys have the same tenant.
        """
        prefix = f"baton:responses:{_VERSION[0]}:{self._model_fingerprint}:{_digest(tenant)}"
        return Queue(prefix, self._tenant_bytes), Queue(f"{prefix}:items", self._tenant_bytes // _ITEMS_SHARE)

    def _seal_all(
        self, name: str, items: Queue, response: dict[str, Any], history: list[dict[str, Any]]
    ) -> tuple[bytes, dict[str, bytes]]:
        """The response's record, and its items' records by name."""
        named = {_name(items, item.id or ""): item for item in msgspec.convert(response["output"], list[Item])}
        item_records = {item_name: self._seal(item_name, item) for item_name, item in named.items()}
        return self._seal(name, {"response": response, "history": history}), item_records

    def _seal(self, name: str, content: object) -> bytes:
        key = self._keyring.current
        header = _VERSION + key.id + os.urandom(_NONCE.stop - _NONCE.start)
        return header + _cipher(key).encrypt(header[_NONCE], msgspec.json.encode(content), header + name.encode())

    def _open_response(self, name: str, record: bytes | None) -> StoredResponse | None:
        content = self._open(name, record)
        return None if content is None else msgspec.json.decode(content, type=StoredResponse)

    def _open(self, name: str, record: bytes | None) -> bytes | None:
        if record is None or len(record) < _NONCE.stop or not record.startswith(_VERSION):
            return None
        if (key := self._keyring.get(record[_KEY_ID])) is None:
            return None
        header, sealed = record[: _NONCE.stop], record[_NONCE.stop :]
        try:
            return _cipher(key).decrypt(header[_NONCE], sealed, header + name.encode())
        except InvalidTag:
            logger.warning("The stored record %s was altered in Redis, and is ignored.", name)
            return None


def _name(queue: Queue, record_id: str) -> str:
    return f"{queue.prefix}:{_digest(record_id)}"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:32]


def _cipher(key: Key) -> AESGCM:
    return AESGCM(key.derive("stored responses"))
