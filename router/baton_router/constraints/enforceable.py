"""Rewrites a caller's schema into the keywords that llguidance enforces.

What cannot be rewritten is left out, or refused if the caller asked for `strict`. So a value that fits the result of a
strict schema always fits the original.
"""

import math
import re
from typing import Any

from baton_router.constraints.lark import check, json_source
from baton_router.constraints.patterns import DECIMAL_START, FORMATS, split_lookaheads
from baton_router.constraints.schemas import (
    BOUNDS,
    MAX_PATTERN_LENGTH,
    Schema,
    SchemaError,
    standalone,
    subschemas,
)
from baton_router.constraints.unions import Unions

_NEVER_ENFORCED = (
    *("not", "if", "then", "else", "uniqueItems", "contains", "minContains", "maxContains", "dependencies"),
    *("dependentRequired", "dependentSchemas", "unevaluatedItems", "unevaluatedProperties"),
    *("$dynamicRef", "$dynamicAnchor", "$recursiveRef", "$recursiveAnchor"),
)
_SOMETIMES_ENFORCED = (*BOUNDS, "multipleOf", "patternProperties", "minProperties", "maxProperties")
_LARGEST_BOUND = 2**63 - 1024  # llguidance reads a bound as a float, and then needs it to fit in an int64


def enforceable(schema: Any, is_strict: bool) -> Schema:
    root = standalone(schema, schema)
    rewriter = _Rewriter(root, is_strict)
    for node in list(subschemas(root)):
        rewriter.rewrite(node)
    Unions(root).check_expansion()
    return root


def give_up(keyword: str, is_strict: bool, where: str = "") -> None:
    """Call this before leaving a keyword unenforced."""
    if is_strict:
        raise SchemaError(f"{keyword} cannot be enforced{where}, which strict requires")


class _Rewriter:
    """Changes the parts of a standalone schema in place."""

    def __init__(self, root: Schema, is_strict: bool) -> None:
        self._unions = Unions(root)
        self._is_strict = is_strict

    def rewrite(self, node: Schema) -> None:
        if isinstance(node.get("items"), list):  # a tuple, as drafts before 2020 write it
            node["prefixItems"], node["items"] = node["items"], node.get("additionalItems", True)
        node.pop("additionalItems", None)
        if node.get("not") in ({}, True):
            del node["not"]
            _require(node, False)
        self._one_of(node)
        self._format(node)
        self._pattern(node)
        self._property_names(node)
        self._bounds(node)
        for keyword in _NEVER_ENFORCED:
            if keyword in node:
                self._drop(node, keyword)
        for keyword in _SOMETIMES_ENFORCED:
            if keyword in node and not _compiles(_outline(node, keyword)):
                self._drop(node, keyword)

    def _drop(self, node: Schema, keyword: str) -> None:
        give_up(keyword, self._is_strict)
        del node[keyword]
        if keyword == "patternProperties":  # the keys that it allowed now count as additional
            node["additionalProperties"] = True

    def _one_of(self, node: Schema) -> None:
        """A oneOf is an anyOf if its options cannot overlap. Those that are left, llguidance proves or refuses."""
        if isinstance(options := node.get("oneOf"), list) and (not self._is_strict or self._is_discriminated(options)):
            del node["oneOf"]
            _require(node, {"anyOf": options})

    def _is_discriminated(self, options: list[Any]) -> bool:
        """Whether all options are objects, and the value of one required key tells which of them a value fits."""
        leaves = [(index, leaf) for index, option in enumerate(options) for leaf in self._unions.leaves(option)]
        if not leaves or any(leaf.types != {"object"} for _, leaf in leaves):
            return False
        for key in set.intersection(*(set(leaf.required) for _, leaf in leaves)):
            option_by_tag: dict[Any, int] = {}
            tags = ((index, self._listed(leaf.member(key))) for index, leaf in leaves)
            if all(found and all(option_by_tag.setdefault(tag, i) == i for tag in found) for i, found in tags):
                return True
        return False

    def _listed(self, schema: Any) -> list[Any]:
        """The scalars that a schema lists in `enum` or `const`, or none if it may allow other values too."""
        lists = [next(iter(leaf.listed()), None) for leaf in self._unions.leaves(schema)]
        values = [value for found in lists for value in found or ()]
        return [] if None in lists or any(isinstance(value, dict | list) for value in values) else values

    def _format(self, node: Schema) -> None:
        name = str(node.get("format"))
        if version := re.fullmatch("uuid([1-8])", name):  # pydantic's names
            node["format"] = "uuid"
            _require(node, {"pattern": f"^.{{14}}{version[1]}.{{4}}[89abAB].{{16}}$"})
        elif name not in FORMATS:
            node.pop("format", None)  # an annotation

    def _pattern(self, node: Schema) -> None:
        if not isinstance(pattern := node.get("pattern"), str):
            return
        del node["pattern"]
        for part in split_lookaheads(pattern):
            if _compiles({"type": "string", "pattern": part}):
                _require(node, {"pattern": part})
            elif pattern.startswith(DECIMAL_START):
                _require(node, False)  # this leaves the Decimal's other option, which is a number
            else:
                give_up(f"the pattern {pattern!r:.100}, with its lookaround or other syntax,", self._is_strict)

    def _property_names(self, node: Schema) -> None:
        """Say what `propertyNames` says with `patternProperties`, whose keys may come in any order."""
        if "propertyNames" not in node:
            return
        names, required = self._listed(node["propertyNames"]), node.get("required", [])
        if node.keys() & {"properties", "patternProperties"} or not isinstance(required, list):
            self._drop(node, "propertyNames")
            return
        values = node.get("additionalProperties", True)
        if names and set(map(str, required)) == set(names):
            node["properties"] = dict.fromkeys(required, values)
        elif not required and (pattern := self._key_pattern(node["propertyNames"], names)):
            node["patternProperties"] = {pattern: values}
        else:
            self._drop(node, "propertyNames")
            return
        del node["propertyNames"]
        node["additionalProperties"] = False

    def _key_pattern(self, schema: Any, names: list[Any]) -> str | None:
        leaves = self._unions.leaves(schema)
        rules = [item for leaf in leaves for node in leaf.nodes for item in node.items() if item[0] != "type"]
        match rules:
            case [("enum" | "const", _)] if names and all(isinstance(name, str) for name in names):
                pattern = f"^({'|'.join(map(re.escape, names))})$"
            case [("pattern", str(pattern))]:
                pass
            case [("format", str(name))] if name in FORMATS:
                pattern = f"^({FORMATS[name]})$"
            case _ if (lengths := dict(rules)).keys() <= {"minLength", "maxLength"} and len(lengths) == len(rules):
                pattern = rf"^[\s\S]{{{lengths.get('minLength', 0)},{lengths.get('maxLength', '')}}}$"
            case _:
                return None
        return pattern if len(leaves) == 1 and len(pattern) <= MAX_PATTERN_LENGTH else None

    def _bounds(self, node: Schema) -> None:
        """Move each bound inwards to the nearest one that llguidance reads exactly."""
        for keyword, outwards in BOUNDS.items():
            bound = node.get(keyword)
            if not isinstance(bound, int | float) or abs(bound) <= 2**53:
                continue
            if bound * outwards < -_LARGEST_BOUND or (abs(bound) > 2**63 and not self._is_strict):
                self._drop(node, keyword)
                continue
            upper = min(bound * outwards, _LARGEST_BOUND)
            node[keyword] = outwards * int(float(upper) if float(upper) <= upper else math.nextafter(upper, -math.inf))


def _require(node: Schema, condition: Any) -> None:
    """Make `node` allow only the values that also fit `condition`."""
    if condition and not condition.keys() & node.keys():
        node |= condition
    elif isinstance(conditions := node.setdefault("allOf", []), list):
        conditions.append(condition)


def _outline(node: Schema, keyword: str) -> Schema:
    """The least part of `node` that decides whether llguidance can enforce `keyword`."""
    if not keyword.endswith("Properties"):
        return {"type": "integer" if node.get("type") == "integer" else "number", keyword: node[keyword]}
    outline = {key: node[key] for key in (keyword, "properties", "required") if key in node}
    return {key: dict.fromkeys(value, True) if isinstance(value, dict) else value for key, value in outline.items()}


def _compiles(schema: Schema) -> bool:
    try:
        check(f"start: {json_source(schema)}")
    except SchemaError:
        return False
    return True
