"""Logprobs as Chat Completions and Responses list them, and as vLLM lists those of a prompt.

Each token's entry is encoded as soon as it is made. As JSON it takes a fraction of the memory, and encoding the reply
is then only a copy, which does not hold the GIL for long.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import msgspec
from msgspec import Raw

from baton_router.output.detokenizer import TokenTexts
from baton_shared.sampling import Logprobs
from baton_shared.wire.messages import TokenOutput

# JSON has no infinity. This is what OpenAI reports for a token that is all but impossible.
_LEAST_LOGPROB = -9999.0
_ENTRIES_PER_RAW = 256


class TokenIdLabels(TokenTexts):
    """Names each token by its id, for `return_tokens_as_token_ids`."""

    def label(self, token_id: int) -> str:
        return f"token_id:{token_id}"


def with_top(logprobs: Logprobs, num_top: int) -> Logprobs:
    """The same logprobs with only the first `num_top` alternatives."""
    return Logprobs(logprobs.chosen, logprobs.top[:num_top])


def finite(logprob: float) -> float:
    return max(_LEAST_LOGPROB, logprob)


def logprob_entries(tokens: Iterable[TokenOutput], vocabulary: TokenTexts) -> list[Any]:
    """A list that encodes as the entries would. Each `Raw` in it holds many, so there are few objects to free."""

    def entry(token_id: int, logprob: float) -> dict[str, Any]:
        spelling = list(vocabulary.bytes_of(token_id))
        return {"token": vocabulary.label(token_id), "logprob": finite(logprob), "bytes": spelling}

    entries = (
        entry(token.token_id, logprobs.chosen) | {"top_logprobs": [entry(*other) for other in logprobs.top]}
        for token in tokens
        if (logprobs := token.logprobs)
    )
    encoded = [msgspec.json.encode(each) for each in entries]
    return [Raw(b",".join(encoded[at : at + _ENTRIES_PER_RAW])) for at in range(0, len(encoded), _ENTRIES_PER_RAW)]


def prompt_logprobs(prompt: Sequence[int], scores: list[Logprobs], num_top: int, vocabulary: TokenTexts) -> Raw:
    """For each token after the first, its own logprob and the likeliest tokens', by token id."""
    positions = [b"null"]
    for token_id, logprobs in zip(prompt[1:], scores, strict=True):
        ranks = {other_id: rank for rank, (other_id, _) in enumerate(logprobs.top, 1)}
        position = {
            each: {"logprob": finite(logprob), "rank": ranks.get(each), "decoded_token": vocabulary.label(each)}
            for each, logprob in ((token_id, logprobs.chosen), *logprobs.top[:num_top])
        }
        positions.append(msgspec.json.encode(position))
    return Raw(b"[%b]" % b",".join(positions))
