"""What Baton itself has to know of a JSON schema: where its references lead, and which types it allows."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]

TYPES = ("string", "null", "boolean", "integer", "number", "array", "object")
BOUNDS = {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1}  # with the side that each is on

# These limits are needed because llguidance recurses along references, an object's keys and a pattern, and a stack
# overflow would kill the process.
MAX_PARTS = 5000
MAX_REFERENCE_DEPTH = 400
MAX_PATTERN_LENGTH = 2000
MAX_NESTING = 100

_NOTES = {"title", "description", "default", "examples", "$comment", "$schema", "$defs", "definitions", "x-guidance"}
_ALWAYS_TRUE = [("uniqueItems", False), ("propertyNames", {"type": "string"})]  # llguidance refuses even these
_HOLD_NAMED_SCHEMAS = {"properties", "patternProperties"}
_HOLD_SCHEMAS = {"anyOf", "oneOf", "allOf", "items", "prefixItems", "additionalItems", "additionalProperties"}
_HOLD_SCHEMAS |= {"propertyNames"}


class SchemaError(ValueError):
    """A schema that cannot be enforced in full."""


def json_type(value: Any) -> str:
    names = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
    return names.get(type(value), "null")


def resolve(root: Any, reference: Any) -> Any:
    if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
        raise SchemaError(f"the $ref {reference!r:.100} does not start with #/")
    target = root
    try:
        for step in unquote(reference).split("/")[1:]:
            target = target[int(step) if isinstance(target, list) else step.replace("~1", "/").replace("~0", "~")]
    except (LookupError, TypeError, ValueError):
        raise SchemaError(f"the $ref {reference!r:.100} leads nowhere") from None
    return target


def standalone(schema: Any, root: Any) -> dict[str, Any]:
    """Copy `schema`, a part of `root`, together with all that it refers to. Annotations such as titles are dropped."""
    return _SchemaCopier(root).standalone(schema)


class _SchemaCopier:
    """Makes the copy for `standalone`, and enforces the limits on a schema's size."""

    def __init__(self, root: Any) -> None:
        self._root = root
        self._numbers: dict[str, int] = {}  # by reference
        self._targets: list[Any] = [None]  # the schema itself, and then each one that is referred to
        self._reference_depths = [0]  # for each target, the depth of its deepest reference
        self._num_parts = 0

    def standalone(self, schema: Any) -> dict[str, Any]:
        self._targets[0] = schema if isinstance(schema, dict) else {"allOf": [schema]}
        # Copying appends the targets of new references to the list, so that they are copied too.
        result, *others = [self._copy(target, number, 1) for number, target in enumerate(self._targets)]
        if sum(self._reference_depths) > MAX_REFERENCE_DEPTH:
            raise SchemaError("it has too many definitions that refer to others")
        definitions = {str(number): other for number, other in enumerate(others, 1)}
        return {**result, "$defs": definitions} if definitions else dict(result)

    def _copy(self, node: Any, number: int, depth: int) -> Any:
        self._count(None)
        if depth > MAX_NESTING:
            raise SchemaError(f"it is nested more than {MAX_NESTING} deep")
        if not isinstance(node, dict):
            self._count_members(node)
            return node
        result = {}
        for key, value in node.items():
            if key in _NOTES or (key, value) in _ALWAYS_TRUE or (key == "$id" and node is self._root):
                continue
            if key == "$ref":
                self._reference_depths[number] = max(self._reference_depths[number], depth)
                value = f"#/$defs/{self._number_of(value)}"
            elif key in _HOLD_SCHEMAS:
                copies = [self._copy(item, number, depth + 1) for item in _as_list(value)]
                value = copies if isinstance(value, list) else copies[0]
            elif key in _HOLD_NAMED_SCHEMAS and isinstance(value, dict):
                value = {name: self._copy(item, number, depth + 1) for name, item in value.items()}
            else:
                self._count_members(value)
            _check_patterns(key, value)
            result[key] = value
        return result

    def _count(self, value: Any) -> None:
        self._num_parts += 1
        if self._num_parts > MAX_PARTS:
            raise SchemaError(f"it has more than {MAX_PARTS} parts")
        self._count_members(value)

    def _count_members(self, value: Any) -> None:
        if isinstance(value, dict | list):
            for member in value.values() if isinstance(value, dict) else value:
                self._count(member)

    def _number_of(self, reference: Any) -> int:
        target = resolve(self._root, reference)
        if reference not in self._numbers:
            self._numbers[reference] = len(self._targets)
            self._targets.append(target)
            self._reference_depths.append(0)
        return self._numbers[reference]


def _check_patterns(keyword: str, value: Any) -> None:
    patterns = [value] if keyword == "pattern" else value if keyword == "patternProperties" else []
    for pattern in patterns if isinstance(patterns, dict | list) else ():
        check_pattern(str(pattern))


def check_pattern(pattern: str) -> None:
    if len(pattern) > MAX_PATTERN_LENGTH:
        raise SchemaError(f"a pattern is longer than {MAX_PATTERN_LENGTH} characters")


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def subschemas(schema: Any) -> Iterator[Schema]:
    """Yield each part of a standalone schema before the parts that it holds."""
    if isinstance(schema, dict):
        yield schema
        for key, value in schema.items():
            has_names = key in (*_HOLD_NAMED_SCHEMAS, "$defs") and isinstance(value, dict)
            for part in value.values() if has_names else _as_list(value) if key in _HOLD_SCHEMAS else ():
                yield from subschemas(part)


def own_types(schema: dict[str, Any]) -> set[str]:
    """The types that `type`, `enum` and `const` allow. Where "number" is among them, so is "integer"."""
    declared = schema.get("type", TYPES)
    declared = declared if isinstance(declared, list | tuple) else [declared]
    types = {name for name in TYPES if name in declared or (name == "integer" and "number" in declared)}
    if isinstance(values := schema.get("enum"), list):
        types &= {json_type(value) for value in values}
    if "const" in schema:
        types &= {json_type(schema["const"])}
    return types


def alternatives(schema: Any, root: Any) -> Iterator[tuple[dict[str, Any], set[str]]]:
    """Yield `schema` and each schema that its references and unions lead to, with the types that it still allows."""
    pending = [(schema, set(TYPES))]
    seen = set()
    while pending:
        node, types = pending.pop()
        node = {} if node is True else node
        if isinstance(node, dict) and (visit := (id(node), *sorted(types))) not in seen:
            seen.add(visit)
            types = types & own_types(node)
            yield node, types
            pending += [(branch, types) for branch in reversed(branches(node, root))]


def branches(schema: dict[str, Any], root: Any) -> list[Any]:
    """The schemas that this one leads to directly, through `$ref`, `anyOf`, `oneOf` or `allOf`."""
    found = [resolve(root, schema["$ref"])] if "$ref" in schema else []
    for keyword in ("anyOf", "oneOf", "allOf"):
        if isinstance(listed := schema.get(keyword), list):
            found += listed
    return found


def types_of(schema: Any, root: Any) -> set[str]:
    """All the types that a value can have, and possibly more."""
    return {name for node, types in alternatives(schema, root) if not branches(node, root) for name in types}


def argument_types(parameters: Any, key: str) -> set[str]:
    """The types that a tool's argument may have.

    The schema has not been validated. If it is malformed or does not say, all types are returned.
    """
    try:
        nodes = [node for node, _ in alternatives(parameters, parameters)]
        properties = [found for node in nodes if isinstance(found := node.get("properties"), dict)]
        schemas = [found[key] for found in properties if key in found]
        schemas = schemas or [node.get("additionalProperties") for node in nodes]
        return types_of({"anyOf": schemas}, parameters) or set(TYPES)
    except SchemaError:
        return set(TYPES)
