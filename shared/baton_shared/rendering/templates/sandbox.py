"""The Jinja environment that chat templates are written for: transformers' options, tags, filters and functions.

This is the only module that depends on jinja2's internals: how `Namespace` stores its attributes, which attributes the
sandbox allows, and the type of a template's globals.
"""

import io
import json
import marshal
from collections.abc import MutableMapping
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

_LARGE_BYTES = 2**19
_MARSHAL_VERSION = 2  # Later versions are slower, because they look for objects that occur twice.


class _GenerationTag(Extension):
    """`{% generation %}` tells a trainer what the assistant wrote. In a prompt it is only a scope."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which no model was trained on."""
    encoder = json.JSONEncoder(
        ensure_ascii=ensure_ascii, check_circular=False, indent=indent, separators=separators, sort_keys=sort_keys
    )
    if not _is_large(value):
        return encoder.encode(value)
    # `encode` is one call into C, which holds the GIL to its end. This is slower, but lets the event loop run.
    text = io.StringIO()
    text.writelines(encoder.iterencode(value))
    return text.getvalue()


def _is_large(value: Any) -> bool:
    """`marshal` measures a value in a small part of the time that `json` takes to write it."""
    try:
        return len(marshal.dumps(value, _MARSHAL_VERSION)) > _LARGE_BYTES
    except ValueError:  # It holds one of Jinja's own types.
        return False


class _Namespace(Namespace):
    """A faster `namespace()` that stores plain attributes.

    It refuses names that start with an underscore, because Python gives some of those a meaning.
    """

    __getattribute__ = object.__getattribute__

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        for name, value in dict(*args, **kwargs).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if name.startswith("_"):
            raise SecurityError(f"A namespace cannot have the attribute {name!r}.")
        self.__dict__[name] = value

    def __repr__(self) -> str:
        return f"<Namespace {self.__dict__!r}>"


class _Dict:
    """Replaces Jinja's `dict()`. With the real type, `dict.update(message, ...)` could change a caller's data."""

    fromkeys = dict.fromkeys

    def __call__(self, /, *args: Any, **kwargs: Any) -> dict[Any, Any]:
        return dict(*args, **kwargs)


def _public(kind: type) -> frozenset[str]:
    return frozenset(name for name in dir(kind) if not name.startswith("_"))


_DICT_ATTRIBUTES = frozenset(dir(dict))
# Attributes that the sandbox would allow anyway, so that its checks can be skipped. `format` is left to the sandbox,
# which substitutes its own, because the real one can reach any attribute.
_HARMLESS = {
    str: _public(str) - {"format", "format_map"},
    dict: frozenset({"get", "items", "keys", "values"}),
    LoopContext: _public(LoopContext),
}


class Sandbox(ImmutableSandboxedEnvironment):
    def __init__(self) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols])
        self.filters["tojson"] = _to_json
        self.globals.update(raise_exception=_raise_exception, namespace=_Namespace, dict=_Dict())

    def make_globals(self, d: MutableMapping[str, Any] | None) -> dict[str, Any]:
        """Return a plain dict. Jinja's default is a ChainMap, which is slow to copy, and every render copies it."""
        return {**self.globals, **(d or {})}

    def getattr(self, obj: Any, attribute: str) -> Any:
        """Answer the common look-ups at once. The sandbox's general checks are most of a template's running time."""
        kind = type(obj)
        if kind is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if kind is _Namespace and attribute in obj.__dict__:
            return obj.__dict__[attribute]
        if attribute in _HARMLESS.get(kind, ()):
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)


SANDBOX = Sandbox()
