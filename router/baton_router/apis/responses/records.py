"""Keeps tenants' records in Redis, within a bound for each tenant and without filling Redis up.

The fleet's table lives in the same Redis, and workers cannot announce themselves once that is full.
"""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from msgspec import Struct
from redis.asyncio import Redis
from redis.exceptions import OutOfMemoryError, RedisError

from baton_shared.errors import RequestError

logger = logging.getLogger(__name__)

# A client's pool raises an error when all of its connections are in use, so requests take turns at a few of them.
_MAX_CONNECTIONS = 16
_TURN_SECONDS = 5.0
_COMMAND_SECONDS = 2.0
_WARNING_SECONDS = 60.0  # a fault that lasts is logged this often

# Drops a queue's oldest records until new ones fit, and stores those. Returns 0 if they cannot fit.
# KEYS: the queue of "size name" entries, their total size, and then the records' names.
# ARGV: the seconds to keep them, the most bytes, and then the records.
# If Redis has a memory limit, one queue may take a quarter of it. Once three quarters are in use, no queue may grow.
_SAVE = """
local size = 0
for i = 3, #ARGV do size = size + #ARGV[i] end
local total = redis.call('EXISTS', KEYS[1]) > 0 and tonumber(redis.call('GET', KEYS[2])) or 0
local limit = tonumber(ARGV[2])
local memory = redis.pcall('INFO', 'memory')
local maxmemory = type(memory) == 'string' and tonumber(string.match(memory, '%smaxmemory:(%d+)')) or 0
if maxmemory > 0 then
  limit = math.min(limit, maxmemory / 4)
  if string.match(memory, '%sused_memory:(%d+)') + size > maxmemory * 3 / 4 then limit = math.min(limit, total) end
end
if size > limit then return 0 end
while total + size > limit do
  local oldest = redis.call('LPOP', KEYS[1])
  if not oldest then total = 0 break end
  local oldest_size, name = string.match(oldest, '(%d+) (.+)')
  redis.call('DEL', name)
  total = total - oldest_size
end
for i = 3, #ARGV do
  redis.call('SET', KEYS[i], ARGV[i], 'EX', ARGV[1])
  redis.call('RPUSH', KEYS[1], #ARGV[i] .. ' ' .. KEYS[i])
end
redis.call('SET', KEYS[2], total + size, 'EX', ARGV[1])
redis.call('EXPIRE', KEYS[1], ARGV[1])
return 1
"""

# Deletes records, subtracts their sizes from the total, and returns how many there were. KEYS are the same as above.
_DELETE = """
local count = 0
for i = 3, #KEYS do
  local size = redis.call('STRLEN', KEYS[i])
  count = count + redis.call('DEL', KEYS[i])
  if size > 0 and redis.call('LREM', KEYS[1], -1, size .. ' ' .. KEYS[i]) > 0 and redis.call('EXISTS', KEYS[2]) > 0 then
    redis.call('DECRBY', KEYS[2], size)
  end
end
return count
"""


class Queue(Struct, frozen=True):
    """Records that share a bound on their size. The oldest are dropped first."""

    prefix: str  # of its Redis keys
    max_bytes: int

    def keys(self) -> list[str]:
        return [f"{self.prefix}:queue", f"{self.prefix}:bytes"]


class Records:
    """Each method raises a `RequestError` with status 503 if Redis is out of reach."""

    def __init__(self, redis: Redis, seconds_to_keep: int) -> None:
        self._redis = redis
        self._seconds_to_keep = seconds_to_keep
        self._save = redis.register_script(_SAVE)
        self._delete = redis.register_script(_DELETE)
        self._connections = asyncio.Semaphore(_MAX_CONNECTIONS)
        self._quiet_until: dict[str, float] = {}

    async def save(self, queue: Queue, records: dict[str, bytes]) -> bool:
        """Store records by name, all or none. Returns False if they do not fit."""
        if sum(map(len, records.values())) > queue.max_bytes:
            return False
        arguments: list[Any] = [self._seconds_to_keep, queue.max_bytes, *records.values()]
        async with self._connection():
            try:
                if await self._save([*queue.keys(), *records], arguments):
                    return True
            except OutOfMemoryError:
                pass
        self._warn("Responses are not being stored, because Redis is close to its maxmemory. Raise that limit.")
        return False

    async def load(self, names: list[str]) -> list[bytes | None]:
        async with self._connection():
            return [record if isinstance(record, bytes) else None for record in await self._redis.mget(names)]

    async def delete(self, queue: Queue, names: list[str]) -> bool:
        """Returns whether any of them was there."""
        async with self._connection():
            return bool(await self._delete([*queue.keys(), *names]))

    @asynccontextmanager
    async def _connection(self) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(_TURN_SECONDS) as timer, self._connections:
                timer.reschedule(asyncio.get_running_loop().time() + _COMMAND_SECONDS)
                yield
        except (RedisError, TimeoutError) as error:
            self._warn(f"Stored responses are out of reach: {type(error).__name__}.")
            raise RequestError(
                "Stored responses are out of reach, because Redis is. Try again, or send the whole conversation.",
                status=503,
            ) from error

    def _warn(self, message: str) -> None:
        if time.monotonic() >= self._quiet_until.get(message, 0.0):
            self._quiet_until[message] = time.monotonic() + _WARNING_SECONDS
            logger.warning(message)
