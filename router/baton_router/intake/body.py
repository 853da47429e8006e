"""Reads a JSON body into its typed form and enforces the limits on its size. Errors name the field that is wrong."""

import asyncio
import codecs
import functools
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, ClassVar, TypeVar, cast

import msgspec
from aiohttp import web

from baton_router.intake.spelling import check_spelling
from baton_router.intake.threads import call_with_break
from baton_shared.errors import RequestError

T = TypeVar("T")

MAX_NESTING = 64

# Decoding makes a Python object for each value, and holds the GIL until it is done. So the size in bytes is not enough
# of a limit. Each row has the characters that stand for one such thing, the most that there may be, and their name.
MAX_COUNTS = ((b"[{", 250_000, "arrays and objects"), (b":", 160_000, "keys"), (b",", 1_100_000, "values"))
MAX_STRINGS = 500_000  # A string costs more than another value.

_ONE_KIND_OF_BRACKET = bytes.maketrans(b"{}", b"[]")
_SLICE_BYTES = 2**18  # a large body is scanned in slices, so that other threads get the GIL in between
_THREADED_JOIN_BYTES = 2**20  # from this size on, joining bytes releases the GIL
_JOINER = ThreadPoolExecutor(1, "join")  # more threads would compete with the event loop for cores
_FAULT = re.compile(r"(?P<what>.*?)(?: - at (?:`key` in )?`\$\.?(?P<path>[^`]*)`)?", re.DOTALL)
_MISSING = re.compile(r"Object missing required field `(.*)`")


class Unsupported:
    """The type of a field that would change the answer, but that Baton does not implement.

    A request that sets such a field is refused, unless the value is empty or false.
    """

    advice: ClassVar[str] = "Remove it"


async def receive(http: web.Request) -> bytes:
    """Read the body's bytes, and refuse a body that is too large or that does not match its headers."""
    limit = http.client_max_size
    if (http.content_length or 0) > limit:
        raise _too_large(limit)
    # aiohttp's own `read` would take in megabytes in one turn of the event loop, and then copy the whole body there.
    pieces, num_bytes = [], 0
    try:
        while piece := await http.content.readany():
            pieces.append(piece)
            num_bytes += len(piece)
            if num_bytes > limit:
                raise _too_large(limit)
    except web.RequestPayloadError as error:
        raise RequestError("The request body does not match its Content-Encoding or its length.") from error
    if num_bytes <= _THREADED_JOIN_BYTES:
        return b"".join(pieces)
    return await asyncio.get_running_loop().run_in_executor(_JOINER, b"".join, pieces)


def decode(data: bytes, schema: type[T]) -> T:
    data = data.removeprefix(codecs.BOM_UTF8)
    _check_counts(data)
    try:
        body = call_with_break(_decoder(cast(type, schema)).decode, data)
        call_with_break(lambda data: check_spelling(data, cast(type, schema)), data)
    except msgspec.ValidationError as error:
        raise _invalid(error) from error
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise RequestError(f"The request body is not valid JSON in UTF-8: {error}.") from error
    except RecursionError as error:
        raise _too_deep() from error
    if _nests_too_deep(data):
        raise _too_deep()
    return cast(T, body)


def convert(value: object, schema: type[T], param: str) -> T:
    """Convert a part of a body whose type depends on other fields. `param` is the part's path, for errors."""
    try:
        return msgspec.convert(value, schema, dec_hook=_refuse_if_set)
    except msgspec.ValidationError as error:
        raise _invalid(error, param) from error


@functools.cache
def _decoder(schema: type) -> msgspec.json.Decoder[Any]:
    return msgspec.json.Decoder(schema, dec_hook=_refuse_if_set)


def _refuse_if_set(kind: type[Unsupported], value: object) -> Unsupported:
    if value:
        raise ValueError(f"Baton does not support this field. {kind.advice}")
    return kind()


def _invalid(error: msgspec.ValidationError, within: str = "") -> RequestError:
    """Turn msgspec's error into one whose `param` is the path of the wrong field."""
    what, path = cast(re.Match[str], _FAULT.fullmatch(str(error))).groups()
    missing = _MISSING.fullmatch(what)
    param = ".".join(filter(None, (within, path, missing and missing[1]))).replace(".[", "[")
    return RequestError(f"{param or 'The request body'}: {what[:200]}.", param=param or None)


def _check_counts(data: bytes) -> None:
    for marks, limit, what in MAX_COUNTS:
        if len(data) > limit and _count(data, marks) > limit and len(_outside_strings(data, marks)) > limit:
            raise RequestError(f"The request body has more than {limit} {what}. Send less.", status=413)
    if len(data) > MAX_STRINGS and sum(text.count(b'"') for text in _without_escapes(data)) > 2 * MAX_STRINGS:
        raise RequestError(f"The request body has more than {MAX_STRINGS} strings. Send less.", status=413)


def _nests_too_deep(data: bytes) -> bool:
    """Whether `data`, which must be valid JSON, nests more than `MAX_NESTING` levels deep.

    This works on the bytes, which is many times faster than walking the decoded objects.
    """
    if _count(data, b"[{") <= MAX_NESTING:
        return False
    brackets = _outside_strings(data, b"[]{}").translate(_ONE_KIND_OF_BRACKET)
    for _ in range(MAX_NESTING):
        brackets = brackets.replace(b"[]", b"")  # removes the innermost level
    return bool(brackets)


def _count(data: bytes, marks: bytes) -> int:
    """How many of the characters in `data` are among `marks`, inside strings or not."""
    others = _all_but(marks)
    return sum(len(data[at : at + _SLICE_BYTES].translate(None, others)) for at in range(0, len(data), _SLICE_BYTES))


def _without_escapes(data: bytes) -> Iterator[bytes]:
    """The JSON text in slices, in which every quote that is left begins or ends a string."""
    escape = b""
    for at in range(0, len(data), _SLICE_BYTES):
        text = escape + data[at : at + _SLICE_BYTES]
        if b'\\"' in text or text.endswith(b"\\"):
            text = text.replace(b"\\\\", b"").replace(b'\\"', b"")
        escape = b"\\" if text.endswith(b"\\") else b""  # it escapes the next slice's first character
        yield text


def _outside_strings(data: bytes, marks: bytes) -> bytes:
    """The characters of the JSON text `data` that are among `marks` and are not inside a string."""
    found, is_inside = [], False
    for text in _without_escapes(data):
        # Pairs of adjacent quotes can be dropped first: they enclose no mark, and dropping both leaves every other mark
        # inside or outside a string as before.
        pieces = text.translate(None, _all_but(marks + b'"')).replace(b'""', b"").split(b'"')
        found.append(b"".join(pieces[is_inside::2]))
        is_inside ^= len(pieces) % 2 == 0
    return b"".join(found)


@functools.cache
def _all_but(characters: bytes) -> bytes:
    return bytes(set(range(256)) - set(characters))


def _too_large(limit: int) -> RequestError:
    return RequestError(
        f"The request body is larger than {limit} bytes. Send less, or raise the router's --max-body-bytes.", status=413
    )


def _too_deep() -> RequestError:
    return RequestError(f"The request body nests more than {MAX_NESTING} levels deep. Flatten it.")
