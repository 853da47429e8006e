"""Keeps message text as text, by marking the control tokens that a template writes.

A template's own strings get a mark before each control token, once, when it is compiled. Only a marked token is
encoded as that token. So a caller cannot make one, whatever field holds the text and however the template cuts,
joins or recases it, and no request has to be searched.
"""

import re
from collections.abc import Collection, Iterable

import msgspec

from baton_shared.errors import RequestError

MARK = "\udc00"  # a lone surrogate, which no Unicode text contains

_REASONING_MARKER = re.compile(r"think|thought|reason|<\|channel>|<channel\|>", re.IGNORECASE)


def require_unicode(value: object, param: str) -> None:
    """Refuse a lone surrogate anywhere in `value`: it cannot be tokenized, and it could pass for a mark."""
    try:
        msgspec.json.encode(value)
    except UnicodeEncodeError:
        raise RequestError("The text holds a lone surrogate. Send valid Unicode.", param=param) from None


def unmark(text: str) -> str:
    return text.replace(MARK, "")


def any_of(strings: Iterable[str]) -> re.Pattern[str]:
    """Match as a tokenizer matches its added tokens: the leftmost, and there the longest."""
    return re.compile("|".join(map(re.escape, sorted(strings, key=len, reverse=True))) or "(?!)")


def prefixes(strings: Iterable[str]) -> set[str]:
    return {string[:end] for string in strings for end in range(1, len(string))}


class ControlTokens:
    def __init__(self, tokens: Collection[str]) -> None:
        self.tokens = frozenset(tokens)
        self.pattern = any_of(tokens)
        self._reasoning_markers = any_of(filter(_REASONING_MARKER.search, tokens))
        self._stray_mark = re.compile(f"{MARK}(?!{self.pattern.pattern})")

    def mark(self, text: str) -> str:
        return self.pattern.sub(_marked, text)

    def mark_reasoning(self, text: str) -> str:
        return self._reasoning_markers.sub(_marked, text)

    def find_unmarked(self, text: str) -> set[str]:
        return {found[0] for found in self.pattern.finditer(text) if not text.endswith(MARK, 0, found.start())}

    def drop_stray_marks(self, text: str) -> str:
        """A mark is left without its token when a template cuts the token off, or does not complete it."""
        return self._stray_mark.sub("", text)


def _marked(token: re.Match[str]) -> str:
    return MARK + token[0]
