"""The router of a one-host fleet, seen from outside."""

import http.client
import json
import shlex
import socket
import ssl
from collections.abc import Collection
from http import HTTPStatus
from typing import Any

from baton_router.settings import RouterSettings
from baton_shared.errors import StartupError

_TIMEOUT_SECONDS = 10
_LOOPBACK_OF_WILDCARD = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def claim_port(settings: RouterSettings) -> int:
    """The router's port, once it is seen to be free: otherwise a stranger's server would be asked, with a key."""
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        with socket.create_server((settings.host, settings.port), family=family) as listener:
            return int(listener.getsockname()[1])
    except OSError as error:
        reason = str(error.strerror).partition(" (")[0]
        raise StartupError(
            f"Cannot listen on {settings.host} port {settings.port}: {reason}. Choose another --port or --host."
        ) from error


class RouterClient:
    def __init__(self, settings: RouterSettings) -> None:
        self._settings = settings
        host = _LOOPBACK_OF_WILDCARD.get(settings.host, settings.host)
        self._address = f"[{host}]:{settings.port}" if ":" in host else f"{host}:{settings.port}"
        self.url = f"{'https' if settings.tls_cert else 'http'}://{self._address}"

    def is_ready(self, worker_names: Collection[str]) -> bool:
        """Whether a request could be served, by every one of these workers."""
        if self._ask("/ready")[0] != HTTPStatus.OK:
            return False
        status, fleet = self._ask("/admin/fleet", self._settings.admin_key)
        if status != HTTPStatus.OK:
            return False
        ready = {worker["name"] for worker in json.loads(fleet)["workers"] if worker["state"] == "ready"}
        return ready.issuperset(worker_names)

    def curl_line(self) -> str:
        """A request that this fleet answers: a chat, unless its model has no template for one."""
        names = [name for name in self._settings.served_model_name if name != "*"]
        model, key = next(iter(names), self._settings.model), next(iter(self._settings.api_key), None)
        body: dict[str, Any] = {"model": model, "messages": [{"role": "user", "content": "Where is Paris?"}]}
        route = "chat/completions"
        if self._ask("/tokenize", key, body)[0] == HTTPStatus.BAD_REQUEST:
            route, body = "completions", {"model": model, "prompt": "Paris is"}
        headers = ["-H", "Content-Type: application/json"]
        line = shlex.join(["curl", f"{self.url}/v1/{route}", *headers, "-d", json.dumps(body | {"max_tokens": 32})])
        needs_key = key or self._settings.api_keys_file
        return line + (' -H "Authorization: Bearer $BATON_API_KEY"' if needs_key else "")

    def _ask(self, path: str, key: str | None = None, body: Any = None) -> tuple[int | None, bytes]:
        """The status, or None while the router does not listen, and the body."""
        connection = self._connect()
        headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})
        try:
            connection.request("POST" if body else "GET", path, body and json.dumps(body), headers)
            response = connection.getresponse()
            return response.status, response.read()
        except (OSError, http.client.HTTPException):
            return None, b""
        finally:
            connection.close()

    def _connect(self) -> http.client.HTTPConnection:
        if not self._settings.tls_cert:
            return http.client.HTTPConnection(self._address, timeout=_TIMEOUT_SECONDS)
        # The certificate names the public host, not this address. The peer is our own child, on this machine.
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
        return http.client.HTTPSConnection(self._address, timeout=_TIMEOUT_SECONDS, context=tls)
