"""Rewrites tool definitions for a template that prints only part of JSON Schema, so that the model sees every field.

Most templates dump a tool's schema as JSON, and get it unchanged. Others, such as Gemma 4's and gpt-oss's, walk through
it and know only plain types. For those, references and unions are rewritten as plain types where that is possible.
What the template would still leave out is added to a description, as JSON. Only the prompt is affected: a call is
always constrained and parsed by the caller's own schema.
"""

import json
from collections.abc import Iterator
from functools import reduce
from typing import Any
from urllib.parse import unquote

from baton_shared.errors import RequestError
from baton_shared.rendering.templates.tool_dialect import SHAPES, ToolDialect

Schema = dict[str, Any]

# References can multiply a schema's size without bound. Past this factor, a tool's schema is shown as JSON instead.
_MAX_GROWTH = 8
_DEFINITIONS = ("$defs", "definitions")
_UNIONS = ("anyOf", "oneOf")
_SCALAR_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number"}
_FLAT_OBJECT_KEYS = frozenset({"type", "title", "description", "properties", "required", "additionalProperties"})
_FLAT_SCALAR_KEYS = frozenset({"type", "title", "description", "default"})


class _TooLargeError(Exception):
    pass


def fit_tools(tools: list[dict[str, Any]], dialect: ToolDialect) -> list[dict[str, Any]]:
    """Return the tools in a form that the template prints in full. The caller's objects are not changed."""
    if dialect.takes_any_tool:
        return tools
    try:
        return [
            tool | {"function": _fit_function(tool["function"], dialect)}
            if isinstance(tool.get("function"), dict)
            else tool
            for tool in tools
        ]
    except (AttributeError, TypeError, RecursionError) as error:  # a keyword's value is of the wrong type
        raise RequestError(f"A tool's parameters are not a valid JSON Schema: {error}.", param="tools") from error


def _fit_function(function: dict[str, Any], dialect: ToolDialect) -> dict[str, Any]:
    function = dict(function)
    if dialect.needs_description and not function.get("description"):
        function["description"] = ""
    if dialect.needs_parameters:
        function["parameters"] = function.get("parameters") or {"type": "object"}
        function["parameters"] = function["parameters"] | {"properties": function["parameters"].get("properties", {})}
    if not dialect.hidden_shapes or not (original := function.get("parameters")) or _is_flat(original):
        return function
    try:
        plain = _Simplifier(original, dialect).simplify(original, inside=("#",))
    except _TooLargeError:
        return _with_note(function, original) | {"parameters": {"type": "object", "properties": {}}}
    if plain.keys() & _UNIONS or isinstance(plain.get("additionalProperties"), dict):
        function = _with_note(function, plain)
    properties = {
        name: schema if dialect.hidden_shapes.isdisjoint(_shapes(schema)) else _with_note(schema, schema)
        for name, schema in plain.get("properties", {}).items()
    }
    return function | {"parameters": plain | {"properties": properties}}


def _is_flat(parameters: Schema) -> bool:
    """Whether a tool has only parameters of plain scalar types, as most do. Every template prints those."""
    return (
        parameters.keys() <= _FLAT_OBJECT_KEYS
        and not parameters.get("additionalProperties")
        and all(
            isinstance(schema, dict)
            and schema.keys() <= _FLAT_SCALAR_KEYS
            and schema.get("type") in _SCALAR_TYPES.values()
            for schema in (parameters.get("properties") or {}).values()
        )
    )


def _with_note(described: dict[str, Any], schema: Schema) -> dict[str, Any]:
    shown = {key: value for key, value in schema.items() if key != "description"}
    note = f"JSON Schema: {json.dumps(shown, ensure_ascii=False)}"
    return described | {"description": f"{described.get('description') or ''} {note}".lstrip()}


def _shapes(schema: Schema) -> Iterator[str]:
    """Those of `SHAPES` that a simplified schema uses, at any depth."""
    yield from (key for key in schema.keys() & SHAPES if schema[key] and schema[key] is not True and key != "items")
    if "enum" in schema and schema.get("type") != "string":
        yield "enum of other types"
    if (items := schema.get("items")) and any(_shapes(items)):
        yield "items"
    for key in ("items", "additionalProperties"):
        if isinstance(schema.get(key), dict):
            yield from _shapes(schema[key])
    for key in (*_UNIONS, "prefixItems"):
        for child in schema.get(key, ()):
            yield from _shapes(child)
    for child in schema.get("properties", {}).values():
        yield from _shapes(child)


class _Simplifier:
    """Rewrites one tool's schema without references, and with as few unions as possible."""

    def __init__(self, root: Schema, dialect: ToolDialect) -> None:
        self._root = root
        self._dialect = dialect
        self._num_spare_chars = _MAX_GROWTH * len(repr(root))

    def simplify(self, schema: Any, inside: tuple[str, ...]) -> Schema:
        """`inside` are the references that are being expanded around `schema`."""
        if not isinstance(schema, dict):
            return {}  # `true`, which allows anything
        # Some clients write null for every keyword that they do not use.
        schema = {key: value for key, value in schema.items() if value is not None or key in ("default", "const")}
        plain = {key: value for key, value in schema.items() if key not in (*_DEFINITIONS, "$ref", "allOf")}
        if isinstance(plain.get("items"), list):  # a tuple in draft 7, which zod writes
            plain["prefixItems"] = plain.pop("items")
        for key, value in plain.items():
            if key == "properties":
                plain[key] = {name: self.simplify(child, inside) for name, child in value.items()}
            elif key in (*_UNIONS, "prefixItems"):
                plain[key] = [self.simplify(child, inside) for child in value]
            elif key == "items" or (key == "additionalProperties" and isinstance(value, dict)):
                plain[key] = self.simplify(value, inside)
        bases = [self._expand(schema["$ref"], inside)] if "$ref" in schema else []
        bases += [self.simplify(child, inside) for child in schema.get("allOf", ())]
        plain = _with_plain_type(reduce(_intersect, [*bases, _without_union(plain)]))
        has_choices = "enum" in plain or "oneOf" in plain
        if self._dialect.needs_text_defaults and has_choices and not isinstance(plain.get("default", ""), str):
            plain["default"] = json.dumps(plain["default"])
        return plain

    def _expand(self, reference: str, inside: tuple[str, ...]) -> Schema:
        document, *path = (unquote(step).replace("~1", "/").replace("~0", "~") for step in reference.split("/"))
        if reference in inside:
            return {"type": "object", "description": f"Recursive: another {path[-1] if path else 'parameters object'}."}
        target: Any = self._root if document == "#" else None
        try:
            for step in path:
                target = target[int(step) if isinstance(target, list) else step]
        except (LookupError, TypeError, ValueError):
            target = None
        if target is None:
            return {"description": f"See {reference}."}
        self._num_spare_chars -= len(repr(target))
        if self._num_spare_chars < 0:
            raise _TooLargeError
        return self.simplify(target, (*inside, reference))


def _intersect(base: Schema, schema: Schema) -> Schema:
    """A schema with the fields of both. For any other keyword, `schema` wins."""
    both = base | schema
    if "properties" in base and "properties" in schema:
        both["properties"] = base["properties"] | schema["properties"]
    if "required" in base and "required" in schema:
        both["required"] = list(dict.fromkeys([*base["required"], *schema["required"]]))
    return both


def _without_union(schema: Schema) -> Schema:
    """Rewrite `X | None` as a nullable X, and a union of constants or of bare types as an enum or a list of types."""
    key = next((key for key in _UNIONS if key in schema), None)
    if key is None:
        return schema
    rest = {name: value for name, value in schema.items() if name != key}
    branches = [branch for branch in schema[key] if branch.get("type") != "null"]
    if len(branches) < len(schema[key]):
        rest["nullable"] = True
    if len(branches) <= 1:
        return reduce(_intersect, [*branches, rest])
    if all(branch.keys() <= {"type", "enum"} and "enum" in branch for branch in branches):
        return {"enum": [value for branch in branches for value in branch["enum"]]} | rest
    if all(branch.keys() == {"type"} and isinstance(branch["type"], str) for branch in branches):
        return {"type": [branch["type"] for branch in branches]} | rest
    return rest | {key: branches}


def _with_plain_type(schema: Schema) -> Schema:
    """Write a constant as an enum and a null type as `nullable`, and state a type that is only implied."""
    if "const" in schema:
        schema["enum"] = [schema.pop("const")]
    if isinstance(types := schema.get("type"), list) and (others := [each for each in types if each != "null"]):
        schema["type"] = others if len(others) > 1 else others[0]
        if "null" in types:
            schema["nullable"] = True
    if None in schema.get("enum", ()):
        schema |= {"enum": [value for value in schema["enum"] if value is not None], "nullable": True}
    if "type" not in schema:
        implied = {_SCALAR_TYPES.get(type(value)) for value in schema.get("enum", ())}
        if "properties" in schema:
            schema["type"] = "object"
        elif len(implied) == 1 and None not in implied:
            schema["type"] = implied.pop()
    if schema.get("type") == "object":
        schema.setdefault("properties", {})  # or else Gemma 4's template prints the other keywords as fields
    return schema
