"""Constraints on an answer as plain text: a regex, a list of choices, or a grammar that the caller wrote.

A caller's grammar is data. It is cut into tokens and only those of plain Lark are written out again, so it cannot
close the block that holds it, name a special token or set an option of llguidance.
"""

import json
import re
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter

from llguidance.gbnf_to_lark import gbnf_to_lark

from baton_router.constraints.enforceable import enforceable
from baton_router.constraints.lark import Lark, either, json_source, literal, regex
from baton_router.constraints.requested import Constraints
from baton_router.constraints.schemas import MAX_PARTS, SchemaError, check_pattern

MAX_GRAMMAR_LENGTH = 2**16
# llguidance follows rules and groups by recursion, and a stack overflow would kill the process.
MAX_RULES = 500
MAX_GROUPS = 1500
MAX_REPETITIONS = 1000  # in one rule: a run of optional parts takes llguidance quadratic time

_GBNF_RULE = re.compile(r"^[ \t]*+[\w-]++[ \t]*+::=", re.MULTILINE)
_LARK_TOKEN = re.compile(
    r"""
      (?P<comment> (?:\#|//)[^\n]* )
    | (?P<json> %json\s* )
    | (?P<regex> /(?:\\.|[^/\\\n])++/ )
    | (?P<name> [A-Za-z_][\w-]*+ )
    | (?P<group> [(\[] )
    | "(?:\\.|[^"\\\n])*+"
    | \{[\d, ]*+\} | ~(?=[ ]*\d)  # repetitions; any other ~ is a negation, which matches more than text
    | %ignore | %import | ->? | : | [\d \t\r\n|)\]?*+!.,]++
    """,
    re.VERBOSE | re.ASCII,
)


@dataclass
class _Rule:
    """The size of a rule or a terminal."""

    length: int = 0
    num_repetitions: int = 0
    names: list[str] = field(default_factory=list)  # those that it uses, once for each use


def text_answer(lark: Lark, constraints: Constraints) -> str | None:
    """The expression for the answer, or None if the request has no such constraint."""
    if constraints.regex is not None:
        check_pattern(constraints.regex)
        return lark.terminal(regex(f"(?:{constraints.regex})"))
    if constraints.choices is not None:
        if not 0 < len(constraints.choices) <= MAX_PARTS:
            raise SchemaError(f"there must be 1 to {MAX_PARTS} choices")
        lark.check_room(sum(map(len, constraints.choices)))
        return lark.terminal(either(map(literal, constraints.choices)))
    if constraints.grammar is not None:
        if len(constraints.grammar) > MAX_GRAMMAR_LENGTH:
            raise SchemaError(f"it is longer than {MAX_GRAMMAR_LENGTH} characters")
        # A nested grammar has its own names and its own %ignore.
        return lark.rule(f"%lark {{\n{_plain_lark(_as_lark(constraints.grammar))}\n}}")
    return None


def _as_lark(source: str) -> str:
    if not (num_rules := len(_GBNF_RULE.findall(source))):
        return source
    _check_num_rules(num_rules)
    try:
        return gbnf_to_lark(source).removeprefix("%llguidance {}")
    except Exception as error:  # the converter raises plain Exceptions
        raise SchemaError(f"it is not valid GBNF: {error!s:.200}") from None


def _plain_lark(source: str) -> str:
    pieces, position, num_groups = [], 0, 0
    rules: dict[str, _Rule] = {}
    name, rule = "", _Rule()
    while position < len(source):
        if not (token := _LARK_TOKEN.match(source, position)):
            found = source[position : position + 20]
            raise SchemaError(f"{found!r} is not plain Lark, which has no special tokens, options or negation")
        piece, position = token[0], token.end()
        match token.lastgroup:
            case "comment":
                piece = ""
            case "regex":
                check_pattern(piece[1:-1])
            case "group":
                num_groups += 1
            case "name":
                name = piece
                rule.names.append(name)
            case "json":
                schema, position = _json_at(source, position)
                pieces.append(json_source(enforceable(schema, is_strict=True)))
                continue
        if piece == ":":
            del rule.names[-1:]  # the last name was that of the rule which starts here
            rule = rules.setdefault(name, _Rule())
        rule.length += len(piece)
        rule.num_repetitions += 0 if piece.startswith('"') else sum(map(piece.count, "?*{~")) + (piece == "[")
        pieces.append(piece)
    _check_num_rules(len(rules))
    if num_groups > MAX_GROUPS:
        raise SchemaError(f"it has more than {MAX_GROUPS} groups in brackets")
    _check_sizes(rules)
    return "".join(pieces)


def _json_at(source: str, position: int) -> tuple[object, int]:
    try:
        return json.JSONDecoder().raw_decode(source, position)
    except ValueError as error:
        raise SchemaError(f"%json is not followed by JSON: {error}") from None


def _check_sizes(rules: dict[str, _Rule]) -> None:
    """llguidance copies a terminal into each terminal that uses it, so a chain of them can double at every link."""
    uses = {
        name: [used for used in rule.names if used in rules] if name.isupper() else [] for name, rule in rules.items()
    }
    try:
        for name in TopologicalSorter(uses).static_order():
            rule = rules[name]
            rule.length += sum(rules[used].length for used in uses[name])
            rule.num_repetitions += sum(rules[used].num_repetitions for used in uses[name])
            if rule.length > MAX_GRAMMAR_LENGTH or rule.num_repetitions > MAX_REPETITIONS:
                limits = f"{MAX_GRAMMAR_LENGTH} characters or {MAX_REPETITIONS} optional and repeated parts"
                raise SchemaError(f"{name:.100}, written out in full, has more than {limits}")
    except CycleError:
        raise SchemaError("a terminal refers to itself") from None


def _check_num_rules(num_rules: int) -> None:
    if num_rules > MAX_RULES:
        raise SchemaError(f"it has more than {MAX_RULES} rules")
