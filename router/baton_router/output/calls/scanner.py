"""Lets a recursive-descent parser read text that has not all arrived yet.

Each method that needs more text is a generator, and yields until there is enough to decide. So a parser's result does
not depend on how the text is cut into pieces, and no piece is scanned again when the next one arrives.
"""

import re
from collections.abc import Generator
from functools import lru_cache
from typing import TypeVar

from baton_router.families.known import NAME, TAG_KEY

T = TypeVar("T")
Waiting = Generator[None, None, T]

_SPACE = re.compile(r"\s+")
_CHARACTER = re.compile(".", re.DOTALL)
_PLACEHOLDERS = {"NAME": re.compile(NAME), "KEY": re.compile(TAG_KEY), "ANY_ID": re.compile(r"[\w-]+")}


class MalformedError(Exception):
    """The text is not what the syntax calls for."""


class Scanner:
    def __init__(self) -> None:
        self.has_ended = False  # no more text will be added
        self._text = ""
        self._position = 0
        self._read: list[str] = []  # all that has been read, piece by piece

    def add(self, text: str) -> None:
        self._text, self._position = self.unread + text, 0

    @property
    def unread(self) -> str:
        return self._text[self._position :]

    @property
    def read(self) -> str:
        return "".join(self._read)

    def mark(self) -> int:
        """The present place, for `rewind`."""
        return len(self._read)

    def rewind(self, mark: int) -> None:
        text = "".join(self._read[mark:])
        del self._read[mark:]
        if len(text) <= self._position:
            self._position -= len(text)
        else:
            self._text, self._position = text + self.unread, 0

    def is_at_end(self) -> Waiting[bool]:
        while self._position == len(self._text):
            if self.has_ended:
                return True
            yield
        return False

    def some(self, run: re.Pattern[str]) -> Waiting[str]:
        """Read as much of a run of characters as has arrived. The result is empty once the run is over."""
        yield from self.is_at_end()
        match = run.match(self._text, self._position)
        return self._advance(match[0]) if match else ""

    def all(self, run: re.Pattern[str]) -> Waiting[str]:
        """Read a run of characters to its end."""
        pieces = []
        while piece := (yield from self.some(run)):
            pieces.append(piece)
        return "".join(pieces)

    def character(self) -> Waiting[str]:
        """Read one character, which must be there."""
        if character := (yield from self.some(_CHARACTER)):
            return character
        raise MalformedError

    def skip_space(self) -> Waiting[None]:
        yield from self.all(_SPACE)

    def peek(self, *options: str) -> Waiting[str]:
        """The first of `options` that comes next, or an empty string."""
        for option in options:
            while True:
                ahead = self._text[self._position : self._position + len(option)]
                if ahead == option:
                    return option
                if self.has_ended or not option.startswith(ahead):
                    break
                yield
        return ""

    def take(self, *options: str) -> Waiting[str]:
        """Like `peek`, but reads what it finds."""
        return self._advance((yield from self.peek(*options)))

    def take_word(self, *options: str) -> Waiting[str]:
        """Like `take`, but first skips whitespace."""
        yield from self.skip_space()
        return (yield from self.take(*options))

    def match(self, form: str) -> Waiting[str | None]:
        """Read a piece of syntax, such as `<function=NAME>`, with any whitespace between its words and tags.

        The result is the text that stood for NAME or KEY, if the form has one. It is None if the text does not fit,
        and then nothing has been read.
        """
        mark, found = self.mark(), ""
        for word in _words(form):
            yield from self.skip_space()
            run = _PLACEHOLDERS.get(word)
            text = yield from (self.all(run) if run else self.take(word))
            if not text:
                self.rewind(mark)
                return None
            if word in ("NAME", "KEY"):
                found = text
        return found

    def _advance(self, text: str) -> str:
        if text:
            self._position += len(text)
            self._read.append(text)
        return text


@lru_cache(maxsize=1024)
def _words(form: str) -> list[str]:
    return [word for word in re.split(rf"({'|'.join(_PLACEHOLDERS)})|\s+|(?<=>)(?=<)", form) if word]
