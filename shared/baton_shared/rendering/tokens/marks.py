"""Keeps message text from becoming control tokens, by marking the control tokens that a template writes.

When a template is compiled, a mark is put before each control token in its own strings. Only a marked token is encoded
as that token. So a caller cannot produce one, whichever field holds the text and however the template cuts it, joins it
or changes its case. No request has to be searched for control tokens.

While a template runs, a mark and the character after it are *fused* into one character. A marked token then has its
usual length, so that `content[7:]` still cuts off exactly "<think>".
"""

import re
from collections.abc import Collection, Iterable
from itertools import groupby

import msgspec

from baton_shared.errors import RequestError

MARK = "\udc00"  # a lone surrogate, which valid text never contains; fused marks are other surrogates

_SLICE_LENGTH = 2**20
_REASONING_MARKER = re.compile(r"think|thought|reason|<\|channel>|<channel\|>", re.IGNORECASE)


def require_unicode(value: object, param: str) -> None:
    """Refuse a lone surrogate anywhere in `value`: it cannot be tokenized, and it could pass for a mark."""
    try:
        msgspec.json.encode(value)
    except UnicodeEncodeError:
        raise RequestError("The text holds a lone surrogate. Send valid Unicode.", param=param) from None
    except RecursionError:
        raise RequestError("The value is nested too deeply. Flatten it.", param=param) from None


def unmark(text: str) -> str:
    return text.replace(MARK, "")


def any_of(strings: Iterable[str]) -> re.Pattern[str]:
    """A pattern for any of `strings`. Like a tokenizer with added tokens, it finds the leftmost, longest match."""
    ordered = sorted(set(strings))
    return re.compile(_tree(ordered) if ordered else r"\A(?!)")


def _tree(ordered: list[str]) -> str:
    """Build the pattern as a trie, so that searching for a thousand tokens costs no more than searching for a few."""
    ends_here = not ordered[0]
    groups = groupby(filter(None, ordered), key=lambda string: string[0])
    branches = [re.escape(char) + _tree([string[1:] for string in group]) for char, group in groups]
    if not branches or (len(branches) == 1 and not ends_here):
        return "".join(branches)
    return f"(?:{'|'.join(branches)}){'?' if ends_here else ''}"


def prefixes(strings: Iterable[str]) -> set[str]:
    """Every non-empty proper prefix of each string."""
    return {string[:end] for string in strings for end in range(1, len(string))}


class ControlTokens:
    """A model's control tokens, and the functions that mark, fuse and unfuse them in text."""

    def __init__(self, tokens: Collection[str]) -> None:
        self.tokens = frozenset(tokens)
        self.pattern = any_of(tokens)
        self._reasoning_markers = any_of(filter(_REASONING_MARKER.search, tokens))
        initials = sorted({token[0] for token in tokens})
        self._fusions = [(MARK + initial, chr(0xD800 + index)) for index, initial in enumerate(initials)]
        self._stray_mark = re.compile(f"{MARK}(?!{self.pattern.pattern})")

    def mark(self, text: str) -> str:
        return self.pattern.sub(_marked, text)

    def fuse(self, text: str) -> str:
        for marked, fused in self._fusions:
            text = text.replace(marked, fused)
        return text

    def unfuse(self, text: str) -> str:
        if len(text) > _SLICE_LENGTH:  # Each call holds the GIL, so other threads run only between slices.
            return "".join([self.unfuse(text[at : at + _SLICE_LENGTH]) for at in range(0, len(text), _SLICE_LENGTH)])
        for marked, fused in self._fusions:
            text = text.replace(fused, marked)
        return text

    def fuse_reasoning_markers(self, text: str) -> str:
        """Mark and fuse only tokens such as <think>, which templates look for in an assistant's earlier turns."""
        text, count = self._reasoning_markers.subn(_marked, text)
        return self.fuse(text) if count else text

    def find_unmarked(self, text: str) -> set[str]:
        return {found[0] for found in self.pattern.finditer(text) if not text.endswith(MARK, 0, found.start())}

    def drop_stray_marks(self, text: str) -> str:
        """Remove marks that no token follows. They arise when a template cuts a token off or does not complete it."""
        return self._stray_mark.sub("", text)


def _marked(token: re.Match[str]) -> str:
    return MARK + token[0]
