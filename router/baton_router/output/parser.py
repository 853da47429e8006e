"""Sorts one choice's text into reasoning, answer and tool calls as it arrives.

This module finds where each call begins and ends, and transformers' parser then reads the complete call. That parser is
not used to find calls, for two reasons: fed token by token, it copies the whole reply each time, and it mistakes a
marker inside a string for the end of the call.
"""

import re
from enum import Enum, auto

from msgspec import Struct

from baton_router.families.markers import Markers
from baton_router.families.syntax import Family
from baton_router.output.calls import CallReader, Tools
from baton_router.output.events import Event, Reasoning, Text


class ReplyStart(Enum):
    """The part of the reply in which the model starts, given how the prompt ends."""

    FREE = auto()  # the model decides whether to reason
    REASONING = auto()  # the prompt has already opened the reasoning
    ANSWER = auto()  # reasoning is over or turned off


class ReplyFormat(Struct, kw_only=True, frozen=True):
    """What is known about a reply's format before its first token. The parser and the grammar both follow it."""

    family: Family
    markers: Markers
    reader: CallReader
    start: ReplyStart
    prefilled: bool  # the prompt already holds some text of the part in which the reply starts
    tools: Tools  # empty if the reply is not to be searched for tool calls
    one_call: bool
    is_json: bool  # a grammar makes the answer JSON, whose strings may spell any marker


class ReplyParser:
    """Turns streamed text into events. The result does not depend on how the text is cut into pieces.

    Whitespace around the reasoning and around tool calls is dropped.
    """

    def __init__(self, reply_format: ReplyFormat) -> None:
        self.done = False  # only one call was allowed and it has been reported, so the rest is ignored
        self._format = reply_format
        self._syntax = reply_format.family.calls
        self._events: list[Event] = []
        self._held = ""  # text that is held back because it may be the beginning of a marker

        self._kind: type[Text | Reasoning] = Reasoning if reply_format.start is ReplyStart.REASONING else Text
        self._has_text = reply_format.prefilled  # whether the current part has any text yet
        self._after_marker = self._has_reasoned = self._kind is Reasoning
        self._space: list[str] = []  # trailing whitespace, which is held back until more text follows it

        self._call: list[str] | None = None  # inside a call: its opening marker and the pieces of text since
        self._num_scanned = 0  # how many of those pieces have been scanned for strings
        self._quote = ""  # the opening quote of a string that the scanned pieces have not closed

    def feed(self, text: str) -> list[Event]:
        markers = self._format.markers
        if self._held or markers.may_be_in(text):
            pieces, self._held = markers.split(self._held + text)
            self._on_pieces(pieces)
        elif not self.done:
            self._on_text(text)
        events, self._events = self._events, []
        return events

    def finish(self) -> list[Event]:
        self._on_pieces(self._format.markers.split_last(self._held))
        if not self.done:
            self._end_reply()
        return self._events

    def _on_pieces(self, pieces: list[str]) -> None:
        """Handle a list in which plain text and markers alternate."""
        for index, piece in enumerate(pieces):
            if self.done:
                return
            if index % 2 == 0 or (self._format.is_json and self._kind is Text and self._has_text):
                self._on_text(piece)
            else:
                self._on_marker(piece)

    def _on_marker(self, marker: str) -> None:
        syntax, reasoning = self._syntax, self._format.family.reasoning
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
        elif self._kind is Text and self._format.tools and marker in syntax.opens:
            self._open_call(marker)
        elif not self._is_wrapper(marker):
            self._on_text(self._format.markers.without_special(marker))

    def _is_wrapper(self, marker: str) -> bool:
        reasoning = self._format.family.reasoning
        if reasoning and self._has_reasoned and marker in reasoning.wrappers:
            return True
        return bool(self._format.tools) and marker in self._syntax.wrappers

    def _on_text(self, text: str) -> None:
        if self._call is not None:
            self._call.append(text)
        elif self._has_text or not self._begins_bare_call(text):
            self._emit_text(text)
        else:
            self._open_call("", text)

    def _begins_bare_call(self, text: str) -> bool:
        return bool(self._syntax.bare and self._format.tools) and self._kind is Text and text.lstrip()[:1] == "{"

    def _emit_text(self, text: str) -> None:
        """Emit text as reasoning or answer, but hold back its trailing whitespace."""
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
        """Whether the call's text so far ends inside a string.

        Only the new pieces are scanned, so that a string full of markers still takes linear time.
        """
        text = self._quote + "".join(call[self._num_scanned :])
        self._num_scanned, self._quote = len(call), ""
        for string in self._syntax.strings.finditer(text):
            self._quote = "" if string["end"] else string["quote"]
        return bool(self._quote)

    def _end_call(self, close: str | None) -> None:
        """Emit the call, or emit its text as ordinary text if it is malformed. `close` is None if it was not closed."""
        assert self._call is not None
        opening, text = self._call[0], "".join(self._call[1:])
        self._call = None
        is_whole = close is not None or self._syntax.close is None
        tools = self._format.tools
        calls = self._format.reader.read(text, tools) if is_whole and tools else []
        if calls:
            self.done = self._format.one_call
            self._events += calls[:1] if self.done else calls
            self._begin(Text)
        else:
            self._emit_text(self._format.markers.without_special(opening + text + (close or "")))

    def _end_reply(self) -> None:
        if self._call is not None:
            self._end_call(None)
        if self._space and (self._has_text or not self._after_marker):
            self._events.append(self._kind("".join(self._space)))


class ChannelParser(ReplyParser):
    """The parser for gpt-oss, whose reply is a series of messages, each with a header that says what it is."""

    _HEADER_WORDS = re.compile(r"<\|\w+\|>|\b(?:assistant|analysis|commentary|final)")

    def __init__(self, reply_format: ReplyFormat) -> None:
        super().__init__(reply_format)
        is_in_message = reply_format.prefilled or reply_format.start is ReplyStart.REASONING
        self._header: list[str] | None = None if is_in_message else []

    def _on_text(self, text: str) -> None:
        if self._header is None:
            super()._on_text(text)
        else:
            self._header.append(text)

    def _on_marker(self, marker: str) -> None:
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
            self._begin(Text)  # it was not a header after all, or it was the header of a call that was cut off
            self._emit_text(self._format.markers.without_special(header))
        super()._end_reply()
