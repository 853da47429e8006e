"""Lets members of different versions work together, without ever ignoring a field that one of them does not know.

A capability is the name of a message, such as "Start", or of a field in it, such as "Start.sampling.min_p". They are
derived from the structs in `messages.py`, so a new message or field needs no entry here. A new field must have a
default that means what older members do anyway, and its struct must omit defaults.
"""

from collections.abc import Iterator
from functools import cache, reduce
from operator import or_
from typing import Any, Generic, TypeVar, get_args

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import FieldInfo, replace

from baton_shared.wire.messages import Command, Heartbeat, Notice

T = TypeVar("T")
S = TypeVar("S", bound=Struct)

_fields = cache(msgspec.structs.fields)


def _nested_struct(field: FieldInfo) -> type[Struct] | None:
    """The struct that a field holds, whether or not it is optional."""
    options = (field.type, *get_args(field.type))
    return next((option for option in options if isinstance(option, type) and issubclass(option, Struct)), None)


def _names(struct: type[Struct], name: str) -> Iterator[str]:
    yield name
    for field in _fields(struct):
        path, nested = f"{name}.{field.encode_name}", _nested_struct(field)
        yield from _names(nested, path) if nested else [path]


def capability_of(message: type[Struct]) -> str:
    """The capability to read this kind of message."""
    return str(message.__struct_config__.tag)


CAPABILITIES = frozenset(
    name for message in get_args(Command | Heartbeat | Notice) for name in _names(message, capability_of(message))
)
REQUEST_CAPABILITIES = frozenset(name for name in CAPABILITIES if name.startswith("Start."))

# The first release states no capabilities. These are the fields of a request that its workers read.
_FIRST_FIELDS = {
    "Start": "request_id caller_id phase prompt outputs sampling root tenant priority renderer controls chat source "
    "is_retry",
    "Start.source": "url boot_id",
    "Start.sampling": "max_tokens seed num_choices temperature top_k top_p min_p repetition_penalty presence_penalty "
    "frequency_penalty logit_bias stop_token_ids min_tokens num_logprobs score_prompt grammar",
}
FIRST_CAPABILITIES = frozenset(f"{name}.{field}" for name, fields in _FIRST_FIELDS.items() for field in fields.split())


def _default(field: FieldInfo) -> object:
    return field.default if field.default_factory is msgspec.NODEFAULT else field.default_factory()


def needed_by(message: Struct, name: str = "") -> Iterator[str]:
    """The capabilities that it takes to read a message: one for each field that says more than its default."""
    name = name or capability_of(type(message))
    for field in _fields(type(message)):
        value, path = getattr(message, field.name), f"{name}.{field.encode_name}"
        if value != _default(field) or not message.__struct_config__.omit_defaults:
            yield path
            if isinstance(value, Struct):
                yield from needed_by(value, path)


def minimal(message: S) -> S:
    """An equal message that is encoded with only the fields that it needs.

    msgspec omits a value that is its field's default object, but not one that merely equals it, such as another 1.0.
    """
    changes = {}
    for field in _fields(type(message)):
        value, default = getattr(message, field.name), _default(field)
        changes[field.name] = default if value == default else minimal(value) if isinstance(value, Struct) else value
    return replace(message, **changes)


class StrictDecoder(Generic[T]):
    """Decodes a union of messages. It raises `msgspec.ValidationError` for a field that is unknown, at any depth."""

    def __init__(self, messages: Any) -> None:
        self._outlines = msgspec.msgpack.Decoder(reduce(or_, map(_outline, get_args(messages))))
        self._messages: msgspec.msgpack.Decoder[T] = msgspec.msgpack.Decoder(messages)

    def decode(self, body: bytes | memoryview) -> T:
        self._outlines.decode(body)
        return self._messages.decode(body)


def _outline(struct: type[Struct]) -> Any:
    """A struct that checks the names of the fields, and skips over their values."""
    fields = [
        (field.encode_name, _outline(nested) | None if (nested := _nested_struct(field)) else Raw, None)
        for field in _fields(struct)
    ]
    return msgspec.defstruct(struct.__name__, fields, tag=struct.__struct_config__.tag, forbid_unknown_fields=True)
