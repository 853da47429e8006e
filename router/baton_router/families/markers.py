"""Finds a family's markers, such as <think> and <tool_call>, in streamed text and among a tokenizer's tokens."""

import re

from tokenizers import Tokenizer

from baton_router.families.syntax import Family
from baton_shared.rendering.tokens.marks import any_of, prefixes


class Markers:
    def __init__(self, family: Family, tokenizer: Tokenizer) -> None:
        spelling = family.spelling
        used = {i: token for i, token in tokenizer.get_added_tokens_decoder().items() if token.content in spelling}
        special = {token.content: i for i, token in used.items() if token.special}
        self.special_ids = frozenset(special.values())
        # llguidance never takes these tokens for text, so a grammar has to name them by id.
        self.atomic_ids = special | {t.content: i for i, t in used.items() if re.fullmatch("<.*>", t.content)}

        markers = {*family.markers, *special}
        self._beginnings = prefixes(markers)
        self._special = any_of(special)
        whole, begun = any_of(markers).pattern, any_of(self._beginnings).pattern
        self._whole = re.compile(f"({whole})")  # with a group, `split` keeps the markers
        self._whole_or_begun = re.compile(rf"({begun}\Z|{whole})")
        self.may_be_in = any_of({marker[0] for marker in markers}).search

    def split(self, text: str) -> tuple[list[str], str]:
        """Split text into a list in which plain text and markers alternate.

        The second result is the end of the text if that could be the start of a marker. The caller holds it back.
        """
        pieces = self._whole_or_begun.split(text)
        if len(pieces) > 1 and not pieces[-1] and pieces[-2] in self._beginnings:
            return pieces[:-2], pieces[-2]
        return pieces, ""

    def split_last(self, text: str) -> list[str]:
        """Like `split`, but for the end of a reply, where nothing has to be held back."""
        return self._whole.split(text)

    def without_special(self, text: str) -> str:
        return self._special.sub("", text)
