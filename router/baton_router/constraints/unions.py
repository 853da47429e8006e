"""Expands a schema's references and unions, so that what is left of it can be read keyword by keyword."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

from baton_router.constraints.schemas import TYPES, Schema, SchemaError, own_types, resolve, subschemas

# allOf multiplies the options of its unions, so a small schema can stand for a huge one. Expanding a schema may take
# this many steps for each of its parts, on top of a fixed allowance.
STEPS_PER_PART = 100
FREE_STEPS = 2000
_ENTRIES_PER_STEP = 50

_COMBINING = {"$ref", "anyOf", "oneOf", "allOf", "$defs"}


class Leaf:
    """One option of a union. A value has one of `types`, and fits all of `nodes`, which have no unions."""

    def __init__(self, nodes: list[Schema], types: set[str]) -> None:
        self.nodes = nodes
        self.types = types

    @cached_property
    def keywords(self) -> set[str]:
        return {keyword for node in self.nodes for keyword in node}

    @cached_property
    def required(self) -> list[str]:
        return [str(key) for keys in self.values("required") if isinstance(keys, list) for key in keys]

    @cached_property
    def keys(self) -> list[str]:
        """The keys of an object that the schema names, in its order."""
        return list(dict.fromkeys([key for node in self.nodes for key in _properties(node)] + self.required))

    def values(self, keyword: str) -> list[Any]:
        return [node[keyword] for node in self.nodes if keyword in node]

    def listed(self) -> list[list[Any]]:
        """For each `enum` and `const`, the values that it allows."""
        enums = [values for values in self.values("enum") if isinstance(values, list)]
        return enums + [[value] for value in self.values("const")]

    def member(self, key: str | None) -> Any:
        """The schema of an object's value for `key`. None stands for any key that the schema does not name."""
        return _all_of([_properties(node).get(key, _unnamed(node, key)) for node in self.nodes])

    def item(self, index: int) -> Any:
        prefixes = [(node, node.get("prefixItems", [])) for node in self.nodes]
        return _all_of([prefix[index] if index < len(prefix) else node.get("items", True) for node, prefix in prefixes])

    def as_schema(self, types: set[str]) -> Schema:
        return {"allOf": self.nodes or [True], "type": [name for name in TYPES if name in types]}


def _properties(node: Schema) -> dict[Any, Any]:
    return found if isinstance(found := node.get("properties"), dict) else {}


def _unnamed(node: Schema, key: str | None) -> Any:
    may_match_pattern = key is not None and "patternProperties" in node
    return True if may_match_pattern else node.get("additionalProperties", True)


def _all_of(schemas: list[Any]) -> Any:
    schemas = [schema for schema in schemas if schema is not True]
    return {"allOf": schemas} if len(schemas) > 1 else schemas[0] if schemas else True


def _num_steps(schema: Any) -> int:
    """What it costs to read a schema once: a step, and more if it lists many keywords, values or properties."""
    values = schema.values() if isinstance(schema, dict) else ()
    return 1 + sum(len(value) if isinstance(value, dict | list) else 1 for value in values) // _ENTRIES_PER_STEP


class Unions:
    """Expands the parts of one standalone schema, within a budget that is proportional to its size."""

    def __init__(self, root: Schema) -> None:
        self._root = root
        self._steps_left = FREE_STEPS + STEPS_PER_PART * sum(map(_num_steps, subschemas(root)))
        # Finding a part's types reads all of its enum, so it is done once. Holding the part keeps its id unique.
        self._types = {id(node): (node, own_types(node)) for node in subschemas(root) if "enum" in node}

    def check_expansion(self) -> None:
        """Raise if the schema is over its budget, before llguidance spends time and memory on the same expansion."""
        for node in subschemas(self._root):
            if node.keys() & _COMBINING:
                self.leaves(node)

    def leaves(self, schema: Any) -> list[Leaf]:
        """The options of `schema`. It allows no value if there are none."""
        return list(self._expand(schema, Leaf([], set(TYPES)), frozenset()))

    def _own_types(self, schema: Schema) -> set[str]:
        return self._types[id(schema)][1] if id(schema) in self._types else own_types(schema)

    def _expand(self, schema: Any, outer: Leaf, references: frozenset[str]) -> Iterator[Leaf]:
        self._steps_left -= _num_steps(schema) + len(outer.nodes)
        if self._steps_left < 0:
            raise SchemaError("its unions have too many combinations")
        schema = {} if schema is True else schema
        if not isinstance(schema, dict) or not (types := outer.types & self._own_types(schema)):
            return
        node = {keyword: value for keyword, value in schema.items() if keyword not in _COMBINING}
        leaves = [Leaf([*outer.nodes, node] if node.keys() - {"type"} else outer.nodes, types)]
        # A value has to fit one option of each of these unions.
        unions = [options for keyword in ("anyOf", "oneOf") if isinstance(options := schema.get(keyword), list)]
        if isinstance(parts := schema.get("allOf"), list):
            unions += [[part] for part in parts]
        for options in unions:
            leaves = [new for leaf in leaves for option in options for new in self._expand(option, leaf, references)]
        if (reference := schema.get("$ref")) is None:
            yield from leaves
        elif reference not in references:  # a reference that leads back to itself adds no option
            for leaf in leaves:
                yield from self._expand(resolve(self._root, reference), leaf, references | {reference})
