"""Reads the calls that follow an opening marker.

Nothing that has been streamed can be taken back. So a call is held until its name and the start of its first value have
been read. Text that goes wrong before then is no call. If it goes wrong later, the rest is passed on as the model wrote
it. The client then finds that the arguments are not JSON, and does not run the tool with a part of them.
"""

import re
from contextlib import suppress
from typing import Any

from baton_router.families.syntax import CallSyntax
from baton_router.output.calls.scanner import MalformedError, Scanner, Waiting
from baton_router.output.calls.tags import TagReader
from baton_router.output.calls.values import JsonText, Notation, ValueReader, read_until
from baton_router.output.events import Arguments, CallStart, Event

Tools = dict[str, dict[str, Any]]  # each tool's `function` object, by name

_DECORATED_NAME = re.compile(r"(?:functions\.)?(.+?)(?::\d+)?", re.DOTALL)  # Kimi writes functions.NAME:INDEX


class CallReader:
    """Reads from an opening marker to the end of its call, or of its list of calls. Use each reader once."""

    def __init__(self, syntax: CallSyntax, tools: Tools, *, one_call: bool = False, is_exact: bool = False) -> None:
        """Set `is_exact` if a grammar rules out slips."""
        self.scanner = Scanner()  # once the reader is done, this tells the calls' text from the text that follows
        self.is_done = False
        self.has_call = False
        self.is_malformed = False  # a call went wrong after it had started
        self._syntax = syntax
        self._tools = tools
        self._one_call = one_call
        self._is_exact = is_exact
        self._values = ValueReader(self.scanner, _notation(syntax, is_exact))
        self._events: list[Event] = []
        self._parser = self._calls()

        # The call that is being read.
        self._name: str | None = None
        self._arguments = JsonText()
        self._has_started = False

    def feed(self, text: str) -> list[Event]:
        self.scanner.add(text)
        return self._resume()

    def end(self) -> list[Event]:
        """The model has ended its turn."""
        self.scanner.has_ended = True
        return self._resume()

    def cut_off(self) -> list[Event]:
        """The reply has reached its length limit. A call that has a name is reported with its arguments so far."""
        self._arguments.has_value = True
        self._send()
        return self._events

    def _resume(self) -> list[Event]:
        try:
            next(self._parser)
        except StopIteration:
            self.is_done = True
        self._send()
        events, self._events = self._events, []
        return events

    def _send(self) -> None:
        if self._name is None or not self._arguments.has_value:
            return
        if not self._has_started:
            self._has_started = self.has_call = True
            self._events.append(CallStart(self._name))
        if text := self._arguments.take():
            self._events.append(Arguments(text))

    def _calls(self) -> Waiting[None]:
        syntax, scanner = self._syntax, self.scanner
        if not (yield from self._call(syntax.heads, syntax.slips)):
            return
        while not self._one_call and not self.is_malformed and (yield from self._call(syntax.next_heads, ())):
            pass
        while True:
            mark = scanner.mark()
            tail = yield from scanner.take_word(*syntax.tails)
            if not tail:
                scanner.rewind(mark)
            if not tail or tail == syntax.tails[-1]:
                return

    def _call(self, heads: tuple[str, ...], slips: tuple[str, ...]) -> Waiting[bool]:
        """Read one call that begins in any of these ways. If there is none, read nothing."""
        scanner, mark = self.scanner, self.scanner.mark()
        for head in (*heads, *slips):
            try:
                yield from self._call_after(head, must_be_offered=head in slips or self._syntax.bare is not None)
                self._arguments.has_value = True
            except MalformedError:
                if self._name is not None and self._arguments.has_value:
                    self.is_malformed = True
                    yield from read_until(scanner, self._syntax.ends, self._arguments.write_value)
            self._send()
            has_started = self._has_started
            self._name, self._arguments, self._has_started = None, JsonText(), False
            if has_started:
                return True
            scanner.rewind(mark)
        return False

    def _call_after(self, head: str, *, must_be_offered: bool) -> Waiting[None]:
        name = yield from self.scanner.match(head)
        if name is None:
            raise MalformedError
        if not name:
            yield from self._json_call(must_be_offered=must_be_offered)
            return
        name = self._set_name(name, must_be_offered=must_be_offered)
        if self._syntax.pairs and self._syntax.pairs.in_tags:
            tags = TagReader(self.scanner, self._syntax, self._tools.get(name), is_exact=self._is_exact)
            yield from tags.arguments(self._arguments)
        elif name in self._tools and (yield from self._has_no_arguments()):
            self._arguments.write("{}")
        else:
            yield from self._values.arguments(self._arguments)

    def _has_no_arguments(self) -> Waiting[bool]:
        yield from self.scanner.skip_space()
        return bool((yield from self.scanner.peek(*self._syntax.ends)))

    def _json_call(self, *, must_be_offered: bool) -> Waiting[None]:
        """Read an object that holds both the name and the arguments, in either order."""
        values, has_arguments, has_other_keys = self._values, False, False
        if not (yield from self.scanner.take_word("{")):
            raise MalformedError
        while True:
            key = yield from values.key()
            if key == "name" and self._name is None:
                self._set_name((yield from values.string()), must_be_offered=must_be_offered)
            elif key in ("arguments", "parameters") and not has_arguments:
                has_arguments = True
                yield from values.arguments(self._arguments)
            else:
                has_other_keys = has_other_keys or key not in ("id", "type")
                if has_other_keys and must_be_offered:
                    raise MalformedError  # this is a JSON answer, which should stream
                yield from values.value(JsonText())
            if has_arguments and self._name is not None:
                self._arguments.has_value = True
                yield from self._skip_rest_of_object()
                return
            if not (yield from values.has_more("}")):
                break
        if self._name is None or has_other_keys:
            raise MalformedError
        self._arguments.write("{}")

    def _skip_rest_of_object(self) -> Waiting[None]:
        """Skip what follows a whole call in its object, such as an id, or a closing brace too many."""
        scanner = self.scanner
        with suppress(MalformedError):
            while True:
                mark = scanner.mark()
                if not (yield from self._values.has_more("}")):
                    mark = scanner.mark()
                    break
                yield from self._values.key()
                yield from self._values.value(JsonText())
        scanner.rewind(mark)
        while (yield from scanner.match("}")) is not None:
            pass

    def _set_name(self, written: str, *, must_be_offered: bool) -> str:
        undecorated = _DECORATED_NAME.fullmatch(written)
        if undecorated is None:
            raise MalformedError
        name = written if written in self._tools else undecorated[1]
        if must_be_offered and name not in self._tools:
            raise MalformedError
        self._name = name
        return name


def _notation(syntax: CallSyntax, is_exact: bool) -> Notation:
    pairs = syntax.pairs
    if pairs and pairs.nested and pairs.string:
        return Notation(verbatim_quote=pairs.string.partition("VALUE")[0], has_exact_keys=is_exact, ends=syntax.ends)
    return Notation(is_python=pairs is not None and pairs.string is None, ends=syntax.ends)
