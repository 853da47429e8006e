"""Formats an error with the JSON shape and the wording that each vendor's clients expect."""

from collections.abc import Callable
from typing import Any

from baton_shared.errors import PromptTooLongError, RequestError

ErrorShape = Callable[[RequestError], dict[str, Any]]

_TYPES = {401: "authentication_error", 403: "permission_error", 404: "not_found_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _TYPES | {413: "request_too_large", 503: "overloaded_error"}


def openai_error(error: RequestError) -> dict[str, Any]:
    kind = _TYPES.get(error.status, "invalid_request_error" if error.status < 500 else "server_error")
    return {"error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}}


def responses_error(error: RequestError) -> dict[str, Any]:
    if isinstance(error, PromptTooLongError):
        message = (
            f"Your input exceeds the context window of this model. Its maximum context length is "
            f"{error.max_model_len} tokens, and the input has {error.num_tokens}."
        )
        error = RequestError(message, param="input", code=error.code)
    return openai_error(error)


def anthropic_error(error: RequestError) -> dict[str, Any]:
    kind = _ANTHROPIC_TYPES.get(error.status, "invalid_request_error" if error.status < 500 else "api_error")
    message = error.message
    if isinstance(error, PromptTooLongError):
        message = f"prompt is too long: {error.num_tokens} tokens > {error.max_model_len - 1} maximum"
    return {"type": "error", "error": {"type": kind, "message": message}}
