"""Builds the grammar of a whole reply in the family's own syntax: optional reasoning, then an answer or tool calls."""

import re
from typing import Any

import msgspec

from baton_router.constraints.arguments import ArgumentGrammar
from baton_router.constraints.enforceable import enforceable
from baton_router.constraints.lark import Lark, check, either, literal, regex, text_without
from baton_router.constraints.requested import Constraints
from baton_router.constraints.schemas import SchemaError, standalone
from baton_router.constraints.text import text_answer
from baton_router.families.known import NAME
from baton_router.output.parser import ReplyFormat, ReplyStart
from baton_shared.errors import RequestError

MAX_SCHEMA_BYTES = 2**19

_GAP = regex(r"\n{0,2}")
_CALL_IDS = {"ANY_ID": regex("[A-Za-z0-9_-]{1,40}"), "ANY_INDEX": regex("[0-9]{1,5}")}
_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}


def reply_grammar(reply_format: ReplyFormat, constraints: Constraints) -> str:
    try:
        source = _ReplyGrammar(reply_format, constraints).source()
        check(source)
    except (SchemaError, RecursionError) as error:
        reason = error if isinstance(error, SchemaError) else "it is nested too deeply"
        subject, param = _at_fault(error, constraints)
        raise RequestError(f"The {subject} cannot be enforced: {reason}. Simplify it.", param=param) from None
    return source


class _ToolError(SchemaError):
    """A fault in one tool's name or schema."""


def _at_fault(error: Exception, constraints: Constraints) -> tuple[str, str]:
    """What could not be enforced, and the field of the request that holds it."""
    if not isinstance(error, _ToolError) and constraints.tool_choice != "required":
        texts = {"regex": constraints.regex, "choice": constraints.choices, "grammar": constraints.grammar}
        for subject, constraint in texts.items():
            if constraint is not None:
                return subject, "structured_outputs"
        if constraints.schema is not None:
            return "schema", "response_format"
    return "schema", "tools"


class _ReplyGrammar:
    def __init__(self, reply_format: ReplyFormat, constraints: Constraints) -> None:
        self._format = reply_format
        self._constraints = constraints
        self._syntax = reply_format.family.calls
        self._lark = Lark(reply_format.markers.atomic_ids)
        # Free text must hold no marker, or the parser would find a call that the grammar has not checked.
        self._text = text_without(reply_format.family.markers)
        self._text_answer = text_answer(self._lark, constraints)
        self._schemas = {
            name: self._enforced_schema(tool)
            for name, tool in reply_format.tools.items()
            if constraints.tool_names is None or name in constraints.tool_names
        }

    def source(self) -> str:
        if len(msgspec.json.encode([self._constraints.schema, self._schemas])) > MAX_SCHEMA_BYTES:
            raise SchemaError(f"it is larger than {MAX_SCHEMA_BYTES // 1024} KiB")
        endings = [] if self._constraints.tool_choice == "required" else [self._answer()]
        endings += [self._calls()] if self._schemas else []
        return self._lark.source(f"{self._reasoning()} {either(endings)}")

    def _enforced_schema(self, tool: dict[str, Any]) -> Any:
        if not tool.get("strict") and self._constraints.tool_choice != "required":
            return {"type": "object"}
        return tool.get("parameters") or _NO_ARGUMENTS

    def _reasoning(self) -> str:
        syntax, start = self._format.family.reasoning, self._format.start
        if syntax is None or start is ReplyStart.ANSWER:
            return ""
        rest = self._lark.until(self._text, syntax.close)
        if self._text_answer and not syntax.answer:
            rest += f" {_GAP}"  # the parser drops these line breaks, so they are no part of the answer
        if start is ReplyStart.REASONING:
            return rest
        opening = self._lark.syntax(syntax.open) if syntax.answer else self._lark.until(_GAP, syntax.open)
        return f"({opening} {rest})?"

    def _answer(self) -> str:
        lark, reasoning, schema = self._lark, self._format.family.reasoning, self._constraints.schema
        lead = lark.syntax(reasoning.answer) if reasoning else ""
        if self._text_answer:
            return f"{lead} {self._text_answer}"
        if schema is None:
            not_a_call = " & ~" + regex(r"\s*\{(?s:.*)") if self._syntax.bare else ""
            return f"{lead} {lark.terminal(self._text + not_a_call)}"
        gap = _GAP if reasoning and not reasoning.answer else ""
        return f"{lead} {gap} {lark.json(enforceable(schema, self._constraints.is_schema_strict))}"

    def _calls(self) -> str:
        lark, syntax, constraints = self._lark, self._syntax, self._constraints
        call = lark.rule(" | ".join(self._call(name, schema) for name, schema in self._schemas.items()))
        more = "" if self._format.one_call else f"({lark.syntax(syntax.between or '', **_CALL_IDS)} {call})*"
        may_speak_first = constraints.tool_choice == "auto" and constraints.schema is None and not self._text_answer
        begin = lark.until(self._text if may_speak_first else _GAP, syntax.begin, **_CALL_IDS) if syntax.begin else ""
        return f"{begin} {call} {more} {lark.syntax(syntax.end)}"

    def _call(self, name: str, schema: Any) -> str:
        lark, syntax = self._lark, self._syntax
        try:
            if not re.fullmatch(NAME, name):
                raise SchemaError("its name has a space, a bracket or a quote")
            if not isinstance(schema, dict):
                raise SchemaError("the parameters are not an object")
            is_strict = bool(self._format.tools[name].get("strict"))
            if syntax.bare and self._constraints.tool_choice != "required":
                arguments = self._call_beside_answer(name, syntax.bare, enforceable(schema, is_strict))
            else:
                arguments = ArgumentGrammar(lark, syntax.pairs, schema, is_strict).arguments()
                if syntax.bare:
                    head = ["{", '"name"', ":", literal(name), ",", literal(syntax.bare), ":"]
                    arguments = f" {lark.json_gap} ".join([*map(literal, head), arguments, literal("}")])
        except SchemaError as error:
            raise _ToolError(f"in the tool {name!r:.100}, {error}") from None
        return either(lark.syntax(form, NAME=literal(name), ARGUMENTS=arguments, **_CALL_IDS) for form in syntax.forms)

    def _call_beside_answer(self, name: str, arguments_key: str, schema: dict[str, Any]) -> str:
        """A call with no marker as one JSON schema, so that the lexer can tell it from a JSON answer."""
        properties = {"name": {"const": name}, arguments_key: {"allOf": [schema], "type": "object"}}
        return self._lark.json(
            standalone(_NO_ARGUMENTS | {"properties": properties, "required": [*properties]}, schema)
        )
