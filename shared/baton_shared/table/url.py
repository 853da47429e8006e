"""Reads the URL of `--redis`.

No error repeats any text from the URL. If a password has a character that is not escaped, its pieces turn up as the
host, the port, the path or an option's name.
"""

import re
from collections.abc import Callable
from typing import Annotated, Any, Literal
from urllib.parse import SplitResult, parse_qsl, unquote, urlsplit

import msgspec
from msgspec import Meta, Struct

from baton_shared.errors import StartupError

NO_CLUSTER = "Baton does not support Redis Cluster. Use a single primary, with Sentinel if it has to fail over."
SENTINEL_FORM = "redis+sentinel://HOST:PORT,HOST:PORT/NAME"

_SCHEMES = ("redis", "rediss", "redis+sentinel", "rediss+sentinel", "unix")
_MALFORMED = "--redis is not a valid URL. Percent-encode any of / ? # @ & [ ] in a password."
_FLAGS = dict.fromkeys(("1", "t", "true", "y", "yes"), True) | dict.fromkeys(("0", "f", "false", "n", "no"), False)


def _flag(text: str) -> bool:
    return _FLAGS[text.lower()]


def _as(kind: Any) -> Callable[[str], Any]:
    return lambda text: msgspec.convert(text, kind, strict=False)


_COUNT = (_as(Annotated[int, Meta(ge=0)]), "a whole number")
_POSITIVE_COUNT = (_as(Annotated[int, Meta(ge=1)]), "a whole number, at least 1")
_SECONDS = (_as(Annotated[float, Meta(gt=0, le=86_400)]), "a positive number of seconds")
_FLAG = (_flag, "true or false")
_TEXT = (str, "text")

# Each option's parser, and what it takes. Apart from the `sentinel_` ones, they have redis-py's names and meanings.
_OPTIONS: dict[str, tuple[Callable[[str], Any], str]] = {
    "db": _COUNT,
    "username": _TEXT,
    "password": _TEXT,
    "client_name": (_as(Annotated[str, Meta(pattern=r"^[!-~]+\Z")]), "ASCII text without spaces"),
    "protocol": (_as(Literal[2, 3]), "2 or 3"),
    "max_connections": _POSITIVE_COUNT,
    "timeout": _SECONDS,
    # A router's read of the table's changes waits for up to a second.
    "socket_timeout": (_as(Annotated[float, Meta(gt=1, le=86_400)]), "a number of seconds above 1"),
    "socket_connect_timeout": _SECONDS,
    "socket_keepalive": _FLAG,
    "socket_read_size": _POSITIVE_COUNT,
    "retry_on_timeout": _FLAG,
    "health_check_interval": _COUNT,
    "ssl": _FLAG,
    "ssl_ca_certs": _TEXT,
    "ssl_ca_data": _TEXT,
    "ssl_ca_path": _TEXT,
    "ssl_certfile": _TEXT,
    "ssl_keyfile": _TEXT,
    "ssl_password": _TEXT,
    "ssl_cert_reqs": (_as(Literal["none", "optional", "required"]), "none, optional or required"),
    "ssl_check_hostname": _FLAG,
    "ssl_ciphers": _TEXT,
    "ssl_min_version": _COUNT,
    "sentinel_username": _TEXT,
    "sentinel_password": _TEXT,
}


class Sentinels(Struct, frozen=True):
    addresses: list[tuple[str, int]]
    primary_name: str
    credentials: dict[str, str]


class RedisUrl(Struct, frozen=True):
    options: dict[str, Any]  # For redis-py's pool. They include `host` and `port`, or `path`, unless Sentinels do.
    has_tls: bool
    sentinels: Sentinels | None = None


def parse_url(text: str) -> RedisUrl:
    try:
        return _parse(urlsplit(text))
    except ValueError:
        raise StartupError(_MALFORMED) from None


def _parse(url: SplitResult) -> RedisUrl:
    if "cluster" in url.scheme:
        raise StartupError(NO_CLUSTER)
    if url.scheme not in _SCHEMES:
        raise StartupError("--redis takes a redis://, rediss://, redis+sentinel://, rediss+sentinel:// or unix:// URL.")
    if url.fragment:
        raise StartupError(_MALFORMED)
    options = _read_options(url.query)
    options |= {name: unquote(text) for name, text in (("username", url.username), ("password", url.password)) if text}
    has_tls = _take_tls(url.scheme, options)
    if url.scheme.endswith("+sentinel"):
        name, _, database = url.path.removeprefix("/").partition("/")
        sentinels = _take_sentinels(url.netloc, unquote(name), options)
        return RedisUrl(_database(database) | options, has_tls, sentinels)
    if any(name.startswith("sentinel_") for name in options):
        raise StartupError(f"The sentinel_ options of --redis need a URL of the form {SENTINEL_FORM}.")
    if url.scheme == "unix":
        if has_tls or "socket_keepalive" in options:
            raise StartupError("A unix:// URL in --redis takes neither ssl nor socket_keepalive.")
        return RedisUrl(options | {"path": unquote(url.path)}, has_tls)
    host, port = _address(url.netloc, default_port=6379)
    return RedisUrl(_database(url.path) | options | {"host": host, "port": port}, has_tls)


def _read_options(query: str) -> dict[str, Any]:
    options = {}
    for number, (name, text) in enumerate(parse_qsl(query), start=1):
        if name not in _OPTIONS:
            raise StartupError(f"Option {number} in the URL of --redis is not one of these: {', '.join(_OPTIONS)}.")
        parse, description = _OPTIONS[name]
        try:
            options[name] = parse(text)
        except (KeyError, msgspec.ValidationError):
            raise StartupError(f"In the URL of --redis, {name} takes {description}.") from None
    # redis-py speaks version 3 by default, but naming it also changes the Python types of the replies.
    if options.get("protocol") == 3:
        del options["protocol"]
    return options


def _take_tls(scheme: str, options: dict[str, Any]) -> bool:
    has_tls: bool = options.pop("ssl", scheme.startswith("rediss"))
    if not has_tls and scheme.startswith("rediss"):
        raise StartupError("The scheme of --redis asks for TLS, and its ssl=false forbids it. Remove one of them.")
    if not has_tls and any(name.startswith("ssl_") for name in options):
        raise StartupError("The ssl_ options of --redis need rediss:// or ssl=true.")
    return has_tls


def _take_sentinels(netloc: str, primary_name: str, options: dict[str, Any]) -> Sentinels:
    if not primary_name:
        raise StartupError(f"--redis lacks the name under which Sentinel knows the primary: {SENTINEL_FORM}.")
    addresses = [_address(part, default_port=26379) for part in netloc.rpartition("@")[2].split(",")]
    names = [name for name in options if name.startswith("sentinel_")]
    return Sentinels(addresses, primary_name, {name.removeprefix("sentinel_"): options.pop(name) for name in names})


def _address(netloc: str, default_port: int) -> tuple[str, int]:
    address = urlsplit(f"//{netloc}")
    return unquote(address.hostname or "localhost"), address.port or default_port


def _database(path: str) -> dict[str, int]:
    if not (match := re.fullmatch(r"/*([0-9]*)/*", path)):
        raise StartupError("The path in --redis must end in a database's number. Percent-encode any / in a password.")
    return {"db": int(match[1] or 0)}
