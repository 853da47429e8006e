"""Finds stop strings in streamed text, and holds back what may yet become one."""

import re
from collections.abc import Sequence


class StopStrings:
    """Ends a text before the first stop string that is completed, however the text is cut into pieces."""

    __slots__ = ("_held", "_keeps_stop", "_openings", "_stops", "found")

    def __init__(self, stops: Sequence[str], *, keeps_stop: bool = False) -> None:
        """There must be at least one stop string, and none may be empty. `keeps_stop` ends the text after it."""
        self._stops = stops
        self._keeps_stop = keeps_stop
        self._openings = re.compile("[" + "".join(re.escape(stop[0]) for stop in stops) + "]")
        self._held = ""
        self.found: str | None = None

    def add(self, text: str) -> str:
        """Add text, and return what is now certain to come before any stop string. Do not call once `found` is set."""
        text = self._held + text
        opening = self._openings.search(text)
        if opening is None:
            return text
        matches = [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]
        if matches:
            end, start = min(matches)
            self.found, self._held = text[start:end], ""
            return text[: end if self._keeps_stop else start]
        for candidate in self._openings.finditer(text, opening.start()):
            tail = text[candidate.start() :]
            if any(stop.startswith(tail) for stop in self._stops):
                self._held = tail
                return text[: candidate.start()]
        self._held = ""
        return text

    def end(self) -> str:
        """Return the text that was held back but did not become a stop string."""
        held, self._held = self._held, ""
        return held

    def stop_at(self, marker: str) -> str | None:
        """End the text at a marker that is a stop string, whitespace aside.

        The result is the text that is left to show, or None if the marker is no stop string.
        """
        self.found = next((stop for stop in self._stops if stop.strip() == marker), None)
        if self.found is None:
            return None
        return self.end() + (marker if self._keeps_stop else "")
