"""Logprobs as Chat Completions and Responses list them."""

from collections.abc import Iterable
from typing import Any

from baton_router.output.detokenizer import TokenTexts
from baton_shared.messages import TokenOutput

# JSON has no infinity. This is what OpenAI reports for a token that is all but impossible.
_LEAST_LOGPROB = -9999.0


def finite(logprob: float) -> float:
    return max(_LEAST_LOGPROB, logprob)


def logprob_entries(tokens: Iterable[TokenOutput], vocabulary: TokenTexts) -> list[dict[str, Any]]:
    def entry(token_id: int, logprob: float) -> dict[str, Any]:
        spelling = list(vocabulary.bytes_of(token_id))
        return {"token": vocabulary.label(token_id), "logprob": finite(logprob), "bytes": spelling}

    return [
        entry(token.token_id, logprobs.chosen) | {"top_logprobs": [entry(*other) for other in logprobs.top]}
        for token in tokens
        if (logprobs := token.logprobs)
    ]
