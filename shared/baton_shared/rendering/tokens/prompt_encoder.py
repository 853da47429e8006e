"""Turns a marked prompt into token ids. Only the pieces that are not in the cache are tokenized.

A piece is a control token that the template wrote, with the text up to the next one. A tokenizer splits at added tokens
before it does anything else, so joining the pieces' ids gives the ids of the whole prompt.
"""

from array import array
from collections.abc import Collection

from tokenizers import Tokenizer

from baton_shared.rendering.budget import Budget
from baton_shared.rendering.tokens.marks import MARK, ControlTokens, any_of, prefixes, unmark
from baton_shared.rendering.tokens.piece_cache import PieceCache
from baton_shared.rendering.tokens.text_encoder import TextEncoder, encode_with, normalizer_steps
from baton_shared.rendering.tokens.windows import ID_BYTES, encode_in_windows

CACHE_BYTES = 64 * 2**20
# The characters that a token with `lstrip` or `rstrip` absorbs: Unicode's White_Space, a subset of Python's whitespace.
_WHITESPACE = "".join(char for char in map(chr, range(0x3001)) if char.isspace() and not "\x1c" <= char <= "\x1f")


class PromptEncoder:
    def __init__(self, tokenizer: Tokenizer, control_tokens: ControlTokens) -> None:
        added = tokenizer.get_added_tokens_decoder()
        controls = {token_id: token for token_id, token in added.items() if token.content in control_tokens.tokens}
        self._tokenizer = tokenizer
        self._text_encoder = TextEncoder(tokenizer, control_tokens.tokens)
        self._control_tokens = control_tokens
        self._packed_ids = {token.content: array("I", [token_id]).tobytes() for token_id, token in controls.items()}
        self._strip_before = tuple(token.content for token in controls.values() if token.lstrip)
        self._strip_after = frozenset(token.content for token in controls.values() if token.rstrip)
        self._cache = PieceCache(CACHE_BYTES)
        self._is_separable = _is_separable(tokenizer, control_tokens.tokens)
        self.is_fast = self._is_separable and self._text_encoder.is_fast
        wrapped = tokenizer.encode("a")
        is_added = wrapped.special_tokens_mask
        self._opening = array("I", wrapped.ids[: is_added.index(0)])
        self._closing = array("I", wrapped.ids[len(is_added) - is_added[::-1].index(0) :])

    def encode(self, prompt: str, tenant: str, budget: Budget) -> "array[int]":
        if self._is_separable:
            return self._encode_pieces(prompt, tenant, budget)
        ids = array("I", self._encode_unmodified(unmark(prompt), budget))
        return self._encode_pieces(prompt, tenant, budget) if self._spells_control_token(prompt, budget) else ids

    def encode_raw(self, text: str, add_special_tokens: bool, budget: Budget) -> "array[int]":
        """Encode text that has no marks. Every control token that it spells is encoded as that token."""

        def encode_window(window: str, _is_first: bool) -> bytes:
            return self._encode_pieces(self._control_tokens.mark(window), None, budget).tobytes()

        ids = array("I", self._opening if add_special_tokens else ())
        if self._is_separable:
            ids.frombytes(encode_in_windows(encode_window, text, budget))
        else:
            ids.frombytes(self._encode_unmodified(text, budget))
        if add_special_tokens:
            ids += self._closing
        return ids

    def _encode_pieces(self, prompt: str, tenant: str | None, budget: Budget) -> "array[int]":
        """Encode a marked prompt piece by piece. If `tenant` is None, the cache is neither read nor written."""
        pieces = prompt.split(MARK)
        # Only the first piece starts with no token, and the mark keeps its cache key distinct from the others.
        pieces[0] = MARK + pieces[0]
        if self._strip_before:
            for index, following in enumerate(pieces[1:]):
                if following.startswith(self._strip_before):
                    pieces[index] = pieces[index].rstrip(_WHITESPACE)
        ids = array("I")
        for piece in pieces:
            packed = None if tenant is None else self._cache.get(tenant, piece)
            if packed is None:
                packed = self._encode_piece(piece, budget, len(ids))
                if packed is None:
                    return self._encode_pieces(self._control_tokens.drop_stray_marks(prompt), tenant, budget)
                if tenant is not None:
                    self._cache.put(tenant, piece, packed)
                budget.check(len(ids) + len(packed) // ID_BYTES)
            ids.frombytes(packed)
        return ids

    def _encode_piece(self, piece: str, budget: Budget, num_earlier_tokens: int) -> bytes | None:
        """Return a piece's packed ids, or None if it does not start with a control token because its mark was stray."""
        if piece.startswith(MARK):
            return encode_in_windows(self._encode_opening, piece[1:], budget)
        token = self._control_tokens.pattern.match(piece)
        if token is None:
            return None
        text = piece[token.end() :]
        if token[0] in self._strip_after:
            text = text.lstrip(_WHITESPACE)
        return self._packed_ids[token[0]] + encode_in_windows(self._encode_inner, text, budget, num_earlier_tokens)

    def _encode_opening(self, window: str, is_first: bool) -> bytes:
        return self._text_encoder.encode(window, starts_prompt=is_first)

    def _encode_inner(self, window: str, _is_first: bool) -> bytes:
        return self._text_encoder.encode(window, starts_prompt=False)

    def _encode_unmodified(self, text: str, budget: Budget) -> bytes:
        """Encode with the model's own tokenizer, which finds control tokens wherever they are spelled."""
        return encode_in_windows(lambda window, _: encode_with(self._tokenizer, window).tobytes(), text, budget)

    def _spells_control_token(self, prompt: str, budget: Budget) -> bool:
        """Whether the unmodified tokenizer would find an unmarked control token, even if only after normalizing."""
        first, *rest = self._control_tokens.drop_stray_marks(prompt).split(MARK)
        texts = [first, *(self._control_tokens.pattern.sub("", piece, count=1) for piece in rest)]
        return any(
            encode_in_windows(self._encode_opening, text, budget) != self._encode_unmodified(text, budget)
            for text in texts
        )


def _is_separable(tokenizer: Tokenizer, control_tokens: Collection[str]) -> bool:
    """Whether a prompt can be encoded piece by piece.

    It can if the tokenizer finds each control token no matter what text is next to it.
    """
    added = tokenizer.get_added_tokens_decoder().values()
    controls = [token for token in added if token.content in control_tokens]
    others = [token.content for token in added if token.content not in control_tokens]
    normalizes = bool(normalizer_steps(tokenizer))
    strips = any(token.lstrip or token.rstrip for token in controls)
    return not (
        any(token.single_word for token in added)
        or (normalizes and any(token.normalized for token in controls))
        or (strips and any(text != text.strip() for text in (*others, *control_tokens)))
        or _can_run_into(others, control_tokens)
        or _can_run_into([token.content for token in controls if token.normalized], others)
    )


def _can_run_into(lefts: Collection[str], rights: Collection[str]) -> bool:
    """Whether one of `rights` can start inside one of `lefts`."""
    whole, openings = any_of(rights), prefixes(rights)
    return any(whole.search(left) or any(left[at:] in openings for at in range(1, len(left))) for left in lefts)
