"""The port, client and example request for a router that this process starts."""

import json
import shlex
import socket
import ssl
from http import HTTPStatus
from typing import Any

from baton_deploy.client.router_client import RouterClient, RouterError
from baton_router.settings import RouterSettings
from baton_shared.errors import StartupError

_LOOPBACK_OF_WILDCARD = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def claim_port(settings: RouterSettings) -> int:
    """Checks that the router's port is free, and returns it. Otherwise a key might be sent to some other server."""
    with listen(settings) as listener:
        return int(listener.getsockname()[1])


def listen(settings: RouterSettings) -> socket.socket:
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        return socket.create_server((settings.host, settings.port), family=family)
    except OSError as error:
        reason = str(error.strerror).partition(" (")[0]
        raise StartupError(
            f"Cannot listen on {settings.host} port {settings.port}: {reason}. Choose another --port or --host."
        ) from error


def client_of(settings: RouterSettings, key: str | None) -> RouterClient:
    host = _LOOPBACK_OF_WILDCARD.get(settings.host, settings.host)
    address = f"[{host}]:{settings.port}" if ":" in host else f"{host}:{settings.port}"
    # The certificate is not checked, because it names the public host and not this address.
    # That is safe, since the server is our own child on this machine.
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
    return RouterClient(f"{'https' if settings.tls_cert else 'http'}://{address}", key, tls)


def curl_line(settings: RouterSettings) -> str:
    """An example request for this fleet: a chat, or a plain completion if the model has no chat template."""
    names = [name for name in settings.served_model_name if name != "*"]
    model, key = next(iter(names), settings.model), next(iter(settings.api_key), None)
    router, route = client_of(settings, key), "chat/completions"
    body: dict[str, Any] = {"model": model, "messages": [{"role": "user", "content": "Where is Paris?"}]}
    try:
        router.ask("/tokenize", body)
    except RouterError as error:
        if error.status == HTTPStatus.BAD_REQUEST:
            route, body = "completions", {"model": model, "prompt": "Paris is"}
    headers = ["-H", "Content-Type: application/json"]
    line = shlex.join(["curl", f"{router.url}/v1/{route}", *headers, "-d", json.dumps(body | {"max_tokens": 32})])
    return line + (' -H "Authorization: Bearer $BATON_API_KEY"' if key or settings.api_keys_file else "")
