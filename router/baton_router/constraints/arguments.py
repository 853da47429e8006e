"""A tool's schema as a grammar of its arguments.

llguidance's own JSON grammars fix the order of an object's keys, so a model that writes one optional argument early
loses those before it. They serve for scalars, and for the JSON of a strict tool, whose order is promised. The other
objects and arrays are built here, in JSON or in the family's own syntax.
"""

import json
import re
from typing import Any

from baton_router.constraints import unquoted
from baton_router.constraints.enforceable import enforceable, give_up
from baton_router.constraints.lark import Lark, check, either, json_source, literal, regex, text_without
from baton_router.constraints.members import Member, in_any_order, in_order
from baton_router.constraints.schemas import BOUNDS, TYPES, Schema, SchemaError, standalone
from baton_router.constraints.unions import Leaf, Unions
from baton_router.families.syntax import PairSyntax

# The limit for one tool: each property is a rule that leads to the next, and llguidance follows them by recursion.
MAX_PROPERTIES = 500

_CONTAINERS = {"object", "array"}
_ONLY_IN_JSON = {"enum", "const", "minProperties", "maxProperties"}  # on a container, only llguidance enforces these
_JSON_KEY = r'"([^"\\\x00-\x1F\x7F]|\\["\\bfnrt])*"'  # each key has one spelling, so declared ones can be excluded


class ArgumentGrammar:
    """Builds the grammar of one tool's arguments. `pairs` is None if they are a JSON object."""

    def __init__(self, lark: Lark, pairs: PairSyntax | None, parameters: Schema, is_strict: bool) -> None:
        self._lark = lark
        self._pairs = pairs
        self._is_strict = is_strict
        self._root = enforceable(parameters, is_strict)
        self._unions = Unions(self._root)
        self._names: dict[tuple[str, PairSyntax | None], str] = {}  # by schema, so that a recursive schema ends
        self._undefined: list[tuple[str, Any, PairSyntax | None]] = []
        self._num_properties = 0
        # This ensures that the schema is well-formed and that each oneOf is disjoint.
        check(f"start: {json_source(self._root)}")

    def arguments(self) -> str:
        as_object = {"allOf": [self._root], "type": "object"}
        if self._pairs is None:
            arguments = self._value(as_object, None)
        elif leaves := self._unions.leaves(as_object):
            arguments = either(self._members(leaf, self._pairs) for leaf in leaves)
        else:
            raise SchemaError("the parameters are not one object")
        while self._undefined:
            name, schema, pairs = self._undefined.pop()
            self._lark.define(name, " | ".join(self._options(schema, pairs) if pairs else self._json_options(schema)))
        return arguments

    def _value(self, schema: Any, pairs: PairSyntax | None) -> str:
        """The name of the rule for a value in this syntax. `arguments` defines it later."""
        key = (json.dumps(schema), pairs)
        if key not in self._names:
            self._names[key] = self._lark.reserve()
            self._undefined.append((self._names[key], schema, pairs))
        return self._names[key]

    def _json_options(self, schema: Any) -> list[str]:
        """One grammar expression for each way to write, in JSON, a value that fits the schema."""
        leaves = self._unions.leaves(schema)
        keywords = {keyword for leaf in leaves if leaf.types & _CONTAINERS for keyword in leaf.keywords}
        has_order = keywords & {"properties", "items", "prefixItems"}
        is_too_wide = any(len(leaf.keys) > MAX_PROPERTIES for leaf in leaves)
        if self._is_strict or not has_order or is_too_wide or keywords & {"patternProperties", *_ONLY_IN_JSON}:
            return [self._lark.json(standalone(schema, self._root))]
        options = []
        for leaf in leaves:
            options += self._containers(leaf, None)
            if types := leaf.types - _CONTAINERS:
                options.append(self._lark.json(standalone(leaf.as_schema(types), self._root)))
        return options

    def _options(self, schema: Any, pairs: PairSyntax) -> list[str]:
        """Like `_json_options`, in the family's own syntax."""
        lark, leaves = self._lark, self._unions.leaves(schema)
        all_types = {name for leaf in leaves for name in leaf.types}
        if pairs.string is None or not (pairs.nested or "string" in all_types):
            return [lark.syntax(pairs.value, VALUE=self._value(schema, None))]
        before, after = pairs.string.split("VALUE")
        texts, options, in_json = [], [], []
        for leaf in leaves:
            types = leaf.types
            if pairs.untyped and types == set(TYPES) and not leaf.nodes:
                # The schema allows any value, so any text fits.
                return [lark.until(text_without([after.strip()]), after)]
            if "string" in types:
                texts.append(unquoted.string(leaf, after.strip(), unlike=all_types if pairs.untyped else set()))
            if pairs.untyped:
                if "integer" in types or "number" in types:
                    self._give_up(leaf.keywords & {*BOUNDS, "multipleOf"})
                # These have to share the string's terminal, or the greedy lexer would never let them end.
                texts += [unquoted.scalar(leaf, name) for name in unquoted.SCALARS if name in types]
                types = types - unquoted.SCALARS.keys()
            if pairs.nested:
                options += self._containers(leaf, pairs)
                types = types - _CONTAINERS
            if types := types - {"string"}:
                in_json.append(leaf.as_schema(types))
        if in_json:
            options.append(lark.syntax(pairs.value, VALUE=self._value({"anyOf": in_json}, None)))
        if texts:
            options.append(f"{lark.syntax(before)} {lark.until(either(texts), after)}")
        return options

    def _containers(self, leaf: Leaf, pairs: PairSyntax | None) -> list[str]:
        gap = self._gap(pairs)
        options = [f'"{{" {gap} {self._members(leaf, pairs)} {gap} "}}"'] if "object" in leaf.types else []
        return options + ([f'"[" {gap} {self._items(leaf, pairs)} {gap} "]"'] if "array" in leaf.types else [])

    def _gap(self, pairs: PairSyntax | None) -> str:
        return "" if pairs else self._lark.json_gap

    def _members(self, leaf: Leaf, pairs: PairSyntax | None) -> str:
        self._give_up(leaf.keywords & _ONLY_IN_JSON)
        self._num_properties += len(leaf.keys)
        if pairs and self._num_properties > MAX_PROPERTIES:
            raise SchemaError(f"there are more than {MAX_PROPERTIES} properties")
        members, required = [], set(leaf.required)
        for key in sorted(leaf.keys, key=str.lower) if pairs and pairs.nested else leaf.keys:
            if not self._unions.leaves(schema := leaf.member(key)):
                if key in required:
                    raise SchemaError(f"no value fits the property {key!r:.100}")
            elif pairs is None or re.fullmatch(pairs.key_pattern, key):
                members.append(Member(self._pair(_spelled(key, pairs), schema, pairs), key in required))
            elif self._is_strict or key in required:
                raise SchemaError(f"this model's call syntax cannot spell the property {key!r:.100}")
        separator = literal(pairs.separator) if pairs else f'{self._lark.json_gap} "," {self._lark.json_gap}'
        order = in_order if self._is_strict else in_any_order
        return order(self._lark, members, self._other_pairs(leaf, pairs), separator)

    def _other_pairs(self, leaf: Leaf, pairs: PairSyntax | None) -> list[str]:
        """The rules for the pairs whose keys the schema does not list."""
        undeclared = regex(pairs.key_pattern if pairs else _JSON_KEY)
        undeclared += "".join(f" & ~{_spelled(key, pairs)}" for key in leaf.keys)
        schemas = {}  # by the terminal for their keys
        if "patternProperties" in leaf.keywords:
            if leaf.keys or len(leaf.nodes) > 1:
                self._give_up({"patternProperties"})
                return [self._pair(self._lark.terminal(undeclared), True, pairs)]
            patterns = {unquoted.matching(key): value for key, value in leaf.nodes[0]["patternProperties"].items()}
            schemas = {f"{undeclared} & {keys}": schema for keys, schema in patterns.items()}
            undeclared += "".join(f" & ~{keys}" for keys in patterns)
        if pairs is None or "additionalProperties" in leaf.keywords or "properties" not in leaf.keywords:
            schemas[undeclared] = leaf.member(None)
        allowed = {keys: schema for keys, schema in schemas.items() if self._unions.leaves(schema)}
        return [self._pair(self._lark.terminal(keys), schema, pairs) for keys, schema in allowed.items()]

    def _pair(self, key: str, schema: Any, pairs: PairSyntax | None) -> str:
        gap = self._gap(pairs)
        head = self._lark.syntax(pairs.key, KEY=key) if pairs else f'{key} {gap} ":" {gap}'
        return self._lark.rule(f"{head} {self._value(schema, pairs)}")

    def _items(self, leaf: Leaf, pairs: PairSyntax | None) -> str:
        self._give_up(leaf.keywords & {"enum", "const"})
        least = int(max(leaf.values("minItems"), default=0))
        most = min(map(int, leaf.values("maxItems")), default=None)
        num_positions = max(map(len, leaf.values("prefixItems")), default=0)
        if num_positions > MAX_PROPERTIES:
            raise SchemaError(f"there are more than {MAX_PROPERTIES} prefixItems")
        # The first item and those of `prefixItems` have a rule each. The last of these rules is for all further items.
        items = []
        for index in range(max(num_positions, 1) + 1):
            if index == most or not self._unions.leaves(schema := leaf.item(index)):
                most = index
                break
            comma = f'{self._gap(pairs)} "," {self._gap(pairs)}' if index else ""
            items.append(f"{comma} {self._value(schema, pairs)}")
        if most is not None and least > most:
            raise SchemaError("no array fits minItems")
        rest = ""
        if most != len(items):
            further = items.pop()
            rest = f"({further}){{{max(least - len(items), 0)},{'' if most is None else most - len(items)}}}"
        for index, item in reversed(list(enumerate(items))):
            rest = self._lark.rule(f"({item} {rest}){'' if index < least else '?'}")
        return rest

    def _give_up(self, keywords: set[str]) -> None:
        if keywords:
            give_up(min(keywords), self._is_strict, " here in this model's call syntax")


def _spelled(key: str, pairs: PairSyntax | None) -> str:
    return literal(key if pairs else json.dumps(key, ensure_ascii=False))
