"""The contract between the APIs, which deal in text, and dispatch, which deals in tokens."""

from array import array
from typing import Protocol

from msgspec import Struct

from baton_shared.rendering.chat import Chat
from baton_shared.sampling import Logprobs, Sampling
from baton_shared.wire.messages import TokenOutput


class RenderedRequest(Struct, kw_only=True, frozen=True):
    """A rendered request. The prompt is not empty, and with `sampling.max_tokens` it fits the model."""

    id: str  # The router makes it up.
    prompt: "array[int]"  # Its type code is "I".
    sampling: Sampling
    chat: Chat | None = None  # What the prompt was rendered from.
    caller_id: str | None = None  # The client's own name for the request.
    tenant: str = ""
    cache_salt: str = ""
    priority: int = 0  # A lower number goes first.


class DispatchedRequest(Protocol):
    """A request that the fleet has admitted. If one of its workers is lost, it goes on with another."""

    context_worker: str
    generation_worker: str

    @property
    def prompt_scores(self) -> list[Logprobs]:
        """The logprobs of the prompt's tokens after the first, if they were asked for. The first output brings them."""

    @property
    def weights(self) -> str | None:
        """The fingerprint of the weights that write the answer. It is known from the first output on."""

    @property
    def num_cached_tokens(self) -> int:
        """It is known from the first output on. It falls if a worker has to recompute, and it never rises."""

    async def outputs(self) -> list[TokenOutput]:
        """Wait for new tokens. The list is empty once every choice has ended.

        It is safe to cancel. It raises `RequestError` if the request has failed.
        """

    def stop(self, choice: int) -> None:
        """End one choice early. No more of its tokens are returned."""

    def log_fields(self) -> dict[str, object]:
        """The request's timings, reuse and placement, for its log line. Call this after `close`."""

    def close(self) -> None:
        """Free all that the request holds on any worker. The caller must do this, however the request ended."""
