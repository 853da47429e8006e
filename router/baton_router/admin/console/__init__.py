"""The web console at `/`.

Its files hold no data, so they are served without a key. The page gets its data from the router as any client does.
"""

from functools import partial
from pathlib import Path

from aiohttp import web

_FOLDER = Path(__file__).parent
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"  # so no script can turn text into markup
)
_HEADERS = {"Content-Security-Policy": _POLICY, "X-Content-Type-Options": "nosniff", "Cache-Control": "no-cache"}


def routes() -> list[web.RouteDef]:
    return [
        web.get(
            "/" if path.name == "index.html" else f"/console/{path.name}",
            partial(_send, path.read_bytes(), _TYPES[path.suffix]),
        )
        for path in sorted(_FOLDER.iterdir())
        if path.suffix in _TYPES
    ]


async def _send(body: bytes, content_type: str, request: web.Request) -> web.Response:
    return web.Response(body=body, content_type=content_type, charset="utf-8", headers=_HEADERS)
