"""Finds stop strings in streamed text, and holds back what may yet become one."""

import re
from collections.abc import Sequence


class StopStrings:
    """Ends a text before the first stop string that is completed, however the text is cut into pieces."""

    __slots__ = ("_held", "_openings", "_stops", "found")

    def __init__(self, stops: Sequence[str]) -> None:
        """There must be at least one stop string, and none may be empty."""
        self._stops = stops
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
            return text[:start]
        for candidate in self._openings.finditer(text, opening.start()):
            tail = text[candidate.start() :]
            if any(stop.startswith(tail) for stop in self._stops):
                self._held = tail
                return text[: candidate.start()]
        self._held = ""
        return text

    def end(self) -> str:
        """Return the text that was held back but did not become a stop string."""
        return self._held
