"""The parser for gpt-oss, whose reply is a series of messages, each with a header that says what it is."""

import re

from baton_router.families.known import NAME
from baton_router.output.events import Event, Reasoning, Text
from baton_router.output.parser import ReplyFormat, ReplyParser, ReplyStart


class ChannelParser(ReplyParser):
    _HEADER_WORDS = re.compile(r"<\|\w+\|>|\b(?:assistant|analysis|commentary|final)")
    _RECIPIENT = re.compile(f"to={NAME}")

    def __init__(self, reply_format: ReplyFormat, *, keeps_special: bool = False) -> None:
        super().__init__(reply_format, keeps_special=keeps_special)
        is_in_message = reply_format.prefilled or reply_format.start is ReplyStart.REASONING
        self._header: list[str] | None = None if is_in_message else []

    def finish(self, *, is_cut_off: bool = False) -> list[Event]:
        if not (is_cut_off and len(self._held) > 1):
            self._on_pieces(self._format.markers.split_last(self._held))
        self._held, header, self._header = "", "".join(self._header or ()), None
        is_cut_header = is_cut_off and header.lstrip().startswith(("<|", "to="))
        if not self.done and not is_cut_header and self._HEADER_WORDS.sub("", header).strip():
            self._begin(Text)  # it was not a header after all
            self._emit_text(self._as_text(header))
        return super().finish(is_cut_off=is_cut_off)

    def _on_text(self, text: str) -> None:
        if self._header is None:
            super()._on_text(text)
        else:
            self._header.append(text)

    def _on_marker(self, marker: str) -> None:
        if self._call is not None:
            self._on_call_events(self._call.feed(marker))
            return
        if self._header is None:
            if self._stops_at(marker):
                return
            self._header = []
        self._header.append(marker)
        if marker.endswith("<|message|>"):
            header, self._header = "".join(self._header), None
            recipient = self._RECIPIENT.search(header)
            kind = Reasoning if "analysis" in header and not recipient else Text
            if kind is not self._kind:
                self._begin(kind)
            if recipient and self._format.tools:
                self._open_call(f"{recipient[0]} ")
            elif recipient:
                self._emit_text(f"{recipient[0]} ")
