"""Stored responses. They are kept in Redis, so that any router can continue them.

A record consists of its format version, the id of the fleet's key, a nonce, and its content encrypted with AES-GCM. The
record's name, which holds its model, tenant and id, is authenticated with the content. So someone with access to Redis
can neither read a record nor move it to another name.
"""

import asyncio
import hashlib
import logging
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

import msgspec
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from msgspec import Raw, Struct
from redis.asyncio import Redis
from redis.exceptions import RedisError

from baton_router.settings import RouterSettings
from baton_shared.errors import RequestError
from baton_shared.signing import Key, Keyring

logger = logging.getLogger(__name__)

_VERSION = b"\x01"
_KEY_ID = slice(1, 5)
_NONCE = slice(5, 17)
_TIMEOUT_SECONDS = 2.0

# Stores a record, then drops the tenant's oldest until the rest fit. KEYS: the record, the tenant's queue of
# "size name" entries, and their total size. ARGV: the content, seconds to keep it, and the most bytes.
_SAVE = """
redis.call('SET', KEYS[1], ARGV[1], 'EX', ARGV[2])
local total = #ARGV[1]
if redis.call('RPUSH', KEYS[2], total .. ' ' .. KEYS[1]) > 1 then
  total = total + (redis.call('GET', KEYS[3]) or 0)
end
while total > tonumber(ARGV[3]) and redis.call('LLEN', KEYS[2]) > 1 do
  local size, name = string.match(redis.call('LPOP', KEYS[2]), '(%d+) (.+)')
  redis.call('DEL', name)
  total = total - size
end
redis.call('SET', KEYS[3], total, 'EX', ARGV[2])
redis.call('EXPIRE', KEYS[2], ARGV[2])
"""

# Deletes a record, and subtracts its size from the tenant's total. KEYS are the same as above.
_DELETE = """
local size = redis.call('STRLEN', KEYS[1])
if size > 0 and redis.call('LREM', KEYS[2], -1, size .. ' ' .. KEYS[1]) > 0 and redis.call('EXISTS', KEYS[3]) > 0 then
  redis.call('DECRBY', KEYS[3], size)
end
return redis.call('DEL', KEYS[1])
"""


class StoredResponse(Struct):
    response: Raw
    history: Raw  # the whole conversation, so that no response depends on an earlier one

    def messages(self) -> list[dict[str, Any]]:
        return msgspec.json.decode(self.history, type=list[dict[str, Any]])


class ResponseStore:
    def __init__(self, settings: RouterSettings, redis: Redis, keyring: Keyring, model_fingerprint: str) -> None:
        self._redis = redis
        self._keyring = keyring
        self._model_fingerprint = model_fingerprint
        self._seconds = settings.response_store_seconds
        self._tenant_bytes = settings.response_store_bytes
        self._record_bytes = min(settings.max_body_bytes, settings.response_store_bytes)
        self._save = redis.register_script(_SAVE)
        self._delete = redis.register_script(_DELETE)

    async def save(self, tenant: str, response: dict[str, Any], history: list[dict[str, Any]]) -> bool:
        """Return False if the record is too large or Redis is down. In both cases the client still gets its answer."""
        names, key = self._names(tenant, response["id"]), self._keyring.current
        header = _VERSION + key.id + os.urandom(_NONCE.stop - _NONCE.start)
        content = msgspec.json.encode({"response": response, "history": history})
        record = header + _cipher(key).encrypt(header[_NONCE], content, header + names[0].encode())
        if len(record) <= self._record_bytes:
            with suppress(RequestError):
                async with _reaching_redis():
                    await self._save(names, [record, self._seconds, self._tenant_bytes])
                    return True
        return False

    async def load(self, tenant: str, response_id: str) -> StoredResponse | None:
        name = self._names(tenant, response_id)[0]
        async with _reaching_redis():
            record = await self._redis.get(name)
        if not isinstance(record, bytes) or len(record) < _NONCE.stop or not record.startswith(_VERSION):
            return None
        if (key := self._keyring.get(record[_KEY_ID])) is None:
            return None
        header, sealed = record[: _NONCE.stop], record[_NONCE.stop :]
        try:
            content = _cipher(key).decrypt(header[_NONCE], sealed, header + name.encode())
        except InvalidTag:
            logger.warning("The stored response %s was altered in Redis, and is ignored.", name)
            return None
        return msgspec.json.decode(content, type=StoredResponse)

    async def delete(self, tenant: str, response_id: str) -> bool:
        async with _reaching_redis():
            return bool(await self._delete(self._names(tenant, response_id)))

    def _names(self, tenant: str, response_id: str) -> list[str]:
        """The Redis keys of the record, of its tenant's queue, and of the tenant's total size.

        They include the model, because all fleets without API keys have the same tenant.
        """
        prefix = f"baton:responses:{_VERSION[0]}:{self._model_fingerprint}:{_digest(tenant)}"
        return [f"{prefix}:{_digest(response_id)}", f"{prefix}:queue", f"{prefix}:bytes"]


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:32]


def _cipher(key: Key) -> AESGCM:
    return AESGCM(key.derive("stored responses"))


@asynccontextmanager
async def _reaching_redis() -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(_TIMEOUT_SECONDS):
            yield
    except (RedisError, TimeoutError) as error:
        logger.warning("Stored responses are out of reach: %s.", type(error).__name__)
        raise RequestError(
            "Stored responses are out of reach, because Redis is. Try again, or send the whole conversation.",
            status=503,
        ) from error
