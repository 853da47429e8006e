"""The regular expressions of JSON schemas: those that formats stand for, and those that start with a lookahead."""

import re

_DATE = r"\d{4}-((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-9])|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31)"
_TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d{1,9})?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)"
_HOURS = r"T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S)"
_LABEL = r"[A-Za-z\d]([A-Za-z\d-]{0,61}[A-Za-z\d])?"
_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_URI_PART = r"([\w.~!$&'()*+,;=:@/?-]|%[\dA-Fa-f]{2})*"
_HEXTET = r"[\dA-Fa-f]{1,4}"


def _hextets(least: int, most: int) -> str:
    return f"({_HEXTET}(:{_HEXTET}){{{max(least - 1, 0)},{most - 1}}}){'' if least else '?'}" if most else ""


# The formats that are enforced. In JSON, llguidance has its own expressions for the same names.
FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": rf"P((\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)({_HOURS})?|{_HOURS}|\d+W)",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "email": rf"[\w+-]+(\.[\w+-]+)*@{_LABEL}(\.{_LABEL})+",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "ipv6": "|".join([_hextets(8, 8), *(f"{_hextets(count, count)}::{_hextets(0, 7 - count)}" for count in range(8))]),
    "uuid": r"[\dA-Fa-f]{8}(-[\dA-Fa-f]{4}){3}-[\dA-Fa-f]{12}",
    "uri": rf"[A-Za-z][A-Za-z\d+.-]*:{_URI_PART}(#{_URI_PART})?",
}

DECIMAL_START = "^(?!^[-+.]*$)"  # how pydantic's pattern for a Decimal begins

# A JSON schema's patterns can be intersected, but not negated. These are the negative lookaheads of pydantic's
# Decimal and zod's email(), each with a pattern that says the same.
_NEGATIVE_LOOKAHEADS = {
    "(?!^[-+.]*$)": "[^-+.]",
    r"(?!\.)": r"^([^.][\s\S]*)?$",
    r"(?!.*\.\.)": r"^\.?([^.]+\.)*[^.]*$",
}
_STRUCTURE = re.compile(r"\\.|\[(?:\\.|[^\]\\])*+\]?|[()|]", re.DOTALL)


def split_lookaheads(pattern: str) -> list[str]:
    """Turn `^(?=A)B` into the patterns `^A` and `^B`, which a string has to match both of."""
    if not pattern.startswith(("^(?=", "^(?!")):
        return [pattern]
    parts, start, depth = [], 1, 0
    for token in _STRUCTURE.finditer(pattern):
        depth += {"(": 1, ")": -1}.get(token[0], 0)
        if depth == 0 and token[0] == "|":  # the lookaheads apply to the first alternative only
            return [pattern]
        if depth == 0 and token[0] == ")" and pattern.startswith(("(?=", "(?!"), start):
            group, start = pattern[start : token.end()], token.end()
            parts.append(f"^(?:{group[3:]}" if group[2] == "=" else _NEGATIVE_LOOKAHEADS.get(group, f"^{group}"))
    return [*parts, f"^{pattern[start:]}"]
