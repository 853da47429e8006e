"""What routers and workers say to each other."""

from typing import Literal

from msgspec import Struct

from baton_shared.rendering.chat import Chat
from baton_shared.sampling import Logprobs, Sampling

Role = Literal["context", "generation"]
State = Literal["starting", "ready", "draining"]
FinishReason = Literal["stop", "length"]


class Output(Struct, array_like=True, gc=False):
    """One new token of one choice."""

    request_id: str
    choice: int
    token_id: int
    finish_reason: FinishReason | None = None  # "stop" when this very token is a stop token
    logprobs: Logprobs | None = None
