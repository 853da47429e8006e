"""Parses the complete text of a tool call with transformers' parser, and checks the result.

`transformers.utils.chat_parsing` is internal to transformers, and this is the only module that imports it.
"""

import json
from typing import Any

import msgspec
from transformers.utils.chat_parsing import parse_response
from transformers.utils.chat_parsing.content_parsers import parse_content
from transformers.utils.chat_parsing.response_templates import load_response_template

from baton_router.constraints.schemas import argument_types, json_type
from baton_router.families.syntax import CallSyntax
from baton_router.output.events import ToolCall

Tools = dict[str, dict[str, Any]]  # each tool's `function` object, by name


class CallReader:
    def __init__(self, syntax: CallSyntax) -> None:
        self._syntax = syntax
        fields = {"calls": {**syntax.field, "optional": False}}
        self._template = load_response_template({"start_anchor_pattern": r"\A", "fields": fields})

    def read(self, text: str, tools: Tools) -> list[ToolCall]:
        """Return the calls in the text between two markers, or an empty list if any part of the text is malformed."""
        tidy = self._syntax.tidy
        try:
            found = parse_response(tidy(text) if tidy else text, self._template, prefix="").get("calls")
            calls = [self._checked(call, tools) for call in (found if isinstance(found, list) else [found])]
        except (ValueError, RecursionError):
            return []
        # In a syntax with no opening marker, only a known tool's name distinguishes a call from a JSON answer.
        return [] if self._syntax.bare and any(call.name not in tools for call in calls) else calls

    def _checked(self, call: Any, tools: Tools) -> ToolCall:
        if not isinstance(call, dict) or not isinstance(name := call.get("name"), str) or not name:
            raise ValueError("not a call")
        has_only_a_name = call.keys() <= {"name", "id", "type"}
        arguments = {} if has_only_a_name else call.get("arguments", call.get("parameters"))
        if isinstance(arguments, str):
            arguments = json.loads(arguments)
        if not isinstance(arguments, dict):
            raise ValueError("the arguments are not an object")
        if self._syntax.pairs and self._syntax.pairs.untyped:
            schema = tools.get(name, {}).get("parameters")
            arguments = {key: _typed(text, argument_types(schema, key)) for key, text in arguments.items()}
        text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
        (name + text).encode()  # a lone surrogate could not be sent
        return ToolCall(name, text)


def _typed(text: str, types: set[str]) -> Any:
    """Convert an unquoted argument to the value that it spells, or keep it as a string if `types` calls for that."""
    if types == {"string"}:
        return text
    try:
        value = _literal(text)
    except ValueError:
        return text
    is_meant = not isinstance(value, str) and (json_type(value) in types or "string" not in types)
    return value if is_meant else text


def _literal(text: str) -> Any:
    """Parse a value in JSON or in Python's notation. Templates write either."""
    try:
        return msgspec.json.decode(text)
    except ValueError:
        [call] = parse_content(f"[f(value={text})]", "python-call-list", {})
        [value] = call["arguments"].values()
        return value
