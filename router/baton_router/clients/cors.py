"""Lets web pages of the origins in --cors-origin call the APIs. The operators' routes stay closed to them."""

import re

from aiohttp import web
from aiohttp.typedefs import Handler

from baton_router.settings import RouterSettings
from baton_shared.errors import StartupError

_ORIGIN = re.compile(r"[a-z][a-z0-9+.-]*://(?:[a-z0-9._-]+|\[[0-9a-f:]+\])(?::[0-9]+)?")
_DEFAULT_PORTS = {"http": ":80", "https": ":443"}
_OPERATORS_PATHS = ("/admin/", "/metrics")
_PREFLIGHT_SECONDS = 600  # how long a browser may remember the answer to a preflight


class AllowedOrigins:
    def __init__(self, settings: RouterSettings) -> None:
        self._origins = {_as_browsers_send_it(origin) for origin in settings.cors_origin}
        if "*" in self._origins and not (settings.has_api_keys or settings.allow_keyless):
            raise StartupError(
                "--cors-origin '*' without a key would serve every web page. Name the origins, or set --api-key."
            )

    def allow(self, request: web.Request) -> bool:
        """Whether the request comes from a page that may make it."""
        origin = request.headers.get("Origin")
        if origin is None or request.path.startswith(_OPERATORS_PATHS):
            return False
        return origin in self._origins or "*" in self._origins

    def add_to(self, app: web.Application) -> None:
        @web.middleware
        async def answer_preflight(request: web.Request, handler: Handler) -> web.StreamResponse:
            """A browser asks before it sends a key, so its question comes without one."""
            method = request.headers.get("Access-Control-Request-Method")
            if not (request.method == "OPTIONS" and method and self.allow(request)):
                return await handler(request)
            headers = {
                "Access-Control-Allow-Methods": method,
                "Access-Control-Allow-Headers": request.headers.get("Access-Control-Request-Headers", ""),
                "Access-Control-Max-Age": str(_PREFLIGHT_SECONDS),
            }
            return web.Response(status=204, headers=headers)

        if self._origins:
            app.middlewares.append(answer_preflight)
            app.on_response_prepare.append(self._add_headers)

    async def _add_headers(self, request: web.Request, response: web.StreamResponse) -> None:
        response.headers.add("Vary", "Origin")
        if self.allow(request):
            response.headers["Access-Control-Allow-Origin"] = request.headers["Origin"]
            response.headers["Access-Control-Expose-Headers"] = "*"


def _as_browsers_send_it(given: str) -> str:
    origin = given.lower().removesuffix("/")
    if origin != "*" and not _ORIGIN.fullmatch(origin):
        raise StartupError(
            f"--cors-origin {given!r} is not an origin. Give a scheme, a host and perhaps a port, as in "
            "https://app.example.com or http://localhost:5173, or give * alone."
        )
    return origin.removesuffix(_DEFAULT_PORTS.get(origin.partition(":")[0], ""))
