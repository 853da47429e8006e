"""Identifies a request's tenant by its API key. Tenants never share cached blocks."""

import asyncio
import hmac
import ipaddress
import logging
from hashlib import sha256
from pathlib import Path

from aiohttp import web

from baton_router.settings import RouterSettings
from baton_shared.errors import RequestError, StartupError

log = logging.getLogger(__name__)

_RELOAD_SECONDS = 1.0


class Tenants:
    """The API keys and the tenants that they belong to.

    Keys are looked up by their digests, so the time that a look-up takes reveals nothing about any key.
    """

    def __init__(self, settings: RouterSettings) -> None:
        if any(not key.strip() for key in (*settings.api_key, settings.admin_key) if key is not None):
            raise StartupError("--api-key and --admin-key must not be empty.")
        self._settings = settings
        self._has_keys = bool(settings.api_key or settings.api_keys_file)
        self._admin_digest = _digest(settings.admin_key) if settings.admin_key else None
        self._names = self._read_keys()
        if not (self._has_keys or settings.allow_keyless or _is_local(settings.host)):
            raise StartupError(
                f"Listening on {settings.host!r} without a key would serve anyone. Set --api-key, or --allow-keyless."
            )

    def identify(self, request: web.Request) -> str:
        """The caller's tenant; the empty string on a router without keys."""
        if not self._has_keys:
            self._refuse_foreign_pages(request)
            return ""
        for digest in _sent_digests(request):
            if name := self._names.get(digest):
                return name
        raise RequestError(
            "Send a valid API key, as a Bearer token or in x-api-key.", status=401, code="invalid_api_key"
        )

    def is_admin(self, request: web.Request) -> bool:
        admin = self._admin_digest
        return admin is not None and any(hmac.compare_digest(admin, digest) for digest in _sent_digests(request))

    def require_admin(self, request: web.Request) -> None:
        if not (self._has_keys or self._admin_digest):
            self._refuse_foreign_pages(request)
        elif not self.is_admin(request):
            status = 403 if any(digest in self._names for digest in _sent_digests(request)) else 401
            raise RequestError("This route takes the key that the router's --admin-key sets.", status=status)

    def resolve(self, name_or_key: str) -> str:
        """The name of the tenant that an administrator has given by its name or by one of its keys."""
        if name := self._names.get(_digest(name_or_key)):
            return name
        if name_or_key in self._names.values():
            return name_or_key
        raise RequestError("No tenant has this name or key.", status=404, param="tenant")

    async def keep_reloading(self) -> None:
        """Read the keys file again every second. While the file is not valid, the last valid keys stay in use."""
        problem = None
        while True:
            await asyncio.sleep(_RELOAD_SECONDS)
            try:
                self._names, problem = await asyncio.to_thread(self._read_keys), None
            except StartupError as error:
                if str(error) != problem:
                    log.error("Keeping the keys as they were: %s", problem := str(error))

    def _read_keys(self) -> dict[bytes, str]:
        names = {digest: f"key {digest.hex()}" for digest in map(_digest, self._settings.api_key)}
        if path := self._settings.api_keys_file:
            try:
                lines = Path(path).read_text(encoding="utf-8-sig").splitlines()
            except (OSError, UnicodeError) as error:
                raise StartupError(f"--api-keys-file {path} is not readable as UTF-8 text.") from error
            for number, line in enumerate(lines, 1):
                if (fields := line.split()) and not fields[0].startswith("#"):
                    if len(fields) != 2:
                        raise StartupError(f"{path}, line {number}: write a tenant's name, a space and a key.")
                    if names.setdefault(_digest(fields[1]), fields[0]) != fields[0]:
                        raise StartupError(f"{path}, line {number}: this key already belongs to another tenant.")
        return names

    def _refuse_foreign_pages(self, request: web.Request) -> None:
        """Protect a router without keys from web pages, any of which could make its visitor's browser send requests.

        A page can do so from its own origin, which the Origin header shows. It can also point its own host name at this
        address (DNS rebinding), which the Host header shows.
        """
        host, origin = request.headers.get("Host", "localhost"), request.headers.get("Origin")
        if origin is not None and origin.partition("://")[2] != host:
            raise RequestError("A router without keys takes no requests from other web pages.", status=403)
        name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
        if not (self._settings.allow_keyless or _is_local(name) or name == "host.docker.internal"):
            raise RequestError(
                "A router without keys answers only as localhost. Set --api-key, or --allow-keyless.", status=403
            )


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
