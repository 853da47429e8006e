"""One choice's text, sorted into reasoning, answer and calls as it arrives.

transformers' parser reads each finished call. It does not find them: fed token by token it copies all of the reply
each time, and it takes a marker inside a string for the end of the call.
"""

import re
from enum import Enum, auto

from msgspec import Struct

from baton_router.families.markers import Markers
from baton_router.families.syntax import Family
from baton_router.output.calls import CallReader, Tools
from baton_router.output.events import Event, Reasoning, Text


class Opening(Enum):
    """Where the prompt leaves the reply."""

    FREE = auto()  # it may reason or not
    REASONING = auto()  # reasoning has been opened
    ANSWER = auto()  # reasoning is over or turned off


class Expected(Struct, kw_only=True, frozen=True):
    """What is known of a reply before its first token."""

    family: Family
    markers: Markers
    reader: CallReader
    start: Opening
    prefilled: bool  # the part that it starts in already has text
    tools: Tools  # empty if it is not to be searched for calls
    one_call: bool
    is_json: bool  # a grammar makes the answer JSON, whose strings may spell any marker


class ReplyParser:
    """The events do not depend on how the text is cut. The space around reasoning and calls belongs to neither."""

    def __init__(self, expected: Expected) -> None:
        self.done = False  # the one call that was wanted is out, and the rest is ignored
        self._expected = expected
        self._syntax = expected.family.calls
        self._events: list[Event] = []
        self._held = ""  # may be the beginning of a marker

        self._kind: type[Text | Reasoning] = Reasoning if expected.start is Opening.REASONING else Text
        self._has_text = expected.prefilled  # in the present part
        self._after_marker = self._has_reasoned = self._kind is Reasoning
        self._space: list[str] = []  # sent only if more text follows it

        self._call: list[str] | None = None  # the opening marker and the pieces since
        self._num_scanned = 0  # of those pieces, for strings
        self._quote = ""  # that the scanned pieces leave open

    def feed(self, text: str) -> list[Event]:
        markers = self._expected.markers
        if self._held or markers.may_be_in(text):
            pieces, self._held = markers.split(self._held + text)
            self._sort(pieces)
        elif not self.done:
            self._take(text)
        events, self._events = self._events, []
        return events

    def finish(self) -> list[Event]:
        self._sort(self._expected.markers.split_last(self._held))
        if not self.done:
            self._end_reply()
        return self._events

    def _sort(self, pieces: list[str]) -> None:
        for index, piece in enumerate(pieces):
            if self.done:
                return
            if index % 2 == 0 or (self._expected.is_json and self._kind is Text and self._has_text):
                self._take(piece)
            else:
                self._meet(piece)

    def _meet(self, marker: str) -> None:
        syntax, reasoning = self._syntax, self._expected.family.reasoning
        if self._call is not None:
            if (marker != syntax.close and marker not in syntax.opens) or self._is_in_string(self._call):
                self._call.append(marker)
            elif marker == syntax.close:
                self._end_call(marker)
            else:
                self._end_call(None)
                self._open_call(marker)
        elif reasoning and marker == reasoning.close and (self._kind is Reasoning or not self._has_text):
            self._begin(Text)
        elif reasoning and marker == reasoning.open and not self._has_text:
            self._has_reasoned = True
            self._begin(Reasoning)
        elif self._kind is Text and self._expected.tools and marker in syntax.opens:
            self._open_call(marker)
        elif not self._is_wrapper(marker):
            self._take(self._expected.markers.without_special(marker))

    def _is_wrapper(self, marker: str) -> bool:
        reasoning = self._expected.family.reasoning
        if reasoning and self._has_reasoned and marker in reasoning.wrappers:
            return True
        return bool(self._expected.tools) and marker in self._syntax.wrappers

    def _take(self, text: str) -> None:
        if self._call is not None:
            self._call.append(text)
        elif self._has_text or not self._begins_bare_call(text):
            self._say(text)
        else:
            self._open_call("", text)

    def _begins_bare_call(self, text: str) -> bool:
        return bool(self._syntax.bare and self._expected.tools) and self._kind is Text and text.lstrip()[:1] == "{"

    def _say(self, text: str) -> None:
        visible = text.rstrip()
        if visible:
            trailing = text[len(visible) :]
            if self._space:
                visible = "".join(self._space) + visible
                self._space.clear()
            if not self._has_text:
                self._has_text = True
                visible = visible.lstrip("\n") if self._after_marker else visible
            self._events.append(self._kind(visible))
            text = trailing
        if text:
            self._space.append(text)

    def _begin(self, kind: type[Text | Reasoning]) -> None:
        self._kind, self._has_text, self._after_marker = kind, False, True
        self._space.clear()

    def _open_call(self, marker: str, text: str = "") -> None:
        self._call, self._num_scanned, self._quote = [marker, text], 1, ""

    def _is_in_string(self, call: list[str]) -> bool:
        """Scans only what is new, so that a string full of markers still takes linear time."""
        text = self._quote + "".join(call[self._num_scanned :])
        self._num_scanned, self._quote = len(call), ""
        for string in self._syntax.strings.finditer(text):
            self._quote = "" if string["end"] else string["quote"]
        return bool(self._quote)

    def _end_call(self, close: str | None) -> None:
        """Report the call, or else give its text back. `close` is None if no closing marker came."""
        assert self._call is not None
        opening, text = self._call[0], "".join(self._call[1:])
        self._call = None
        is_whole = close is not None or self._syntax.close is None
        tools = self._expected.tools
        calls = self._expected.reader.read(text, tools) if is_whole and tools else []
        if calls:
            self.done = self._expected.one_call
            self._events += calls[:1] if self.done else calls
            self._begin(Text)
        else:
            self._say(self._expected.markers.without_special(opening + text + (close or "")))

    def _end_reply(self) -> None:
        if self._call is not None:
            self._end_call(None)
        if self._space and (self._has_text or not self._after_marker):
            self._events.append(self._kind("".join(self._space)))


class ChannelParser(ReplyParser):
    """gpt-oss writes a run of messages, each with a header that says what it is."""

    _HEADER_WORDS = re.compile(r"<\|\w+\|>|\b(?:assistant|analysis|commentary|final)")

    def __init__(self, expected: Expected) -> None:
        super().__init__(expected)
        is_in_message = expected.prefilled or expected.start is Opening.REASONING
        self._header: list[str] | None = None if is_in_message else []

    def _take(self, text: str) -> None:
        if self._header is None:
            super()._take(text)
        else:
            self._header.append(text)

    def _meet(self, marker: str) -> None:
        if self._header is None:
            if self._call is not None:
                if self._is_in_string(self._call):
                    self._call.append(marker)
                    return
                self._end_call(None)
            self._header = []
        self._header.append(marker)
        if marker.endswith("<|message|>") and not self.done:
            header, self._header = "".join(self._header), None
            kind = Reasoning if "analysis" in header and "to=" not in header else Text
            if kind is not self._kind:
                self._begin(kind)
            if "to=" in header:
                self._open_call("", header[header.index("to=") :])

    def _end_reply(self) -> None:
        if self._header and self._HEADER_WORDS.sub("", header := "".join(self._header)).strip():
            self._begin(Text)  # not a header after all, or that of a call that was cut off
            self._say(self._expected.markers.without_special(header))
        super()._end_reply()
