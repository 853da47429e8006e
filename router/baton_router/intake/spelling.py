"""Refuses a field that is a misspelling of a known one, such as `Content` or `maxTokens`.

A body may have fields that Baton does not know, because clients add their own. But a misspelt field was meant to take
effect, and ignoring it would change the answer in silence. This looks at the body's own fields, and at those of the
objects in its lists, such as messages.
"""

import functools
from collections.abc import Set
from types import GenericAlias
from typing import Any

import msgspec
from msgspec import Raw, inspect

from baton_shared.errors import RequestError

_MAX_NAME_LENGTH = 64

_decode_object = msgspec.json.Decoder(dict[str, Raw]).decode
_decode_list = msgspec.json.Decoder(list[dict[str, Raw]]).decode


class _Names:
    """The names of one struct's fields."""

    def __init__(self, struct: inspect.StructType) -> None:
        self._known = frozenset(field.encode_name for field in struct.fields)
        self._by_letters = {_letters(name): name for name in self._known}

    def outline(self, types: dict[str, Any]) -> Any:
        """A struct that takes only these names. It skips over the values, except for those that `types` names."""
        names = {f"field_{index}": name for index, name in enumerate(self._known)}
        fields = [(field, types.get(name, Raw), None) for field, name in names.items()]
        return msgspec.defstruct("Outline", fields, rename=names, forbid_unknown_fields=True, gc=False)

    def check(self, names: Set[str], within: str) -> None:
        for name in names - self._known:
            meant = self._by_letters.get(_letters(name)) if len(name) <= _MAX_NAME_LENGTH else None
            if meant and meant not in names:
                raise RequestError(f"{within}{name} is not a field. Did you mean {meant!r}?", param=within + name)


def check_spelling(data: bytes, schema: type) -> None:
    """`data` must be JSON that has been decoded as `schema`."""
    own_names, lists = _names_in(schema)
    if own_names is None or _has_only_known_names(data, schema):
        return
    fields = _decode_object(data)
    own_names.check(fields.keys(), "")
    for key, names in lists.items():
        if key in fields and memoryview(fields[key])[0] == ord("["):
            for index, item in enumerate(_decode_list(fields[key])):
                names.check(item.keys(), f"{key}[{index}].")


def _has_only_known_names(data: bytes, schema: type) -> bool:
    """Most bodies do, and msgspec finds that out in one pass, with no Python code for each message."""
    try:
        _outline_decoder(schema).decode(data)
    except msgspec.ValidationError:
        return False
    return True


@functools.cache
def _outline_decoder(schema: type) -> msgspec.json.Decoder[Any]:
    own_names, lists = _names_in(schema)
    assert own_names
    types = {key: GenericAlias(list, names.outline({})) | str | None for key, names in lists.items()}
    return msgspec.json.Decoder(own_names.outline(types))


@functools.cache
def _names_in(schema: type) -> tuple[_Names | None, dict[str, _Names]]:
    """The names of a body's fields, and for each field that may be a list of structs, the names of theirs."""
    struct = inspect.type_info(schema)
    if not isinstance(struct, inspect.StructType):
        return None, {}
    return _Names(struct), {
        field.encode_name: _Names(kind.item_type)
        for field in struct.fields
        for kind in (field.type.types if isinstance(field.type, inspect.UnionType) else [field.type])
        if isinstance(kind, inspect.ListType) and isinstance(kind.item_type, inspect.StructType)
    }


def _letters(name: str) -> str:
    """What is left of a name if case, separators and the order of its letters are set aside."""
    return "".join(sorted(filter(str.isalnum, name.lower())))
