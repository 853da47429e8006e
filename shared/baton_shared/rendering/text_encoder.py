"""Encodes text in which nothing is a control token."""

import secrets
from array import array
from collections.abc import Collection

import msgspec
from tokenizers import AddedToken, Tokenizer


class TextEncoder:
    def __init__(self, tokenizer_json: str, control_tokens: Collection[str]) -> None:
        spec = msgspec.json.decode(tokenizer_json, type=dict[str, msgspec.Raw])
        added = msgspec.json.decode(spec["added_tokens"])
        added = [token | {"special": token["content"] in control_tokens} for token in added]
        self._tokenizer = Tokenizer.from_buffer(msgspec.json.encode(spec | {"added_tokens": added}))
        self._tokenizer.encode_special_tokens = True
        # SentencePiece puts a space before the start of a prompt only. This token stands in for what came earlier.
        self._anchor = f"\ue000{secrets.token_hex(12)}\ue000"
        self._tokenizer.add_tokens([AddedToken(self._anchor, normalized=False)])

    def encode(self, text: str, *, starts_prompt: bool) -> bytes:
        """Return the ids, packed as an array of type "I"."""
        if starts_prompt:
            return encode_with(self._tokenizer, text).tobytes()
        return encode_with(self._tokenizer, self._anchor + text)[1:].tobytes()


def encode_with(tokenizer: Tokenizer, text: str, add_special_tokens: bool = False) -> "array[int]":
    # Unlike `encode`, the batch call releases the GIL and computes no offsets.
    return array("I", tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)
