"""An HTTP client for a router's routes."""

import http.client
import ssl
from http import HTTPStatus
from typing import Any, TypeVar
from urllib.parse import urlsplit

import msgspec
from msgspec import Struct

from baton_shared.errors import StartupError

T = TypeVar("T")

_TIMEOUT_SECONDS = 10


class _Error(Struct):
    message: str


class _ErrorBody(Struct):
    error: _Error


class _Workers(Struct):
    workers: list[dict[str, Any]]


class RouterError(StartupError):
    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status  # None if there was no answer


def base_url(url: str) -> str:
    """A router's address, given either that or the base URL of an OpenAI client."""
    return url.rstrip("/").removesuffix("/v1")


class RouterClient:
    def __init__(self, url: str, key: str | None, tls: ssl.SSLContext | None = None) -> None:
        self.url = base_url(url)
        self._tls = tls
        self._headers = {"Content-Type": b"application/json"}
        if key:
            self._headers["Authorization"] = f"Bearer {key.strip()}".encode(errors="surrogateescape")

    def workers(self) -> list[dict[str, Any]]:
        return self._decode(self.ask("/admin/fleet"), _Workers).workers

    def names(self, state: str) -> set[str]:
        return {worker["name"] for worker in self.workers() if worker["state"] == state}

    def ask(self, path: str, body: Any = None, timeout: float | None = _TIMEOUT_SECONDS) -> bytes:
        """Sends a GET, or a POST if there is a body. Raises `RouterError` unless the status is 200."""
        try:
            status, answer = self._send(path, body and msgspec.json.encode(body), timeout)
        except (OSError, http.client.HTTPException) as error:
            reason = getattr(error, "strerror", None) or type(error).__name__
            raise RouterError(f"No router answers at {self.url}: {reason}. Give its address as --url.") from error
        except ValueError as error:
            raise RouterError("--url or --admin-key has a character that HTTP does not allow there.") from error
        if status != HTTPStatus.OK:
            raise RouterError(self._decode(answer, _ErrorBody).error.message, status)
        return answer

    def _send(self, path: str, body: bytes | None, timeout: float | None) -> tuple[int, bytes]:
        url = urlsplit(self.url + path)
        if url.scheme == "https":
            connection: http.client.HTTPConnection
            connection = http.client.HTTPSConnection(url.netloc, timeout=_TIMEOUT_SECONDS, context=self._tls)
        else:
            connection = http.client.HTTPConnection(url.netloc, timeout=_TIMEOUT_SECONDS)
        try:
            connection.request("POST" if body else "GET", url.path, body, self._headers)
            connection.sock.settimeout(timeout)
            response = connection.getresponse()
            return response.status, response.read()
        finally:
            connection.close()

    def _decode(self, answer: bytes, shape: type[T]) -> T:
        try:
            return msgspec.json.decode(answer, type=shape)
        except ValueError as error:
            raise RouterError(f"{self.url} does not answer as a router does. Give its address as --url.") from error
