"""A tool's schema as a grammar, for the families that do not write arguments as a JSON object.

Whatever a family does write in JSON is left to llguidance. This file covers the rest, and refuses a keyword that it
does not enforce.
"""

import json
import re
from typing import Any

from baton_router.constraints.lark import (
    ANY_TEXT,
    NOTHING,
    Lark,
    check,
    either,
    json_source,
    literal,
    regex,
    text_without,
)
from baton_router.constraints.schemas import TYPES, SchemaError, alternatives, branches, json_type, standalone, types_of
from baton_router.families.syntax import PairSyntax

Schema = dict[str, Any]

# The limit for one tool: each property is a rule that leads to the next, and llguidance follows them by recursion.
MAX_PROPERTIES = 500

_UNIONS = {"$ref", "anyOf", "oneOf", "allOf"}
_BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_UNENFORCED = {
    "object": {"enum", "const", "patternProperties", "minProperties", "maxProperties"},
    "array": {"enum", "const", "prefixItems", "additionalItems"},
}
_CONSTRAINTS = {
    *(_BOUNDS | _UNENFORCED["object"] | _UNENFORCED["array"]),
    *("properties", "required", "additionalProperties", "items", "minItems", "maxItems"),
    *("minLength", "maxLength", "pattern", "format"),
}

_DATE = r"\d{4}-((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-9])|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31)"
_TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d{1,9})?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)"
_LABEL = r"[A-Za-z\d]([A-Za-z\d-]{0,61}[A-Za-z\d])?"
_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_URI_PART = r"([\w.~!$&'()*+,;=:@/?-]|%[\dA-Fa-f]{2})*"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "email": rf"[\w+-]+(\.[\w+-]+)*@{_LABEL}(\.{_LABEL})+",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "uuid": r"[\dA-Fa-f]{8}(-[\dA-Fa-f]{4}){3}-[\dA-Fa-f]{12}",
    "uri": rf"[A-Za-z][A-Za-z\d+.-]*:{_URI_PART}(#{_URI_PART})?",
}
_SCALARS = {  # the texts that are read as these types, in a syntax that does not quote strings
    "null": "null|None",
    "boolean": "true|false|True|False",
    "integer": r"-?(0|[1-9]\d*)",
    "number": r"-?(0|[1-9]\d*)(\.\d+)?([eE][+-]?\d+)?",
}
_BRACKETS = {"array": r"\[(?s:.*)", "object": r"\{(?s:.*)"}


class PairGrammar:
    """Builds the grammar of one tool's arguments, written as key-value pairs in a family's syntax."""

    def __init__(self, lark: Lark, pairs: PairSyntax, parameters: Schema) -> None:
        self._lark = lark
        self._pairs = pairs
        self._root = standalone(parameters, parameters)
        self._values: dict[str, str] = {}  # rule names by schema, so that a recursive schema ends
        self._num_properties = 0
        # This ensures that the schema is well-formed and that each oneOf is disjoint.
        check(f"start: {json_source(self._root)}")

    def arguments(self) -> str:
        objects = [node for node, types in self._leaves(self._root) if "object" in types]
        if len(objects) != 1:
            raise SchemaError("the parameters are not one object")
        return self._members(objects[0])

    def _leaves(self, schema: Any) -> list[tuple[Schema, set[str]]]:
        """Expand references and unions into plain schemas, each with its types. A value has to fit one of them."""
        leaves = []
        for node, types in alternatives(schema, self._root):
            if not (unions := node.keys() & _UNIONS):
                leaves.append((node, types))
            elif len(unions) > 1 or node.keys() & _CONSTRAINTS:
                raise SchemaError(f"this model's call syntax allows no other constraint beside {min(unions)}")
            elif "allOf" in node and len(branches(node, self._root)) > 1:
                raise SchemaError("this model's call syntax allows only one schema in allOf")
        return leaves

    def _members(self, schema: Schema) -> str:
        """The rule for an object's pairs. They come in a fixed order, as they do in llguidance's JSON grammars."""
        _refuse(schema, _UNENFORCED["object"])
        required = schema.get("required", [])
        others = schema.get("additionalProperties", "properties" not in schema)
        properties = dict(schema.get("properties", {}))
        properties |= {key: schema.get("additionalProperties", True) for key in required if key not in properties}
        self._num_properties += len(properties)
        if self._num_properties > MAX_PROPERTIES:
            raise SchemaError(f"there are more than {MAX_PROPERTIES} properties")

        # The rules are built from the last pair backwards. `first` matches the remaining pairs when none has been
        # written yet. `rest` matches them when one has, so it puts a separator before each.
        lark, separator = self._lark, literal(self._pairs.separator)
        first = rest = NOTHING
        if others is not False:
            declared = "".join(f" & ~{literal(key)}" for key in properties)
            pair = self._pair(lark.terminal(regex(self._pairs.key_pattern) + declared), others)
            rest = lark.rule(f"({separator} {pair})*")
            first = lark.rule(f"({pair} {rest})?")
        for key in reversed(sorted(properties, key=str.lower) if self._pairs.nested else list(properties)):
            if properties[key] is False and key not in required:
                continue
            if not re.fullmatch(self._pairs.key_pattern, key):
                raise SchemaError(f"this model's call syntax cannot spell the property {key!r:.100}")
            pair = self._pair(literal(key), properties[key])
            first = lark.rule(f"{pair} {rest}" if key in required else f"{pair} {rest} | {first}")
            rest = lark.rule(f"{separator} {pair} {rest}" if key in required else f"({separator} {pair})? {rest}")
        return first

    def _pair(self, key: str, schema: Any) -> str:
        return self._lark.rule(f"{self._lark.syntax(self._pairs.key, KEY=key)} {self._value(schema)}")

    def _value(self, schema: Any) -> str:
        key = json.dumps(schema)
        if key not in self._values:
            self._values[key] = self._lark.reserve()
            if not (options := self._options(schema)):
                raise SchemaError(f"no value fits {key:.100}")
            self._lark.define(self._values[key], self._lark.rule(" | ".join(options)))
        return self._values[key]

    def _options(self, schema: Any) -> list[str]:
        """One grammar expression for each way to write a value that fits the schema."""
        pairs, all_types = self._pairs, types_of(schema, self._root)
        if pairs.string is None or not (pairs.nested or "string" in all_types):
            return [self._json(schema, all_types)]
        before, after = pairs.string.split("VALUE")
        texts, options = [], []
        for node, types in self._leaves(schema):
            if pairs.untyped and types == set(TYPES) and not node.keys() & _CONSTRAINTS:
                # The schema allows any value, so any text fits.
                return [self._lark.until(text_without([after.strip()]), after)]
            if "string" in types:
                texts.append(_string(node, after.strip(), unlike=all_types if pairs.untyped else set()))
            if pairs.untyped:
                # These have to share the string's terminal, or the greedy lexer would never let them end.
                texts += [_scalar(node, name) for name in _SCALARS if name in types]
                types = types - _SCALARS.keys()
            if pairs.nested:
                options += [self._array(node)] if "array" in types else []
                options += [f'"{{" {self._members(node)} "}}"'] if "object" in types else []
                types = types - _BRACKETS.keys()
            if types := types - {"string"}:
                options.append(self._json(node, types))
        if texts:
            options.append(f"{self._lark.syntax(before)} {self._lark.until(either(texts), after)}")
        return options

    def _json(self, schema: Any, types: set[str]) -> str:
        typed = {"allOf": [schema], "type": [name for name in TYPES if name in types]}
        return self._lark.syntax(self._pairs.value, VALUE=self._lark.json(standalone(typed, self._root)))

    def _array(self, schema: Schema) -> str:
        _refuse(schema, _UNENFORCED["array"])
        if isinstance(items := schema.get("items", True), list):
            raise SchemaError("this model's call syntax allows only one schema in items")
        least, most = schema.get("minItems", 0), schema.get("maxItems")
        if not least and (most == 0 or items is False):
            return '"[" "]"'
        item = self._value(items)
        more = f'("," {item}){{{max(least - 1, 0)},{"" if most is None else most - 1}}}' if most != 1 else ""
        return f'"[" ({item} {more}){"" if least else "?"} "]"'


def _refuse(schema: Schema, keywords: set[str]) -> None:
    if found := schema.keys() & keywords:
        raise SchemaError(f"this model's call syntax does not allow {min(found)} here")


def _listed(schema: Schema, name: str) -> list[list[Any]]:
    """For each of `enum` and `const` that the schema has, the values of the type `name` that it allows."""
    lists = [schema["enum"]] if "enum" in schema else []
    lists += [[schema["const"]]] if "const" in schema else []
    return [[value for value in values if json_type(value) == name] for values in lists]


def _scalar(schema: Schema, name: str) -> str:
    if name in ("integer", "number"):
        _refuse(schema, _BOUNDS)
    listed = [either(literal(json.dumps(value)) for value in values) for values in _listed(schema, name)]
    return either(listed or [regex(_SCALARS[name])], " & ")


def _string(schema: Schema, end: str, unlike: set[str]) -> str:
    """A terminal's body for a string without escapes, which must not be mistaken for the types in `unlike`."""
    parts = [text_without([end]), *(either(map(literal, values)) for values in _listed(schema, "string"))]
    if schema.keys() & {"minLength", "maxLength"}:
        parts.append(f"/(?s:.){{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}}/")
    if (pattern := schema.get("pattern")) is not None:
        # A JSON schema's pattern may match anywhere in a string, but a terminal has to match all of it. So any text is
        # allowed on each side that has no anchor. A side that may have one gets none, which can only be stricter.
        head = "" if re.search(r"(?<!\[)\^|\\A", pattern) else ANY_TEXT
        tail = "" if re.search(r"\$|\\z", pattern) else ANY_TEXT
        parts.append(f"({head} {regex(f'(?:{pattern})')} {tail})")
    if (name := schema.get("format")) is not None:
        if name not in _FORMATS:
            raise SchemaError(f"this model's call syntax does not allow the format {name!r:.100}")
        parts.append(regex(_FORMATS[name]))
    if lookalikes := [pattern for name, pattern in (_SCALARS | _BRACKETS).items() if name in unlike]:
        parts.append("~" + regex(rf"\s*({'|'.join(lookalikes)})\s*"))
    return either(parts, " & ")
