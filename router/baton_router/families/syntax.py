"""The terms in which a family of models is described."""

import re
from collections.abc import Callable
from typing import Any

from msgspec import Struct


class ReasoningSyntax(Struct, kw_only=True, frozen=True):
    sign: str  # found in the source of a template that has this syntax
    open: str
    close: str
    answer: str = ""  # what has to come before the answer's text
    wrappers: tuple[str, ...] = ()  # tags that may enclose the answer after reasoning


class Pairs(Struct, kw_only=True, frozen=True):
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
    name: str
    signs: tuple[str, ...]  # all are found in the source of a template that has this syntax

    # Reading. A call's text runs from an opening marker to a closing one that is outside its strings.
    opens: tuple[str, ...]
    close: str | None  # None: it runs to the next call or the end of the reply
    wrappers: tuple[str, ...] = ()  # markers around a run of calls
    strings: re.Pattern[str]  # a string: the group `quote`, and the group `end` unless the text stops first
    tidy: Callable[[str], str] | None = None  # rewrites what transformers' parser would refuse
    field: dict[str, Any]  # of a transformers response template: the text as one call, or a list of calls
    bare: str | None = None  # the key of the arguments, if a call may be a reply that is just a JSON object

    # Writing: `begin`, then calls joined by `between`, then `end`. NAME and ARGUMENTS are placeholders.
    begin: str = ""  # if empty, no text can come before a call
    forms: tuple[str, ...]  # the ways to write one call
    between: str | None = None  # None: the template can hold only one call in a turn
    end: str = ""
    pairs: Pairs | None = None  # None: the arguments are a JSON object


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
        """All of the syntax, in which to look for the special tokens that it uses."""
        calls, pairs = self.calls, self.calls.pairs
        texts = [*self.markers, calls.begin, *calls.forms, calls.end]
        if pairs:
            texts += [pairs.key, pairs.value, pairs.string or ""]
        return "\0".join(texts)
