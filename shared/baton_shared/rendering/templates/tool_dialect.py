"""Finds which tool definitions a template prints in full, by rendering samples and reading what comes out."""

from collections.abc import Callable
from typing import Any

from msgspec import Struct

_WORD = "sample_word_that_is_long_enough_for_a_template_to_cut_it_off"
_OBJECT = {"type": "object", "properties": {_WORD: {"type": "string"}}}
# For each shape, a parameter's schema. The template prints that shape if the prompt has the word.
SHAPES: dict[str, dict[str, Any]] = {
    "$ref": {"$ref": "#/$defs/Sample"},
    "properties": _OBJECT,
    "items": {"type": "array", "items": _OBJECT},
    "prefixItems": {"type": "array", "prefixItems": [_OBJECT]},
    "additionalProperties": {"type": "object", "properties": {}, "additionalProperties": _OBJECT},
    "anyOf": {"anyOf": [_OBJECT, {"type": "string"}]},
    "oneOf": {"oneOf": [_OBJECT, {"type": "string"}]},
    "enum": {"type": "string", "enum": [_WORD]},
    "enum of other types": {"enum": [1, _WORD]},
}


class ToolDialect(Struct, frozen=True, kw_only=True):
    hidden_shapes: frozenset[str] = frozenset()  # the keys of `SHAPES` whose content the template leaves out
    needs_description: bool = False
    needs_parameters: bool = False
    needs_text_defaults: bool = False  # the default of an enum must be a string

    @property
    def takes_any_tool(self) -> bool:
        return not (self.hidden_shapes or self.needs_description or self.needs_parameters)


def discover_tools(trial: Callable[[list[dict[str, Any]]], str]) -> ToolDialect:
    """`trial` renders a chat with these tools. It returns the prompt, or "" if the template raises."""

    def render(**function: Any) -> str:
        return trial([{"type": "function", "function": {"name": "sample_tool", **function}}])

    def with_parameter(schema: dict[str, Any]) -> str:
        definitions = {"$defs": {"Sample": _OBJECT}} if "$ref" in schema else {}
        return render(description="Does.", parameters={"type": "object", "properties": {"it": schema}, **definitions})

    if _WORD not in render(description="Does.", parameters=_OBJECT):
        return ToolDialect()  # it prints no tools, so there is nothing to fit them to
    return ToolDialect(
        hidden_shapes=frozenset(shape for shape, schema in SHAPES.items() if _WORD not in with_parameter(schema)),
        needs_description=not render(parameters=_OBJECT),
        needs_parameters=not (render(description="Does.") and render(description="Does.", parameters={})),
        needs_text_defaults=not with_parameter({"type": "integer", "enum": [1], "default": 1}),
    )
