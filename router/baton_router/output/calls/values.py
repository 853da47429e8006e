"""Reads values that are written in JSON, in Python's notation or in Gemma's, and writes them as JSON.

The three notations differ only in their quotes, keys and constants, and models mix them. So one reader takes them all.
"""

import json
import re
from collections.abc import Callable

from msgspec import Struct

from baton_router.output.calls.scanner import MalformedError, Scanner, Waiting

_MAX_DEPTH = 100

_CLOSING = {"{": "}", "(": ")", "[": "]"}
_CONSTANTS = {"true": "true", "True": "true", "false": "false", "False": "false", "null": "null", "None": "null"}
_WORD = re.compile(r"[\w.+-]+")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_BARE_KEY = re.compile(r"""[^{}\[\](),:<>"'=]+""")
_EXACT_BARE_KEY = re.compile(r'[^{}\[\],:<>"]+')
_UNESCAPED = {'"': re.compile(r'[^"\\]+'), "'": re.compile(r"[^'\\]+")}
_ESCAPES = {"b": "\b", "f": "\f", "n": "\n", "r": "\r", "t": "\t", "/": "/", "\\": "\\", '"': '"', "'": "'"}
_JSON_CODES = [("u", 4)]  # the escapes that give a character's code, each with its number of digits
_PYTHON_CODES = [*_JSON_CODES, ("x", 2), ("U", 8)]
_HEX_DIGITS = "0123456789abcdefABCDEF"

_quoted = json.JSONEncoder(ensure_ascii=False).encode


class JsonText:
    """The JSON that has been written and not yet sent. A piece never ends inside an escape."""

    def __init__(self) -> None:
        self.has_value = False  # whether any of a value has been written, and not only keys and punctuation
        self._pieces: list[str] = []

    def write(self, punctuation: str) -> None:
        self._pieces.append(punctuation)

    def write_key(self, key: str, *, is_first: bool) -> None:
        self._pieces.append(f"{'' if is_first else ', '}{_quoted(key)}: ")

    def write_value(self, text: str) -> None:
        self.has_value = True
        self._pieces.append(text)

    def write_in_string(self, text: str) -> None:
        self.write_value(_quoted(text)[1:-1])

    def take(self) -> str:
        text = "".join(self._pieces)
        self._pieces.clear()
        return text


class Notation(Struct, kw_only=True, frozen=True):
    """What a family's values have beyond JSON."""

    verbatim_quote: str = ""  # encloses a string that has no escapes
    has_exact_keys: bool = False  # a grammar makes sure that keys have no quotes and end in a colon
    is_python: bool = False
    ends: tuple[str, ...] = ()  # markers at which the model is done with the call, even if it left brackets open


class ValueReader:
    def __init__(self, scanner: Scanner, notation: Notation) -> None:
        self._scanner = scanner
        self._notation = notation
        self._quotes = (*filter(None, [notation.verbatim_quote]), '"', "'")

    def arguments(self, out: JsonText) -> Waiting[None]:
        """Read an object, Python's keyword arguments, or a string that holds an object."""
        if opening := (yield from self._scanner.take_word("{", "(")):
            yield from self._container(opening, out, depth=1)
            return
        inner, held = Scanner(), JsonText()
        inner.add((yield from self.string()))
        inner.has_ended = True
        if not (yield from inner.take_word("{")):
            raise MalformedError
        yield from ValueReader(inner, self._notation)._container("{", held, depth=1)
        if inner.unread.strip():
            raise MalformedError
        out.write_value(held.take())

    def value(self, out: JsonText, depth: int = 1) -> Waiting[None]:
        scanner = self._scanner
        opening = yield from scanner.take_word("{", "[", *self._quotes)
        if opening in _CLOSING:
            yield from self._container(opening, out, depth + 1)
        elif opening:
            out.write('"')
            yield from self._rest_of_string(opening, out.write_in_string)
            out.write('"')
        else:
            mark = scanner.mark()
            word = yield from scanner.all(_WORD)
            if word not in _CONSTANTS and not _NUMBER.fullmatch(word):
                scanner.rewind(mark)
                raise MalformedError
            out.write_value(_CONSTANTS.get(word, word))

    def string(self) -> Waiting[str]:
        if not (quote := (yield from self._scanner.take_word(*self._quotes))):
            raise MalformedError
        pieces: list[str] = []
        yield from self._rest_of_string(quote, pieces.append)
        return "".join(pieces)

    def key(self) -> Waiting[str]:
        """Read a key, with or without quotes, and the colon or equals sign after it."""
        scanner = self._scanner
        yield from scanner.skip_space()
        if self._notation.has_exact_keys:
            key = yield from scanner.all(_EXACT_BARE_KEY)
        elif (yield from scanner.peek(*self._quotes)):
            key = yield from self.string()
        elif not (key := (yield from scanner.all(_BARE_KEY)).strip()):
            raise MalformedError
        if not (yield from scanner.take_word(":", "=")):
            raise MalformedError
        return key

    def has_more(self, closing: str) -> Waiting[bool]:
        """Read what follows an item of an object or array, and return whether another item comes."""
        scanner = self._scanner
        if (yield from scanner.take_word(",")):
            return not (yield from scanner.take_word(closing))
        if (yield from scanner.take(closing)):
            return False
        if (yield from scanner.is_at_end()) or (yield from scanner.peek(*self._notation.ends)):
            return False
        raise MalformedError

    def _container(self, opening: str, out: JsonText, depth: int) -> Waiting[None]:
        if depth > _MAX_DEPTH:
            raise MalformedError
        is_array, closing = opening == "[", _CLOSING[opening]
        out.write("[" if is_array else "{")
        is_first, has_more = True, not (yield from self._scanner.take_word(closing))
        while has_more:
            if is_array:
                out.write("" if is_first else ", ")
            else:
                out.write_key((yield from self.key()), is_first=is_first)
            yield from self.value(out, depth)
            is_first, has_more = False, (yield from self.has_more(closing))
        out.write("]" if is_array else "}")

    def _rest_of_string(self, quote: str, write: Callable[[str], None]) -> Waiting[None]:
        scanner = self._scanner
        if quote not in _UNESCAPED:
            yield from read_until(scanner, (quote,), write)
            if not (yield from scanner.take(quote)):
                raise MalformedError
            return
        while True:
            while text := (yield from scanner.some(_UNESCAPED[quote])):
                write(text)
            if (yield from scanner.character()) == quote:
                return
            write((yield from self._escaped(is_python=self._notation.is_python or quote == "'")))

    def _escaped(self, *, is_python: bool) -> Waiting[str]:
        """The character that a backslash and what follows it stand for."""
        scanner = self._scanner
        if letter := (yield from scanner.take(*_ESCAPES)):
            return _ESCAPES[letter]
        for prefix, num_digits in _PYTHON_CODES if is_python else _JSON_CODES:
            if (code := (yield from self._code(prefix, num_digits))) is not None:
                break
        else:
            return "\\"  # the model forgot to escape the backslash, as in a regular expression's \d
        if 0xD800 <= code < 0xDC00 and 0xDC00 <= (low := (yield from self._code("\\u", 4)) or 0) < 0xE000:
            return chr(0x10000 + ((code - 0xD800) << 10) + low - 0xDC00)
        if 0xD800 <= code < 0xE000 or code > 0x10FFFF:
            raise MalformedError  # this is no character, so it could not be sent
        return chr(code)

    def _code(self, prefix: str, num_digits: int) -> Waiting[int | None]:
        scanner, mark, digits = self._scanner, self._scanner.mark(), ""
        if (yield from scanner.take(prefix)):
            while len(digits) < num_digits and (digit := (yield from scanner.take(*_HEX_DIGITS))):
                digits += digit
        if len(digits) == num_digits:
            return int(digits, 16)
        scanner.rewind(mark)
        return None


def run_without(starts: tuple[str, ...]) -> re.Pattern[str]:
    """A pattern for a run of characters with which none of `starts` begins."""
    characters = "".join(re.escape(text[0]) for text in starts)
    return re.compile(f"[^{characters}]+" if starts else "(?s).+")


def read_until(scanner: Scanner, ends: tuple[str, ...], write: Callable[[str], None]) -> Waiting[None]:
    """Pass on text as it arrives, up to one of `ends` or to the end of the reply."""
    run = run_without(ends)
    while not (yield from scanner.is_at_end()) and not (yield from scanner.peek(*ends)):
        write((yield from scanner.some(run)) or (yield from scanner.character()))
