"""Baton's two kinds of error: one stops start-up, and the other refuses or fails a request."""


class StartupError(Exception):
    """A setting or a model that cannot be served right. The message is one line: the cause and what to do instead."""


class RequestError(Exception):
    """A request that is refused or has failed. Each API formats it in its own error shape."""

    def __init__(self, message: str, *, status: int = 400, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.status = status
        self.param = param
        self.code = code


class GuardError(RequestError):
    """A template control that the guard refuses."""


class PromptTooLongError(RequestError):
    """A prompt that leaves no room for an answer. Agent clients know it by its wording, so each API words its own."""

    def __init__(self, num_tokens: int, max_model_len: int) -> None:
        super().__init__(
            f"This model's maximum context length is {max_model_len} tokens. "
            f"However, your messages resulted in {num_tokens} tokens. Please reduce the length of the messages.",
            param="messages",
            code="context_length_exceeded",
        )
        self.num_tokens = num_tokens
        self.max_model_len = max_model_len
