"""Terminals for the values that a family writes with no quotes or escapes."""

import json
import re
from typing import Any

from baton_router.constraints.lark import ANY_TEXT, either, literal, regex, text_without
from baton_router.constraints.patterns import FORMATS
from baton_router.constraints.schemas import json_type
from baton_router.constraints.unions import Leaf

SCALARS = {  # the texts that are read as these types
    "null": "null|None",
    "boolean": "true|false|True|False",
    "integer": r"-?(0|[1-9]\d*)",
    "number": r"-?(0|[1-9]\d*)(\.\d+)?([eE][+-]?\d+)?",
}
_BRACKETS = {"array": r"\[(?s:.*)", "object": r"\{(?s:.*)"}


def scalar(leaf: Leaf, name: str) -> str:
    """A terminal's body for the values of the type `name`. It does not enforce a number's bounds."""
    listed = [either(literal(json.dumps(value)) for value in values) for values in _listed(leaf, name)]
    return either(listed or [regex(SCALARS[name])], " & ")


def string(leaf: Leaf, end: str, unlike: set[str]) -> str:
    """A terminal's body for a string that does not hold `end`, and is not mistaken for the types in `unlike`."""
    parts = [text_without([end]), *(either(map(literal, values)) for values in _listed(leaf, "string"))]
    for node in leaf.nodes:
        if node.keys() & {"minLength", "maxLength"}:
            parts.append(f"/(?s:.){{{node.get('minLength', 0)},{node.get('maxLength', '')}}}/")
        if "pattern" in node:
            parts.append(matching(node["pattern"]))
        if "format" in node:
            parts.append(regex(FORMATS[node["format"]]))
    if lookalikes := [pattern for name, pattern in (SCALARS | _BRACKETS).items() if name in unlike]:
        parts.append("~" + regex(rf"\s*({'|'.join(lookalikes)})\s*"))
    return either(parts, " & ")


def matching(pattern: str) -> str:
    # A JSON schema's pattern may match anywhere in a string, but a terminal has to match all of it. So any text is
    # allowed on each side that has no anchor. A side that may have one gets none, which can only be stricter.
    head = "" if re.search(r"(?<!\[)\^|\\A", pattern) else ANY_TEXT
    tail = "" if re.search(r"\$|\\z", pattern) else ANY_TEXT
    return f"({head} {regex(f'(?:{pattern})')} {tail})"


def _listed(leaf: Leaf, name: str) -> list[list[Any]]:
    return [[value for value in values if json_type(value) == name] for values in leaf.listed()]
