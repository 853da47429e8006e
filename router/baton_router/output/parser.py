"""Sorts one choice's text into reasoning, answer and tool calls as it arrives.

This module finds where each call begins. A `CallReader` takes the text from there until the call is over.
"""

from enum import Enum, auto

from msgspec import Struct

from baton_router.families.markers import Markers
from baton_router.families.syntax import Family
from baton_router.output.calls.reader import CallReader, Tools
from baton_router.output.events import CallStart, Event, Reasoning, Text
from baton_router.output.stops import StopStrings


class ReplyStart(Enum):
    """The part of the reply in which the model starts, given how the prompt ends."""

    FREE = auto()  # the model decides whether to reason
    REASONING = auto()  # the prompt has already opened the reasoning
    ANSWER = auto()  # reasoning is over or turned off


class ReplyFormat(Struct, kw_only=True, frozen=True):
    """What is known about a reply's format before its first token. The parser and the grammar both follow it."""

    family: Family
    markers: Markers
    start: ReplyStart
    prefilled: bool  # the prompt already holds some text of the part in which the reply starts
    tools: Tools  # empty if the reply is not to be searched for tool calls
    one_call: bool
    is_constrained: bool  # a grammar rules out slips
    limits_answer: bool  # the grammar gives the answer a form, such as JSON, in which it may spell any marker


class ReplyParser:
    """Turns streamed text into events. The result does not depend on how the text is cut into pieces.

    Whitespace around the reasoning and around tool calls is dropped.
    """

    def __init__(self, reply_format: ReplyFormat, *, keeps_special: bool = False) -> None:
        """Set `keeps_special` to leave in the text those special tokens that mean nothing where they stand."""
        self.done = False  # a stop string or the only allowed call has ended the reply, so the rest is ignored
        self.stops: StopStrings | None = None  # searched for in the answer from when they are set
        self._format = reply_format
        self._syntax = reply_format.family.calls
        self._as_text = str if keeps_special else reply_format.markers.without_special
        self._events: list[Event] = []
        self._held = ""  # text that is held back because it may be the beginning of a marker

        self._kind: type[Text | Reasoning] = Reasoning if reply_format.start is ReplyStart.REASONING else Text
        self._has_text = reply_format.prefilled  # whether the current part has any text yet
        self._after_marker = self._has_reasoned = self._kind is Reasoning
        self._pending: list[str] = []  # trailing whitespace and drafts, which are held back until more text follows

        self._call: CallReader | None = None
        self._opening = ""  # the text that opened that call
        # A call inside the reasoning is a draft, unless the turn ends with it. These are the events of the drafts
        # whose text is pending, or None if nothing but whitespace is.
        self._drafts: list[Event] | None = None

    def feed(self, text: str) -> list[Event]:
        markers = self._format.markers
        if self._held or markers.may_be_in(text):
            pieces, self._held = markers.split(self._held + text)
            self._on_pieces(pieces)
        elif not self.done:
            self._on_text(text)
        events, self._events = self._events, []
        return events

    def finish(self, *, is_cut_off: bool = False) -> list[Event]:
        """End the reply. Set `is_cut_off` if the length limit has ended it, and not the model."""
        if not (is_cut_off and self._is_held_markup()):
            self._on_pieces(self._format.markers.split_last(self._held))
        if is_cut_off:
            self._cut_off()
        while self._call is not None and not self.done:
            self._on_call_events(self._call.end())
        if self._drafts and not self.done:
            self._report_drafts(self._drafts)
        if self.stops and self._pending and not (self._has_text or self._after_marker):
            self._has_text = True  # the answer is only whitespace, which has not been searched yet
            self._emit_text(self._take_pending())
        self._end_part()
        if self._pending and (self._has_text or not self._after_marker):
            self._events.append(self._kind(self._take_pending()))
        return self._events

    def _on_pieces(self, pieces: list[str]) -> None:
        """Handle a list in which plain text and markers alternate."""
        for index, piece in enumerate(pieces):
            if self.done:
                return
            if index % 2 == 0 or (self._format.limits_answer and self._kind is Text and self._has_text):
                self._on_text(piece)
            else:
                self._on_marker(piece)

    def _on_marker(self, marker: str) -> None:
        reasoning = self._format.family.reasoning
        is_reasoning_end = reasoning is not None and marker == reasoning.close
        if self._call is not None:
            if not (is_reasoning_end and self._kind is Reasoning):
                self._on_call_events(self._call.feed(marker))
                return
            self._abandon_call(self._call)
        if (is_reasoning_end or self._kind is Text) and self._stops_at(marker):
            return
        if is_reasoning_end and (self._kind is Reasoning or not self._has_text):
            self._begin(Text)
        elif reasoning and marker == reasoning.open and not self._has_text:
            self._has_reasoned = True
            self._begin(Reasoning)
        elif self._format.tools and marker in self._syntax.opens:
            self._open_call(marker)
        elif self._format.tools and marker in self._syntax.wrappers:
            if self._kind is Reasoning:
                self._hold_draft(marker)
        elif not (reasoning and self._has_reasoned and marker in reasoning.wrappers):
            self._on_text(self._as_text(marker))

    def _on_text(self, text: str) -> None:
        if self._call is not None:
            self._on_call_events(self._call.feed(text))
        elif self._has_text or not self._begins_bare_call(text):
            self._emit_text(text)
        else:
            space, brace, rest = text.partition("{")
            self._emit_text(space)
            self._open_call(brace)
            self._on_text(rest)

    def _begins_bare_call(self, text: str) -> bool:
        return bool(self._syntax.bare and self._format.tools) and self._kind is Text and text.lstrip()[:1] == "{"

    def _emit_text(self, text: str, *, is_searched: bool = False) -> None:
        """Emit text as reasoning or answer, but hold back its trailing whitespace."""
        if self.stops and self._kind is Text and not is_searched:
            text = self._before_stop(self.stops, text)
        visible = text.rstrip()
        if visible:
            trailing = text[len(visible) :]
            if self._pending:
                visible = "".join(self._pending) + visible
                self._pending.clear()
                self._drafts = None
            if not self._has_text:
                self._has_text = True
                visible = visible.lstrip("\n") if self._after_marker else visible
            self._events.append(self._kind(visible))
            text = trailing
        if text:
            self._pending.append(text)

    def _take_pending(self) -> str:
        text, self._pending = "".join(self._pending), []
        return text

    def _before_stop(self, stops: StopStrings, text: str) -> str:
        """The part of the answer's next text that is certain to come before any stop string."""
        if not self._has_text:
            if not text.strip():
                return text  # this may yet turn out to be the whitespace around a marker
            self._has_text = True
            text = self._take_pending() + text
            text = text.lstrip("\n") if self._after_marker else text
        text = stops.add(text)
        self.done = self.done or stops.found is not None
        return text

    def _stops_at(self, marker: str) -> bool:
        """End the reply if the marker is a stop string."""
        if self.stops is None or (rest := self.stops.stop_at(marker)) is None:
            return False
        self.done = True
        self._release_drafts()
        self._emit_text(self._as_text(rest), is_searched=True)
        return True

    def _begin(self, kind: type[Text | Reasoning]) -> None:
        self._end_part()
        self._kind, self._has_text, self._after_marker = kind, False, True
        self._pending.clear()

    def _end_part(self) -> None:
        """Emit what was held back in case it became a call or a stop string."""
        self._release_drafts()
        if self.stops:
            self._emit_text(self.stops.end(), is_searched=True)

    def _open_call(self, opening: str) -> None:
        reply_format = self._format
        if self._kind is Text:
            self._end_part()
        else:
            self._drafts = self._drafts or []
        one_call = reply_format.one_call and self._kind is Text
        self._opening = opening
        self._call = CallReader(
            self._syntax, reply_format.tools, one_call=one_call, is_exact=reply_format.is_constrained
        )
        self._on_call_events(self._call.feed(opening))

    def _on_call_events(self, events: list[Event]) -> None:
        call = self._call
        assert call is not None
        (self._events if self._drafts is None else self._drafts).extend(events)
        if not call.is_done:
            return
        self._call, rest = None, call.scanner.unread
        if not call.has_call:
            self._emit_text(self._as_text(self._opening))
            self._release_drafts()
            rest = rest.removeprefix(self._opening)
        elif self._kind is Text:
            self._begin(Text)
            self.done = self._format.one_call or self._is_stop_string(self._syntax.close)
        else:
            self._hold_draft(call.scanner.read)
            if call.is_malformed:
                self._release_drafts()
        self._on_pieces(self._format.markers.split_last(rest))

    def _is_stop_string(self, marker: str | None) -> bool:
        return bool(marker and self.stops and self.stops.stop_at(marker) is not None)

    def _abandon_call(self, call: CallReader) -> None:
        """Take the text of a call that has not ended for ordinary text."""
        self._call = None
        self._emit_text(self._as_text(call.scanner.read + call.scanner.unread))

    def _hold_draft(self, text: str) -> None:
        self._drafts = self._drafts or []
        self._pending.append(self._as_text(text))

    def _release_drafts(self) -> None:
        """Emit the drafts as the reasoning that they have turned out to be."""
        if self._drafts is not None:
            self._drafts = None
            self._emit_text(self._take_pending())

    def _report_drafts(self, events: list[Event]) -> None:
        """Emit the drafts as calls, because the turn has ended with them."""
        starts = [index for index, event in enumerate(events) if isinstance(event, CallStart)]
        self._events += events[: starts[1]] if self._format.one_call and len(starts) > 1 else events
        self._drafts = None
        self._begin(Text)

    def _is_held_markup(self) -> bool:
        """Whether the text that is held back is the beginning of a marker of the call syntax."""
        if self._kind is Reasoning or not self._format.tools or (self._format.limits_answer and self._has_text):
            return False
        return len(self._held) > 1 and any(marker.startswith(self._held) for marker in self._syntax.ends)

    def _cut_off(self) -> None:
        call = self._call
        if call is not None and self._kind is Text:
            self._events += call.cut_off()
            if call.has_call or self._opening != "{":  # without a marker or a name, it may be a JSON answer
                self._call = None
                self._begin(Text)
        if self._call is not None:
            self._abandon_call(self._call)
        self._release_drafts()
