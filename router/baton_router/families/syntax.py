"""The types that describe how a family of models writes reasoning and tool calls."""

import re
from collections.abc import Callable
from typing import Any

from msgspec import Struct


class ReasoningSyntax(Struct, kw_only=True, frozen=True):
    sign: str  # a template has this syntax if its source contains this text
    open: str
    close: str
    answer: str = ""  # what has to come before the answer's text
    wrappers: tuple[str, ...] = ()  # tags that may enclose the answer after reasoning


class PairSyntax(Struct, kw_only=True, frozen=True):
    """Arguments that are written one at a time, not as a JSON object. KEY and VALUE are placeholders."""

    key: str
    key_pattern: str  # the keys that can be read back
    value: str = "VALUE"  # written in JSON
    string: str | None = None  # written as it is, with no escapes; None if strings are JSON too
    separator: str = ""
    nested: bool = False  # objects and arrays at any depth use this syntax, with sorted keys

    @property
    def untyped(self) -> bool:
        """Whether only the tool's schema can tell the string "1" from the number."""
        return self.string == self.value


class CallSyntax(Struct, kw_only=True, frozen=True):
    """How a family writes tool calls. The parser uses the fields for reading, and the grammar those for writing."""

    name: str
    signs: tuple[str, ...]  # a template has this syntax if its source contains all of these

    # Reading. A call's text runs from an opening marker to a closing one that is outside its strings.
    opens: tuple[str, ...]
    close: str | None  # None: it runs to the next call or the end of the reply
    wrappers: tuple[str, ...] = ()  # markers that enclose a series of calls
    strings: re.Pattern[str]  # matches a string, with the groups `quote` and, if it is closed, `end`
    tidy: Callable[[str], str] | None = None  # rewrites what transformers' parser would refuse
    field: dict[str, Any]  # a field of a transformers response template that parses a call or a list of calls
    bare: str | None = None  # if a call may be just a JSON object with no marker, the key of its arguments

    # Writing: `begin`, then calls joined by `between`, then `end`. NAME and ARGUMENTS are placeholders.
    begin: str = ""  # if empty, no text can come before a call
    forms: tuple[str, ...]  # the ways to write one call
    between: str | None = None  # None: the template can hold only one call in a turn
    end: str = ""
    pairs: PairSyntax | None = None  # None: the arguments are a JSON object


class Family(Struct, frozen=True):
    reasoning: ReasoningSyntax | None
    calls: CallSyntax

    @property
    def markers(self) -> list[str]:
        """The texts at which a reply can turn from one part to another."""
        markers = [*self.calls.opens, self.calls.close, *self.calls.wrappers]
        if self.reasoning:
            markers += [self.reasoning.open, self.reasoning.close, *self.reasoning.wrappers]
        return [marker for marker in markers if marker]

    @property
    def spelling(self) -> str:
        """All the text that the syntax is made of. It is searched for the special tokens that the family uses."""
        calls, pairs = self.calls, self.calls.pairs
        texts = [*self.markers, calls.begin, *calls.forms, calls.end]
        if pairs:
            texts += [pairs.key, pairs.value, pairs.string or ""]
        return "\0".join(texts)
