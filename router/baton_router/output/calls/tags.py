"""Reads arguments that are written in tags, such as `<parameter=city>Paris</parameter>`, and writes them as JSON.

These syntaxes have no escapes, so a string may hold any tag. A tag ends a value only if what follows it fits too.
"""

import json
import math
from typing import Any

from baton_router.constraints.schemas import argument_types, json_type
from baton_router.families.syntax import CallSyntax
from baton_router.output.calls.scanner import MalformedError, Scanner, Waiting
from baton_router.output.calls.values import JsonText, Notation, ValueReader, read_until, run_without


class TagReader:
    """Reads the arguments of one call, up to the tag that closes the call."""

    def __init__(self, scanner: Scanner, syntax: CallSyntax, tool: dict[str, Any] | None, *, is_exact: bool) -> None:
        """`tool` is None if the request did not offer it. Set `is_exact` if a grammar rules out slips."""
        assert syntax.pairs is not None and syntax.pairs.string is not None
        self._scanner = scanner
        self._syntax = syntax
        self._pairs = syntax.pairs
        self._values = ValueReader(scanner, Notation())
        self._is_offered = tool is not None
        self._is_exact = is_exact
        self._schema = tool.get("parameters") if tool else None
        self._keys: set[str] = set()

        self._key_start = self._pairs.key.partition("KEY")[0]
        self._string_start, _, end = syntax.pairs.string.partition("VALUE")
        self._value_end = end.strip()
        self._is_on_own_lines = end.startswith("\n")  # then one line break on each side is not part of the value
        self._plain = run_without(("\n", self._value_end, self._key_start, *syntax.tails))

    def arguments(self, out: JsonText) -> Waiting[None]:
        scanner = self._scanner
        out.write("{")
        while (key := (yield from scanner.match(self._pairs.key))) is not None:
            key = key.strip()
            out.write_key(key, is_first=not self._keys)
            self._keys.add(key)
            if self._is_on_own_lines:
                yield from scanner.take("\n")
            yield from self._value(key, out)
        yield from scanner.skip_space()
        is_closed = yield from scanner.peek(*self._syntax.tails)
        if not is_closed and not ((self._keys or self._is_offered) and (yield from scanner.is_at_end())):
            raise MalformedError
        out.write("}")

    def _value(self, key: str, out: JsonText) -> Waiting[None]:
        scanner = self._scanner
        if self._pairs.untyped:
            types = argument_types(self._schema, key)
        elif (yield from scanner.take(self._string_start)):
            types = {"string"}
        elif (yield from scanner.take(self._pairs.value.partition("VALUE")[0])):
            types = set()
        else:
            raise MalformedError
        if types == {"string"} or not (yield from self._literal(types, out)):
            out.write('"')
            yield from self._string(out)
            out.write('"')

    def _literal(self, types: set[str], out: JsonText) -> Waiting[bool]:
        """Read a value that is not a string, and its closing tag. If the value is a string, read nothing."""
        scanner, mark = self._scanner, self._scanner.mark()
        yield from scanner.skip_space()
        opening = yield from scanner.peek("[", "{", '"', "'")
        kind = {"[": "array", "{": "object"}.get(opening)
        if "string" not in types and (kind or (opening and not self._pairs.untyped)):
            yield from self._values.value(out)  # it cannot turn out to be a string, so it need not be held back
            yield from scanner.skip_space()
            if not (yield from self._take_value_end(is_line_start=True)):
                raise MalformedError
            return True
        if not opening or kind in types:
            held = JsonText()
            try:
                yield from self._values.value(held)
                text = held.take()
                yield from scanner.skip_space()
                if (kind or _is_meant(text, types)) and (yield from self._take_value_end(is_line_start=True)):
                    out.write_value(text)
                    return True
            except MalformedError:
                pass
        scanner.rewind(mark)
        return False

    def _string(self, out: JsonText) -> Waiting[None]:
        scanner = self._scanner
        if (quotes := self._pairs.verbatim) and (yield from scanner.take(quotes[0])):
            yield from read_until(scanner, quotes[1:], out.write_in_string)
            yield from scanner.take(quotes[1])
        is_line_start, has_passed_end = True, False
        while True:
            has_break = self._is_on_own_lines and bool((yield from scanner.take("\n")))
            is_line_start = is_line_start or has_break or not self._is_on_own_lines
            # A model that has written the closing tag once has not left it out.
            if (yield from self._take_value_end(is_line_start=is_line_start, may_be_missing=not has_passed_end)):
                return
            if has_break:
                out.write_in_string("\n")
                continue
            has_passed_end = has_passed_end or bool((yield from scanner.peek(self._value_end)))
            is_line_start = False
            out.write_in_string((yield from scanner.character()))
            while text := (yield from scanner.some(self._plain)):
                out.write_in_string(text)

    def _take_value_end(self, *, is_line_start: bool, may_be_missing: bool = True) -> Waiting[bool]:
        """Whether the value ends here. If so, its closing tag is read, unless the model has left that out."""
        scanner, mark = self._scanner, self._scanner.mark()
        if (yield from scanner.take(self._value_end)):
            mark_after = scanner.mark()
            yield from scanner.skip_space()
            is_end = bool(
                (yield from scanner.is_at_end())
                or (yield from scanner.peek(*self._syntax.tails))
                or (yield from scanner.match(self._key_start)) is not None
            )
            scanner.rewind(mark_after if is_end else mark)
            return is_end
        if self._is_exact or not may_be_missing:
            return False
        is_end = (is_line_start and (yield from self._is_new_key())) or (yield from self._is_end_of_call())
        scanner.rewind(mark)
        return is_end

    def _is_new_key(self) -> Waiting[bool]:
        """Whether the tag of an argument comes next that the tool has and that the call does not have yet."""
        scanner, mark = self._scanner, self._scanner.mark()
        if not (yield from scanner.peek(self._key_start)):
            return False
        key = yield from scanner.match(self._pairs.key)
        scanner.rewind(mark)
        if key is None or key in self._keys:
            return False
        declared = self._schema.get("properties") if isinstance(self._schema, dict) else None
        return not isinstance(declared, dict) or not declared or key in declared

    def _is_end_of_call(self) -> Waiting[bool]:
        """Whether the call's closing tags come next, and after them another call or the end of the reply."""
        scanner, syntax = self._scanner, self._syntax
        if not (yield from scanner.take(*syntax.tails)):
            return False
        for tail in (*syntax.tails, *syntax.wrappers):
            yield from scanner.take_word(tail)
        yield from scanner.skip_space()
        if (yield from scanner.is_at_end()):
            return True
        for head in syntax.heads:
            if (yield from scanner.match(head)):
                return bool((yield from scanner.take_word(self._key_start, *syntax.tails)))
        return False


def _is_meant(scalar: str, types: set[str]) -> bool:
    """Whether an argument of these types that spells a number or a constant is that, and not a string."""
    try:
        value = json.loads(scalar)
    except ValueError:  # Python refuses an integer with thousands of digits
        return False
    if isinstance(value, float) and math.isinf(value):
        return "string" not in types
    return json_type(value) in types or "string" not in types
