"""The contract between the APIs, which deal in text, and dispatch, which deals in tokens."""

from array import array
from typing import Protocol

from msgspec import Struct

from baton_shared.messages import TokenOutput
from baton_shared.rendering.chat import Chat
from baton_shared.sampling import Logprobs, Sampling


class RenderedRequest(Struct, kw_only=True, frozen=True):
    """A rendered request. The prompt is not empty, and with `sampling.max_tokens` it fits the model."""

    id: str  # minted by the router
    prompt: "array[int]"  # of type "I"
    sampling: Sampling
    chat: Chat | None = None  # what the prompt was rendered from
    caller_id: str | None = None  # the client's own name for the request
    tenant: str = ""
    cache_salt: str = ""
    priority: int = 0  # lower goes first


class DispatchedRequest(Protocol):
    """A job that the fleet has admitted. It outlives the workers that serve it."""

    context_worker: str
    generation_worker: str
    prompt_scores: list[Logprobs]  # for the prompt's tokens after the first, if asked; known from the first output on

    @property
    def num_cached_tokens(self) -> int:
        """Known likewise. It only ever falls, when a worker has to recompute."""

    async def outputs(self) -> list[TokenOutput]:
        """Wait for new tokens. Empty once every choice has ended. Safe to cancel. Raises `RequestError`."""

    def stop(self, choice: int) -> None:
        """End one choice early. No more of its tokens are returned."""

    def log_fields(self) -> dict[str, object]:
        """Its times, reuse and placement, once it is closed."""

    def close(self) -> None:
        """Free all that the job holds on any worker. The caller always does this, however the job ended."""
