"""A client of the fleet's Redis that fails fast and follows the primary. Its users keep going without Redis."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

from redis import exceptions
from redis.asyncio import BlockingConnectionPool, Connection, Redis, SSLConnection, UnixDomainSocketConnection
from redis.asyncio.connection import AbstractConnection
from redis.asyncio.retry import Retry
from redis.asyncio.sentinel import MasterNotFoundError, Sentinel, SentinelConnectionPool
from redis.backoff import NoBackoff

from baton_shared.errors import StartupError
from baton_shared.table.url import NO_CLUSTER, SENTINEL_FORM, RedisUrl, Sentinels, parse_url

_TIMEOUTS = {"socket_timeout": 3, "socket_connect_timeout": 1}
_POOL = {"max_connections": 64, "timeout": 20}  # `timeout` is how long a command may wait for a free connection
_CHECK_SECONDS = 2.0
_NEARLY_FULL = 0.9  # of maxmemory
_REPLICA = "The server is a replica. --redis must lead to the primary."
_CLUSTER_ERRORS = (exceptions.AskError, exceptions.ClusterDownError, exceptions.ClusterCrossSlotError)


class Client(Redis):
    """When all of its connections are busy, a command waits for one."""

    for_table: Redis  # This has connections of its own, so that heartbeats and discovery never wait behind requests.


@asynccontextmanager
async def connect(url: str) -> AsyncIterator[Client]:
    """Raises `StartupError` if the URL or the kind of server is wrong. A Redis that is down is no error."""
    parsed = parse_url(url)
    _check_tls_files(parsed)
    async with AsyncExitStack() as exits:
        finder = None
        if parsed.sentinels:
            finder = _PrimaryFinder(parsed, parsed.sentinels)
            for sentinel in finder.sentinels:
                exits.push_async_callback(sentinel.aclose)
        client, for_table = Client(connection_pool=_pool(parsed, finder)), Redis(connection_pool=_pool(parsed, finder))
        client.for_table = for_table
        exits.push_async_callback(client.aclose, close_connection_pool=True)
        exits.push_async_callback(for_table.aclose, close_connection_pool=True)
        await _check_mode(for_table)
        yield client


async def diagnose(redis: Redis) -> str | None:
    """What about the server could keep workers out of the table. If it is a replica, this also disconnects from it."""
    try:
        info = await redis.info()
    except exceptions.ResponseError:  # This user may not run INFO.
        return None
    if info.get("role") == "slave":
        await redis.connection_pool.disconnect()
        return _REPLICA
    if (limit := info.get("maxmemory")) and (info["used_memory"] > _NEARLY_FULL * limit or info.get("evicted_keys")):
        return f"Redis has reached its maxmemory of {limit} bytes, with the policy {info.get('maxmemory_policy')}."
    return None


class _ToPrimary(AbstractConnection):
    """Hangs up on a server that has become a replica. The next attempt looks the address up again."""

    async def read_response(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return await super().read_response(*args, **kwargs)
        except (exceptions.ReadOnlyError, exceptions.MasterDownError, *_CLUSTER_ERRORS) as error:
            await self.disconnect()
            is_replica = isinstance(error, exceptions.ReadOnlyError | exceptions.MasterDownError)
            raise exceptions.ConnectionError(_REPLICA if is_replica else NO_CLUSTER) from error


class _TcpConnection(_ToPrimary, Connection):
    pass


class _TlsConnection(_ToPrimary, SSLConnection):
    pass


class _UnixConnection(_ToPrimary, UnixDomainSocketConnection):
    pass


class _SentinelPool(SentinelConnectionPool, BlockingConnectionPool):  # type: ignore[misc]
    """Each new connection asks the Sentinels where the primary is."""


class _PrimaryFinder(Sentinel):
    def __init__(self, url: RedisUrl, sentinels: Sentinels) -> None:
        shared = {name: value for name, value in url.options.items() if name.startswith(("socket_", "ssl_"))}
        options = _TIMEOUTS | shared | sentinels.credentials | {"ssl": url.has_tls, "retry": Retry(NoBackoff(), 0)}
        super().__init__(sentinels.addresses, sentinel_kwargs=options)

    async def discover_master(self, service_name: str) -> Any:
        try:
            return await super().discover_master(service_name)
        except MasterNotFoundError:  # Its message lists the settings of each Sentinel's client.
            raise MasterNotFoundError(
                "No Sentinel names a live primary. If this lasts, check the addresses, the primary's name and "
                "sentinel_password in --redis."
            ) from None


def _pool(url: RedisUrl, finder: _PrimaryFinder | None) -> BlockingConnectionPool:
    options: dict[str, Any] = _TIMEOUTS | _POOL | {"retry": Retry(NoBackoff(), 1)} | url.options
    if url.sentinels:
        return _SentinelPool(url.sentinels.primary_name, finder, ssl=url.has_tls, **options)  # type: ignore[no-untyped-call]
    if "path" in options:
        return BlockingConnectionPool(connection_class=_UnixConnection, **options)
    return BlockingConnectionPool(connection_class=_TlsConnection if url.has_tls else _TcpConnection, **options)


def _check_tls_files(url: RedisUrl) -> None:
    if not url.has_tls:
        return
    options = {name: value for name, value in url.options.items() if name.startswith("ssl_")}
    try:
        SSLConnection(**options).ssl_context.get()
    except (OSError, ValueError, TypeError) as error:
        raise StartupError(f"The ssl_ options of --redis cannot be used: {error}") from None


async def _check_mode(redis: Redis) -> None:
    try:
        async with asyncio.timeout(_CHECK_SECONDS):
            info = await redis.info("server")
    except (exceptions.RedisError, TimeoutError):
        return  # The table's reader and writer wait for Redis, and log why.
    mode = info.get("redis_mode") or info.get("server_mode")  # The second is Valkey's name.
    if mode == "cluster":
        raise StartupError(NO_CLUSTER)
    if mode == "sentinel":
        raise StartupError(f"--redis leads to a Sentinel. Write it as {SENTINEL_FORM}.")
