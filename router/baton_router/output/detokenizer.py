"""Turns a stream of token ids into text, in constant time for each token.

Each token's text is looked up once. The usual method, decoding a growing window of tokens, cannot tell an incomplete
character from a real U+FFFD, and takes quadratic time on a long series of those.
"""

import codecs
import re
from collections.abc import Set

from tokenizers import Tokenizer

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")

# Byte-level BPE spells a printable byte as itself, and the others, in order, as the characters from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + index): byte for index, byte in enumerate(sorted(set(range(0x100)) - set(_PRINTABLE)))
}


class TokenTexts(dict[int, str | bytes]):
    """What each token adds to a text: a string, or bytes if they are not whole characters. Filled on demand."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    def __missing__(self, token_id: int) -> str | bytes:
        piece = self[token_id] = self._look_up(token_id)
        return piece

    def _look_up(self, token_id: int) -> str | bytes:
        alone = self.at_start(token_id)
        if "\ufffd" not in alone:
            # The second of two copies keeps the space that some decoders strip from the start of a text.
            return str(self._tokenizer.decode([token_id, token_id], skip_special_tokens=False)[len(alone) :])
        spelling = self._tokenizer.id_to_token(token_id) or alone
        if byte := _BYTE_TOKEN.fullmatch(spelling):
            return bytes.fromhex(byte[1])
        if all(character in _BYTE_OF for character in spelling):
            return bytes(_BYTE_OF[character] for character in spelling)
        return alone

    def at_start(self, token_id: int) -> str:
        """The token's text where nothing precedes it."""
        return str(self._tokenizer.decode([token_id], skip_special_tokens=False))

    def bytes_of(self, token_id: int) -> bytes:
        piece = self[token_id]
        return piece.encode() if isinstance(piece, str) else piece

    def label(self, token_id: int) -> str:
        """The token's name in logprobs. Parts of characters are escaped, so that they stay distinct."""
        piece = self[token_id]
        return piece if isinstance(piece, str) else piece.decode(errors="backslashreplace")


class Detokenizer:
    """Decodes one choice. Joining the results of `add` and `end` gives the same text as the tokenizer's `decode`."""

    __slots__ = ("_at_start", "_incomplete", "_kept_ids", "_special_ids", "_vocabulary")

    def __init__(
        self,
        vocabulary: TokenTexts,
        special_ids: Set[int],
        kept_ids: Set[int] = frozenset(),
        *,
        continues: bool = False,
    ) -> None:
        """Special tokens produce no text, except those in `kept_ids`.

        Set `continues` if the text continues earlier text, so that its leading space is kept.
        """
        self._vocabulary = vocabulary
        self._special_ids = special_ids
        self._kept_ids = kept_ids
        self._at_start = not continues
        self._incomplete = b""

    def add(self, token_id: int) -> str:
        if token_id in self._special_ids and token_id not in self._kept_ids:
            return ""
        piece = self._vocabulary[token_id]
        at_start, self._at_start = self._at_start, False
        if isinstance(piece, bytes):
            data = self._incomplete + piece
            text, num_used = codecs.utf_8_decode(data, "replace", False)
            self._incomplete = data[num_used:]
            return text
        if at_start:
            return self._vocabulary.at_start(token_id)
        return self.end() + piece if self._incomplete and piece else piece

    def end(self) -> str:
        """Return the replacement character if the last character was never completed, and otherwise an empty string."""
        incomplete, self._incomplete = self._incomplete, b""
        return incomplete.decode(errors="replace")
