"""Encodes text in which nothing is a control token."""

import logging
import os
import secrets
from array import array
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any

import fastokens
from tokenizers import AddedToken, Tokenizer

from baton_shared.rendering.tokens.marks import any_of

log = logging.getLogger(__name__)

# The code points on which fastokens and `tokenizers` disagree. Only `tokenizers` accepts a long s as the "s" of a
# contraction, and only it does not count the Mongolian vowel separator as a space.
_DISPUTED = "\u017f\u180e"
_SAMPLE = (
    "I'M sure they'll pay $1234567.89, won't  they?\r\n\n\tdef f(x):\n        return x**2  # camelCase/HTTPServer \n"
    "na\u00efve e\u0301 \u4f60\u597d\u3002\u3053\u3093 \u041f\u0440\u0438 \u0939\u093f\u0928 \U0001f600\u00a0\x00 "
)


class TextEncoder:
    """Encodes with fastokens where that gives the same ids, and with `tokenizers` (the reference) elsewhere.

    Ids are returned packed, as the bytes of an array of type "I".
    """

    def __init__(self, tokenizer: Tokenizer, control_tokens: Collection[str]) -> None:
        # Both libraries would otherwise start a thread per core, which costs more than it saves on one text.
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
        os.environ.setdefault("FASTOKENS_BPE_THREADS", "1")
        added = [token for _, token in sorted(tokenizer.get_added_tokens_decoder().items())]
        ordinary = [token for token in added if token.content not in control_tokens]

        self._reference = Tokenizer(tokenizer.model)  # shares the vocabulary
        self._reference.normalizer = tokenizer.normalizer
        self._reference.pre_tokenizer = tokenizer.pre_tokenizer
        self._ordinary_tokens = any_of(token.content for token in ordinary)
        self._fast = _load_fast(self._reference, ordinary)
        for token in added:
            token.special = token.content in control_tokens
        # SentencePiece adds a space only at the start of a prompt. Text from the middle of a prompt is therefore
        # encoded after this made-up token, whose id is then dropped.
        self._anchor = f"\ue000{secrets.token_hex(12)}\ue000"
        self._reference.add_tokens([*added, AddedToken(self._anchor, normalized=False)])
        self._reference.encode_special_tokens = True
        self._spellings = self._spell_reachable(control_tokens)

    @property
    def is_fast(self) -> bool:
        return self._fast is not None

    def encode(self, text: str, *, starts_prompt: bool) -> bytes:
        if self._fast and not self._needs_reference(text):
            # fastokens refuses a byte that the vocabulary lacks, as SmolLM2's lacks 0x04. The reference drops it.
            with suppress(ValueError):
                return bytes(self._fast.encode_batch_flat([text])[0])
        if starts_prompt:
            ids = encode_with(self._reference, text)
        else:
            ids = encode_with(self._reference, self._anchor + text)[1:]
        if self._spellings and not self._spellings.keys().isdisjoint(ids):
            ids = array("I", [each for token_id in ids for each in self._spellings.get(token_id, (token_id,))])
        return ids.tobytes()

    def _needs_reference(self, text: str) -> bool:
        return bool(self._spellings or self._ordinary_tokens.search(text) or any(char in text for char in _DISPUTED))

    def _spell_reachable(self, control_tokens: Collection[str]) -> dict[int, list[int]]:
        """Find the control tokens that plain text can still produce, because the vocabulary also has them as words.

        Map the id of each to the ids of its characters, which are used in its place.
        """
        unknown = encode_with(self._reference, "\U0010fffd")  # real text can need the unknown token
        model = self._reference.model
        return {
            token_id: [letter.id for char in token for letter in model.tokenize(char)]
            for token in control_tokens
            for token_id in encode_with(self._reference, token)
            if self._reference.id_to_token(token_id) == token and token_id not in unknown
        }


def encode_with(tokenizer: Tokenizer, text: str) -> "array[int]":
    # Unlike `encode`, the batch call releases the GIL and computes no offsets.
    return array("I", tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids)


def normalizer_steps(tokenizer: Tokenizer) -> list[str]:
    return _step_types(tokenizer.normalizer)


def _step_types(stage: Any) -> list[str]:
    if stage is None:
        return []
    name = type(stage).__name__
    return [kind for step in stage for kind in _step_types(step)] if name == "Sequence" else [name]


def _load_fast(bare: Tokenizer, ordinary_tokens: Sequence[AddedToken]) -> fastokens.Tokenizer | None:
    """Load fastokens for a byte-level BPE tokenizer, the only kind on which it is tested to give the same ids."""
    normalizers = normalizer_steps(bare)
    if (
        "ByteLevel" not in _step_types(bare.pre_tokenizer)
        or normalizers not in ([], ["NFC"])
        or (normalizers and any(token.normalized for token in ordinary_tokens))  # a search of raw text could miss one
    ):
        return None
    try:
        fast = fastokens.Tokenizer.from_json_str(bare.to_str())
        sample_ids = fast.encode_batch_flat([_SAMPLE])[0]
    except ValueError as error:
        log.info("Tokenizing with the slower library, since fastokens cannot run this tokenizer: %s", error)
        return None
    if sample_ids != encode_with(bare, _SAMPLE).tobytes():
        log.info("Tokenizing with the slower library, since fastokens gives other ids for this tokenizer.")
        return None
    return fast
