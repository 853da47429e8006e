"""Builds the grammar of a whole reply in the family's own syntax: optional reasoning, then an answer or tool calls."""

import re
from typing import Any

import msgspec

from baton_router.constraints.arguments import PairGrammar
from baton_router.constraints.lark import MAX_BYTES, Lark, check, either, literal, regex, text_without
from baton_router.constraints.requested import Constraints
from baton_router.constraints.schemas import SchemaError, standalone
from baton_router.families.known import NAME
from baton_router.output.parser import ReplyFormat, ReplyStart
from baton_shared.errors import RequestError

_GAP = regex(r"\n{0,2}")
_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}


def reply_grammar(reply_format: ReplyFormat, constraints: Constraints) -> str:
    try:
        source = _ReplyGrammar(reply_format, constraints).source()
        check(source)
    except (SchemaError, RecursionError) as error:
        reason = error if isinstance(error, SchemaError) else "it is nested too deeply"
        param = "tools" if constraints.schema is None or constraints.tool_choice == "required" else "response_format"
        raise RequestError(f"The schema cannot be enforced: {reason}. Simplify it.", param=param) from None
    return source


class _ReplyGrammar:
    def __init__(self, reply_format: ReplyFormat, constraints: Constraints) -> None:
        self._format = reply_format
        self._constraints = constraints
        self._syntax = reply_format.family.calls
        self._lark = Lark(reply_format.markers.atomic_ids)
        # Free text must hold no marker, or the parser would find a call that the grammar has not checked.
        self._text = text_without(reply_format.family.markers)
        self._schemas = {
            name: self._enforced_schema(tool)
            for name, tool in reply_format.tools.items()
            if constraints.tool_names is None or name in constraints.tool_names
        }

    def source(self) -> str:
        if len(msgspec.json.encode([self._constraints.schema, self._schemas])) > MAX_BYTES:
            raise SchemaError(f"it is larger than {MAX_BYTES // 1024} KiB")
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
        if start is ReplyStart.REASONING:
            return rest
        opening = self._lark.syntax(syntax.open) if syntax.answer else self._lark.until(_GAP, syntax.open)
        return f"({opening} {rest})?"

    def _answer(self) -> str:
        lark, reasoning, schema = self._lark, self._format.family.reasoning, self._constraints.schema
        lead = lark.syntax(reasoning.answer) if reasoning else ""
        if schema is None:
            not_a_call = " & ~" + regex(r"\s*\{(?s:.*)") if self._syntax.bare else ""
            return f"{lead} {lark.terminal(self._text + not_a_call)}"
        gap = _GAP if reasoning and not reasoning.answer else ""
        return f"{lead} {gap} {lark.json(standalone(schema, schema))}"

    def _calls(self) -> str:
        lark, syntax, constraints = self._lark, self._syntax, self._constraints
        call = lark.rule(" | ".join(self._call(name, schema) for name, schema in self._schemas.items()))
        more = "" if self._format.one_call else f"({lark.syntax(syntax.between or '')} {call})*"
        may_speak_first = constraints.tool_choice == "auto" and constraints.schema is None
        begin = lark.until(self._text if may_speak_first else _GAP, syntax.begin) if syntax.begin else ""
        return f"{begin} {call} {more} {lark.syntax(syntax.end)}"

    def _call(self, name: str, schema: Any) -> str:
        lark, syntax = self._lark, self._syntax
        try:
            if not re.fullmatch(NAME, name):
                raise SchemaError("its name has a space, a bracket or a quote")
            if not isinstance(schema, dict):
                raise SchemaError("the parameters are not an object")
            if syntax.pairs:
                arguments = PairGrammar(lark, syntax.pairs, schema).arguments()
            else:
                as_object: dict[str, Any] = {"allOf": [schema], "type": "object"}
                if syntax.bare:  # the whole call is JSON, so that the lexer can tell it from a JSON answer
                    properties = {"name": {"const": name}, syntax.bare: as_object}
                    as_object = _NO_ARGUMENTS | {"properties": properties, "required": list(properties)}
                arguments = lark.json(standalone(as_object, schema))
        except SchemaError as error:
            raise SchemaError(f"in the tool {name!r:.100}, {error}") from None
        return either(lark.syntax(form, NAME=literal(name), ARGUMENTS=arguments) for form in syntax.forms)
