"""Says when the work on a prompt should stop: once it has too many tokens, or nobody waits for it."""

from collections.abc import Callable

from msgspec import Struct

from baton_shared.errors import PromptTooLongError, RequestError


class Budget(Struct, frozen=True):
    max_tokens: int | None = None
    is_cancelled: Callable[[], bool] | None = None

    def check(self, num_tokens: int = 0) -> None:
        """Raise unless work should go on with a prompt that has at least `num_tokens`."""
        if self.max_tokens is not None and num_tokens > self.max_tokens:
            raise PromptTooLongError(num_tokens, self.max_tokens)
        if self.is_cancelled is not None and self.is_cancelled():
            raise RequestError("The request was cancelled.", status=499)


UNLIMITED = Budget()
