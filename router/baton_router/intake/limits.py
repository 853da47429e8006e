"""The limits on what one request may make the fleet compute and hold. They are checked before it is dispatched."""

from collections.abc import Sequence, Sized

from baton_router.intake.request import ParsedRequest
from baton_shared.errors import RequestError

# The routes that only count or convert tokens take this many, or the model's context length if that is more.
MAX_COUNTED_TOKENS = 1_000_000
# Each prompt carries its own copy of `logit_bias` to its workers.
MAX_BIASES = 300_000
MAX_REPEATED_TOKENS = 4_000_000  # of prompts, over all the choices that repeat them
# Both of these count each token's own logprob and its alternatives, over all choices.
MAX_PROMPT_LOGPROBS = 1_000_000
MAX_UNSTREAMED_LOGPROBS = 1_000_000


def check_biases(request: ParsedRequest, num_prompts: int) -> None:
    if num_prompts * len(request.options.logit_bias or ()) > MAX_BIASES:
        raise RequestError(
            f"Prompts times the entries of logit_bias is more than {MAX_BIASES}. Send several requests.",
            param="logit_bias",
        )


def check_listed_prompts(request: ParsedRequest, prompts: Sequence[Sized]) -> None:
    """Refuse a request whose reply would list too much of its prompts."""
    num_tokens = sum(map(len, prompts))
    if request.repeats_prompt and num_tokens * request.num_choices > MAX_REPEATED_TOKENS:
        raise RequestError(
            f"The choices would repeat more than {MAX_REPEATED_TOKENS} prompt tokens. Ask for fewer.", param="n"
        )
    if request.score_prompt and num_tokens * _logprobs_per_position(request) > MAX_PROMPT_LOGPROBS:
        raise RequestError(
            f"The reply would list more than {MAX_PROMPT_LOGPROBS} logprobs of prompt tokens. "
            "Ask for fewer top logprobs, or for fewer prompts or choices.",
            param="logprobs",
        )


def room_for_logprobs(request: ParsedRequest, num_prompts: int, room: int) -> int:
    """How many tokens a choice may have, given that `room` fit after its prompt.

    The router holds all the logprobs of a reply that is not streamed. A request that sets no limit of its own gets a
    lower default, and one that asks for too many is refused.
    """
    if request.num_logprobs is None or request.is_streamed:
        return room
    most_tokens = MAX_UNSTREAMED_LOGPROBS // (num_prompts * _logprobs_per_position(request))
    if min(request.max_tokens or 0, room) > most_tokens:
        raise RequestError(
            f"The reply could list more than {MAX_UNSTREAMED_LOGPROBS} logprobs. "
            f"Stream it, or ask for at most {most_tokens} output tokens.",
            param="logprobs",
        )
    return min(room, most_tokens)


def _logprobs_per_position(request: ParsedRequest) -> int:
    return request.num_choices * (1 + (request.num_logprobs or 0))
