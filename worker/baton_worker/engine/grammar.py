"""Which tokens a grammar allows next."""

import threading
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from numpy.typing import NDArray
from tokenizers import Tokenizer

from baton_shared.errors import RequestError

MAX_STATES = 250_000  # of a grammar's lexer, which makes them as masks need them

Mask = NDArray[np.int32]


class TooManyStatesError(RequestError):
    """The lexer has reached the limit that its grammar was compiled with."""


class Matcher:
    """One choice's place in a grammar. Copies share a lexer, so only one thread at a time may use any of them."""

    def __init__(self, matcher: LLMatcher, vocab_size: int, end_of_text_ids: frozenset[int]) -> None:
        self._matcher = matcher
        self._vocab_size = vocab_size
        self._end_of_text_ids = end_of_text_ids

    def copy(self) -> "Matcher":
        return Matcher(self._matcher.deep_copy(), self._vocab_size, self._end_of_text_ids)

    def consume(self, token_ids: Sequence[int]) -> None:
        """Move past some output. A token that was not allowed makes the next call of `allowed` raise."""
        # llguidance fails on an end-of-text token that follows a complete grammar, though it allows that token.
        self._matcher.consume_tokens([token_id for token_id in token_ids if token_id not in self._end_of_text_ids])

    def allowed(self) -> Mask:
        """Bit `id % 32` of word `id // 32` for each token. End-of-text is allowed wherever the output may end."""
        mask = np.frombuffer(self._matcher.compute_bitmask(), dtype=np.int32)
        _raise_if_failed(self._matcher)
        return mask[: (self._vocab_size + 31) // 32].copy()


class Grammars:
    """Compiles grammars for one model. `vocab_size` is that of its logits."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, end_of_text_ids: frozenset[int]) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._end_of_text_ids = end_of_text_ids
        self._index: LLTokenizer | None = None
        self._index_lock = threading.Lock()

    def compile(self, grammar: str, max_states: int = MAX_STATES) -> Matcher:
        """A matcher at the grammar's start. This may take a second, so call it in a thread."""
        # A verbose error would repeat the grammar and the output.
        limits = LLParserLimits(max_lexer_states=max_states, verbose_errors=False)
        matcher = LLMatcher(self._token_index(), grammar, log_level=0, limits=limits)
        _raise_if_failed(matcher)
        return Matcher(matcher, self._vocab_size, self._end_of_text_ids)

    def warm_up(self) -> None:
        """Indexing a tokenizer holds the GIL for up to a second, so it is done before there are streams to stall."""
        with suppress(RequestError):  # a request for constrained output gets this error
            self._token_index()

    def _token_index(self) -> LLTokenizer:
        with self._index_lock:
            if self._index is None:
                size = max(self._vocab_size, self._tokenizer.get_vocab_size())
                try:
                    self._index = LLTokenizer(self._tokenizer.to_str(), size, sorted(self._end_of_text_ids))
                except ValueError as error:
                    raise RequestError(f"This model's tokenizer does not allow constrained output: {error}") from error
            return self._index


def _raise_if_failed(matcher: LLMatcher) -> None:
    if matcher.is_error():
        reason = matcher.get_error().partition("\n")[0][:300]
        error = TooManyStatesError if "too many states" in reason else RequestError
        raise error(f"The schema cannot be enforced: {reason}. Simplify it.")
