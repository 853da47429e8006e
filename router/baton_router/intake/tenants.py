"""Identifies a request's tenant by its API key, and decides who may use the operators' routes."""

import asyncio
import ipaddress
import logging
from hashlib import sha256

from aiohttp import web

from baton_router.clients.cors import AllowedOrigins
from baton_router.clients.open_requests import OpenRequest, OpenRequests
from baton_router.intake.keys_file import read_keys_file
from baton_router.settings import RouterSettings
from baton_shared.errors import RequestError, StartupError

log = logging.getLogger(__name__)

_RELOAD_SECONDS = 0.5


class Tenants:
    """The keys, the tenants that they belong to, and those tenants' open requests.

    Keys are compared by their digests, so the time that a look-up takes reveals nothing about any key.
    """

    def __init__(self, settings: RouterSettings) -> None:
        keys = (*settings.api_key, settings.admin_key, settings.metrics_key)
        if any(not key.strip() for key in keys if key is not None):
            raise StartupError("--api-key, --admin-key and --metrics-key must not be empty.")
        self.open_requests = OpenRequests(settings.tenant_buffer_bytes)
        self.allowed_origins = AllowedOrigins(settings)
        self._settings = settings
        self._has_keys = settings.has_api_keys
        self._names = self._read_keys()  # by the digest of a key
        self._names_ever = dict(self._names)  # A tenant's cached blocks outlast its keys.
        if not (self._has_keys or settings.allow_keyless or _is_local(settings.host)):
            raise StartupError(
                f"Listening on {settings.host!r} without a key would serve anyone. Set --api-key, or --allow-keyless."
            )

    def admit(self, request: web.Request) -> OpenRequest:
        """Identify the caller, and count the current task as one of its open requests until `release`."""
        name, digest = self._identify(request)
        task = asyncio.current_task()
        assert task
        admitted = OpenRequest(name, digest, task)
        self.open_requests.all.add(admitted)
        return admitted

    def release(self, admitted: OpenRequest) -> None:
        self.open_requests.all.remove(admitted)

    def require_admin(self, request: web.Request) -> None:
        if not self._settings.needs_admin_key:
            self._refuse_foreign_pages(request)
        elif not _has_sent(request, self._settings.admin_key):
            raise self._wrong_key(request, "This route takes the key that the router's --admin-key sets.")

    def require_metrics_reader(self, request: web.Request) -> None:
        """A tenant may read the metrics only while it is alone, since they would show it the others' token counts."""
        settings = self._settings
        if _has_sent(request, settings.admin_key) or _has_sent(request, settings.metrics_key):
            return
        if settings.metrics_key or len(set(self._names.values())) > 1:
            raise self._wrong_key(
                request, "This route takes the key that the router's --admin-key or --metrics-key sets."
            )
        self._identify(request)

    def resolve(self, name_or_key: str) -> str:
        """The name of the tenant that an administrator has given by its name or by one of its keys, past or present."""
        if name := self._names_ever.get(_digest(name_or_key)):
            return name
        if name_or_key in self._names_ever.values():
            return name_or_key
        raise RequestError(
            "No tenant has had this name or key since the router started. Send no tenant to reset every cache.",
            status=404,
            param="tenant",
        )

    async def keep_reloading(self) -> None:
        """Follow the keys file. While the file is not valid, the last valid keys stay in use."""
        problem, last_read = None, self._names
        while True:
            await asyncio.sleep(_RELOAD_SECONDS)
            try:
                names, problem = await asyncio.to_thread(self._read_keys), None
            except StartupError as error:
                if str(error) != problem:
                    log.error("Keeping the keys as they were: %s", problem := str(error))
                continue
            # A file that is being rewritten lacks keys for a moment, so a change counts once it has been read twice.
            if names == last_read and names != self._names:
                self._replace_keys(names)
            last_read = names

    def _replace_keys(self, names: dict[bytes, str]) -> None:
        self._names = names
        self._names_ever |= names
        for request in self.open_requests.all:
            if names.get(request.key_digest) != request.tenant:
                request.end(RequestError("This API key has been removed.", status=401, code="invalid_api_key"))

    def _read_keys(self) -> dict[bytes, str]:
        names = {key.strip(): f"key {_digest(key).hex()}" for key in self._settings.api_key}
        if path := self._settings.api_keys_file:
            names = read_keys_file(path, names)
        return {_digest(key): name for key, name in names.items()}

    def _identify(self, request: web.Request) -> tuple[str, bytes]:
        """The caller's tenant and the digest of its key. Both are empty on a router without keys."""
        if not self._has_keys:
            self._refuse_foreign_pages(request)
            return "", b""
        for digest in _sent_digests(request):
            if name := self._names.get(digest):
                return name, digest
        raise RequestError(
            "Send a valid API key, as a Bearer token or in x-api-key.", status=401, code="invalid_api_key"
        )

    def _wrong_key(self, request: web.Request, message: str) -> RequestError:
        is_known = any(digest in self._names for digest in _sent_digests(request))
        return RequestError(message, status=403 if is_known or _has_sent(request, self._settings.metrics_key) else 401)

    def _refuse_foreign_pages(self, request: web.Request) -> None:
        """Protect a router without keys from web pages, any of which could make its visitor's browser send requests.

        A page can do so from its own origin, which the Origin header shows. It can also point its own host name at this
        address (DNS rebinding), which the Host header shows.
        """
        host, origin = request.headers.get("Host", "localhost"), request.headers.get("Origin")
        if origin is not None and origin.partition("://")[2] != host and not self.allowed_origins.allow(request):
            raise RequestError(
                "A router without keys takes no requests from other web pages. --cors-origin opens the APIs to one.",
                status=403,
            )
        name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
        if not (self._settings.allow_keyless or _is_local(name) or name == "host.docker.internal"):
            raise RequestError(
                "A router without keys answers only as localhost. Set --api-key, or --allow-keyless.", status=403
            )


def _has_sent(request: web.Request, key: str | None) -> bool:
    return key is not None and _digest(key) in _sent_digests(request)


def _digest(key: str) -> bytes:
    return sha256(key.strip().encode(errors="surrogatepass")).digest()


def _sent_digests(request: web.Request) -> list[bytes]:
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    keys = (token if scheme.lower() == "bearer" else None, request.headers.get("x-api-key"))
    return [_digest(key) for key in keys if key]


def _is_local(host: str) -> bool:
    if host in ("127.0.0.1", "localhost"):
        return True
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
