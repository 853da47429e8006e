"""Turns each field of a settings struct into a flag, a `BATON_*` variable, a line of help and a check."""

import argparse
import json
import math
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, TypeVar

import msgspec
from msgspec import Struct, inspect

from baton_deploy.cli.vllm_flags import advice_for_value
from baton_shared.errors import StartupError
from baton_shared.settings import Group

Settings = TypeVar("Settings", bound=Struct)

_BOUNDS = {"gt": "above", "ge": "at least", "lt": "below", "le": "at most", "multiple_of": "a multiple of"}


class Flag(Struct, frozen=True, kw_only=True):
    field: str
    group: Group
    description: str
    annotation: Any
    kind: inspect.Type  # the type of one value, without metadata, `| None` or the tuple of a repeatable flag
    repeatable: bool
    default: Any  # NODEFAULT for a required setting, which is given by position

    @property
    def required(self) -> bool:
        return self.default is msgspec.NODEFAULT

    @property
    def name(self) -> str:
        return self.field.upper() if self.required else "--" + self.field.replace("_", "-")

    @property
    def variable(self) -> str:
        return "BATON_" + self.field.upper()

    @property
    def expects(self) -> str:
        """The values that pass the check, in words."""
        match self.kind:
            case inspect.LiteralType(values=values):
                return "one of " + ", ".join(map(str, values))
            case inspect.BoolType():
                return "true or false"
            case inspect.DictType():
                return "a JSON object"
            case inspect.StrType(pattern=pattern) if pattern:
                return f"text that matches {pattern}"
            case inspect.IntType() | inspect.FloatType():
                limits = ((words, getattr(self.kind, bound)) for bound, words in _BOUNDS.items())
                noun = "a whole number" if isinstance(self.kind, inspect.IntType) else "a number"
                return ", ".join([noun, *(f"{words} {limit}" for words, limit in limits if limit is not None)])
        return "text"

    @property
    def default_text(self) -> str:
        return "" if self.required or not (self.default or type(self.default) in (int, float)) else _text(self.default)

    def parse(self, given: object, source: str) -> Any:
        """Converts and checks a value. An error names its `source` but never the value, which may be a key."""
        try:
            value = msgspec.convert(self._decode(given), self.annotation, strict=False)
        except (ValueError, RecursionError):
            advice = advice_for_value(self.name, given)
            raise StartupError(f"{source} must be {self.expects}. {advice}".rstrip()) from None
        for item in value if self.repeatable else [value]:
            if item == "":
                raise StartupError(f"{source} has an empty value. Give one, or leave it out.")
            if isinstance(item, float) and not math.isfinite(item):
                raise StartupError(f"{source} must be {self.expects}.")
        return value

    def _decode(self, given: object) -> Any:
        if not isinstance(given, str):
            return given
        if isinstance(self.kind, inspect.DictType) or (self.repeatable and given.startswith("[")):
            return msgspec.json.decode(given)
        return [item.strip() for item in given.split(",")] if self.repeatable else given


def flags_of(*structs: type[Struct]) -> list[Flag]:
    """A flag for each field. If two structs have a field of the same name, the first struct's is used."""
    flags: dict[str, Flag] = {}
    for struct in structs:
        for field in msgspec.structs.fields(struct):
            described = inspect.type_info(field.type)
            assert isinstance(described, inspect.Metadata) and described.extra_json_schema, "describe every setting"
            kind = _unwrap(described)
            flag = Flag(
                field=field.name,
                group=Group(described.extra_json_schema.get("title", Group.GENERAL)),
                description=described.extra_json_schema["description"],
                annotation=field.type,
                kind=_unwrap(kind.item_type) if isinstance(kind, inspect.VarTupleType) else kind,
                repeatable=isinstance(kind, inspect.VarTupleType),
                default=field.default if field.default_factory is msgspec.NODEFAULT else field.default_factory(),
            )
            flags.setdefault(field.name, flag)
    return list(flags.values())


def by_group(flags: Collection[Flag]) -> dict[Group, list[Flag]]:
    """The flags of each group that has any, with the groups in their declared order."""
    return {group: members for group in Group if (members := [flag for flag in flags if flag.group is group])}


def add_flags(parser: argparse.ArgumentParser, flags: Collection[Flag]) -> None:
    for group, members in by_group(flags).items():
        section = parser.add_argument_group(group.value)
        for flag in members:
            _add_flag(section.add_argument, flag)


def _add_flag(add_argument: Callable[..., object], flag: Flag) -> None:
    notes = ["repeatable" * flag.repeatable, flag.default_text and f"default {flag.default_text}", flag.variable]
    text = f"{flag.description} [{'; '.join(filter(None, notes))}]".replace("%", "%%")
    if flag.required:
        add_argument(flag.field, metavar=flag.name, nargs="?", help=text)
    elif isinstance(flag.kind, inspect.BoolType):
        add_argument(flag.name, action=argparse.BooleanOptionalAction, help=text)
    else:
        add_argument(flag.name, action="append" if flag.repeatable else "store", metavar=_metavar(flag), help=text)


def read_flags(
    flags: Iterable[Flag],
    arguments: argparse.Namespace,
    environment: Mapping[str, str],
    in_file: Mapping[str, tuple[Any, str]],
) -> dict[str, Any]:
    """The values that were given, by field. A flag overrides a non-empty variable, which overrides the file."""
    values = {}
    for flag in flags:
        if (given := getattr(arguments, flag.field)) is not None:
            values[flag.field] = flag.parse(given, flag.name)
        elif given := environment.get(flag.variable, "").strip():
            values[flag.field] = flag.parse(given, flag.variable)
        elif flag.field in in_file:
            values[flag.field] = flag.parse(*in_file[flag.field])
        elif flag.required:
            raise StartupError(f"Give {flag.name}, or set {flag.variable}. {flag.description}")
    return values


def make_settings(struct: type[Settings], values: Mapping[str, Any]) -> Settings:
    """Builds `struct` from `values`, and ignores the values for which it has no field."""
    try:
        return struct(**{field: values[field] for field in struct.__struct_fields__ if field in values})
    except ValueError as error:  # from a check across fields, in `__post_init__`
        raise StartupError(str(error)) from error


def as_variables(settings: Struct) -> dict[str, str]:
    """Variables that give a child process exactly these settings. An unset one is empty, so it is not inherited."""
    return {flag.variable: _text(getattr(settings, flag.field)) for flag in flags_of(type(settings))}


def _text(value: Any) -> str:
    if value is None:
        return ""
    return value if isinstance(value, str) else json.dumps(value)


def _metavar(flag: Flag) -> str:
    match flag.kind:
        case inspect.LiteralType(values=values):
            return "|".join(map(str, values))
        case inspect.IntType() | inspect.FloatType():
            return "N"
        case inspect.DictType():
            return "JSON"
    return flag.field.rpartition("_")[2].upper()


def _unwrap(kind: inspect.Type) -> inspect.Type:
    match kind:
        case inspect.Metadata(type=inner) | inspect.UnionType(types=(inner, inspect.NoneType())):
            return _unwrap(inner)
    return kind
