"""Finds stop strings in streamed text, and holds back what may yet become one."""

import re
from collections.abc import Sequence


class StopStrings:
    """The text ends before the first stop string to be completed, however it is cut into pieces."""

    __slots__ = ("_held", "_openings", "_stops", "found")

    def __init__(self, stops: Sequence[str]) -> None:
        """`stops` is not empty, nor is any of them."""
        self._stops = stops
        self._openings = re.compile("[" + "".join(re.escape(stop[0]) for stop in stops) + "]")
        self._held = ""
        self.found: str | None = None

    def add(self, text: str) -> str:
        """The text that is now certain to precede any stop string. Not to be called once one is `found`."""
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
        """What was held back in vain."""
        return self._held
