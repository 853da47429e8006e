"""Writes a grammar in llguidance's dialect of Lark.

llguidance's lexer is greedy and never backtracks. So free text and the marker that ends it have to be one terminal,
unless that marker is a special token.
"""

import json
import re
from collections.abc import Iterable
from functools import cached_property
from typing import Any

from llguidance import LLMatcher, regex_to_lark

from baton_router.constraints.schemas import SchemaError
from baton_shared.rendering.tokens.marks import any_of

MAX_GRAMMAR_BYTES = 2**20
ANY_TEXT = "/(?s:.*)/"
NOTHING = '""'
WHITESPACE = r" |\n[ \t]{0,40}"  # between JSON tokens; without a bound, a model can write whitespace for ever

_ANY_BYTES = r"~/[^\s\S]/"
_JSON_OPTIONS = {"whitespace_pattern": WHITESPACE}
_PLACE_IN_GRAMMAR = re.compile(r"^at \d+\(\d+\): (failed to compile JSON schema: )?|\n {0,9}\d+ \| .*", re.DOTALL)


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def regex(pattern: str) -> str:
    return f"/{regex_to_lark(pattern, 'dw')}/"


def either(options: Iterable[str], joint: str = " | ") -> str:
    return f"({joint.join(options)})"


def text_without(texts: Iterable[str]) -> str:
    """A terminal's body, for any text that holds none of these."""
    found = " | ".join(map(literal, sorted(set(texts))))
    # The excluded pattern ends in any bytes, rather than any text. That lets llguidance see at once that the terminal
    # can no longer match, instead of searching on.
    return f"({ANY_TEXT} & ~({ANY_TEXT} ({found}) {_ANY_BYTES}))" if found else ANY_TEXT


def json_source(schema: dict[str, Any]) -> str:
    return "%json " + json.dumps({**schema, "x-guidance": _JSON_OPTIONS}, separators=(",", ":"))


def check(grammar: str) -> None:
    """Raise unless llguidance enforces all of the grammar."""
    failed, messages = LLMatcher.validate_grammar_with_warnings(grammar)
    for message in messages:
        if failed or not message.startswith("no tokenizer"):  # token ids are the worker's to check
            raise SchemaError(" ".join(_PLACE_IN_GRAMMAR.sub("", message).split())[:300])


class Lark:
    """Collects the rules of a grammar. Each method returns an expression for use in a rule."""

    def __init__(self, atomic_ids: dict[str, int]) -> None:
        self._atomic_ids = atomic_ids
        self._lines: list[str] = []
        self._names: dict[tuple[str, str], str] = {}
        self._num_bytes = 0

    def reserve(self) -> str:
        """The name of a rule that may refer to itself, to be defined later."""
        self._lines.append("")
        return f"r{len(self._lines) - 1}"

    def define(self, name: str, body: str) -> str:
        self._count(body)
        self._lines.append(f"{name}: {body}")
        return name

    def rule(self, body: str) -> str:
        return self._named("r", body)

    def terminal(self, body: str) -> str:
        return self._named("T", body)

    def json(self, schema: dict[str, Any]) -> str:
        return self.rule(json_source(schema))

    @cached_property
    def json_gap(self) -> str:
        """The whitespace that may stand between two JSON tokens."""
        return self.rule(f"{self.terminal(regex(WHITESPACE))}?")

    def syntax(self, text: str, **slots: str) -> str:
        """An expression for a piece of a family's syntax.

        Special tokens are matched by id, and each placeholder is replaced by its expression in `slots`.
        """
        parts = []
        for piece in self._pieces(text, slots):
            if piece in self._atomic_ids:
                parts.append(f"<[{self._atomic_ids[piece]}]>")
            elif piece:
                parts.append(slots.get(piece) or literal(piece))
        return " ".join(parts) or NOTHING

    def until(self, text: str, end: str, **slots: str) -> str:
        """An expression for text that matches the terminal body `text`, followed by the piece of syntax `end`."""
        plain = self._pieces(end, slots)[0]
        return f"{self.terminal(f'{text} {literal(plain)}')} {self.syntax(end[len(plain) :], **slots)}"

    def _pieces(self, text: str, slots: Iterable[str]) -> list[str]:
        """Split a piece of syntax into a list in which plain text alternates with special tokens and placeholders."""
        return re.split(f"({any_of([*self._atomic_ids, *slots]).pattern})", text)

    def source(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def check_room(self, num_bytes: int) -> None:
        if self._num_bytes + num_bytes > MAX_GRAMMAR_BYTES:
            raise SchemaError(f"its grammar is larger than {MAX_GRAMMAR_BYTES // 1024} KiB")

    def _count(self, body: str) -> None:
        self.check_room(len(body))
        self._num_bytes += len(body)

    def _named(self, prefix: str, body: str) -> str:
        if (prefix, body) in self._names:
            self._count(body)  # repeats count too, which bounds the work as well as the result
        else:
            self._names[prefix, body] = self.define(f"{prefix}{len(self._lines)}", body)
        return self._names[prefix, body]
