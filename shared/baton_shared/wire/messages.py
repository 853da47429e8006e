"""What routers and workers say to each other. A router sends commands in envelopes; a worker replies in frames."""

from typing import Literal

from msgspec import Struct

from baton_shared.arithmetic import ceil_div
from baton_shared.block_keys import TOKEN_BYTES
from baton_shared.sampling import Logprobs, Sampling

Role = Literal["context", "generation"]
State = Literal["starting", "ready", "draining"]
FinishReason = Literal["stop", "length"]
# For "context", a worker draws one token for each choice, and then keeps the blocks under a lease.
# For "generation", it admits the request at once, but runs it only when `Resume` arrives.
Phase = Literal["context", "generation", "both"]

MAX_MESSAGE_BYTES = 256 * 2**20
STATUS_SECONDS = 0.5  # a worker is never silent for longer
SILENCE_SECONDS = 5  # a member that is silent for this long is frozen or cut off


class CacheFormat(Struct, frozen=True):
    """Workers exchange blocks only if all of this is equal."""

    weights: str
    dtype: str
    block_size: int
    block_bytes: tuple[int, ...]  # for each layer kind

    @property
    def has_real_weights(self) -> bool:
        return self.weights != "simulated" and not self.weights.startswith("random-")


def differences(one: Struct, other: Struct) -> str:
    """The fields in which two structs differ, for a message."""
    pairs = ((name, getattr(one, name), getattr(other, name)) for name in one.__struct_fields__)
    return ", ".join(f"{name} ({mine} against {theirs})" for name, mine, theirs in pairs if mine != theirs)


class Source(Struct, frozen=True):
    """A worker to pull blocks from."""

    url: str
    boot_id: bytes


# From a router to a worker


class Open(Struct, tag=True):
    """The first envelope on a link. Every frame on the link answers it."""

    capabilities: frozenset[str] = frozenset()  # the router's


class Heartbeat(Struct, tag=True):
    """Sent every second. A worker that stops hearing from a router cancels that router's requests."""

    since: float | None = None  # when the fleet began to serve this worker's model, if it does serve it


class StartRequest(Struct, tag="Start", kw_only=True, omit_defaults=True):
    request_id: str
    caller_id: str | None = None  # the client's own x-request-id, for the log
    phase: Phase
    prompt: bytes  # token ids, as little-endian 32-bit integers
    outputs: dict[int, list[int]]  # each choice that is still open, and its tokens so far
    sampling: Sampling
    root: bytes
    tenant: bytes = b""  # a hash of the tenant's name; empty on a router without keys
    priority: int = 0
    renderer: str = ""  # its fingerprint
    # These two are JSON, since they hold a caller's own values and msgpack has no integers past 64 bits.
    controls: bytes = b""  # the `Controls`, if the prompt is a chat
    chat: bytes = b""  # the `Chat`, on the sample of requests that the worker renders again
    source: Source | None = None  # a peer that has more of the prompt
    is_retry: bool = False  # The client's answer has already begun, so a full queue must not refuse this.

    @property
    def num_prompt_tokens(self) -> int:
        return len(self.prompt) // TOKEN_BYTES


class Prefetch(Struct, tag=True):
    """The context phase has begun, as the request `awaited` at `source`: pull its blocks as they are computed."""

    request_id: str
    source: Source
    awaited: str


class Resume(Struct, tag=True):
    """The hand-off. `source` has the KV of every token except each choice's newest, and keeps it under a lease."""

    request_id: str
    outputs: dict[int, list[int]]
    source: Source


class Stop(Struct, tag=True):
    request_id: str
    choice: int


class Cancel(Struct, tag=True):
    """Ends a request and releases its lease."""

    request_id: str


class Renew(Struct, tag=True):
    request_id: str


class Reset(Struct, tag=True):
    request_id: str
    tenant: bytes | None


class Drain(Struct, tag=True):
    request_id: str


Command = StartRequest | Prefetch | Resume | Stop | Cancel | Renew | Reset | Drain


# From worker to worker


class PrefixQuery(Struct, tag="Ask"):
    """Asks how many of these tokens the peer has cached. If it is computing them now, it answers when it is done."""

    format: CacheFormat
    root: bytes
    prompt: bytes


class PoolQuery(Struct, tag="Meet"):
    """Asks how to map the peer's pool into this process. The answer is nil if the pool cannot be shared."""

    format: CacheFormat


class Pull(Struct, tag=True):
    """Asks for blocks. The answer is one frame for each, in order. It ends at the first block that the peer lacks."""

    format: CacheFormat
    blocks: list[tuple[int, bytes]]  # layer kind and path
    awaited: str | None = None  # While the peer runs the request with this id, it waits for blocks that it lacks.
    in_place: bool = False  # The puller has mapped the peer's pool, so frames hold page numbers and not data.


Question = PrefixQuery | PoolQuery | Pull


# From a worker to a router


class Serving(Struct, tag=True, frozen=True):
    """Sent on each link as soon as the model is loaded, and again if `since` changes."""

    format: CacheFormat
    max_model_len: int
    lease_seconds: float
    # The defaults stand for a worker of the first release, which states none of these.
    capabilities: frozenset[str] | None = None
    version_of: str | None = None
    since: float = 0.0  # the Unix time at which the fleet began to serve this model, as far as this worker knows
    max_running: int = 2**31
    # For each layer kind: the pages in one block, and the most blocks that a sequence ever holds.
    layer_kinds: tuple[tuple[int, int], ...] = ((1, 2**31),)

    def pages_for(self, num_tokens: int) -> int:
        """The pages that a sequence of this length needs in order to run."""
        num_blocks = ceil_div(num_tokens, self.format.block_size) + 1
        return sum(num_pages * min(num_blocks, most) for num_pages, most in self.layer_kinds)


class Accepted(Struct, tag=True):
    """A request is admitted, a reset is done, or a drain has begun."""

    request_id: str


class Failed(Struct, tag=True):
    request_id: str
    status: int
    message: str
    param: str | None = None


class Reuse(Struct, tag=True):
    """How much of a prompt was cached. Sent before the first token, and again if the worker had to recompute."""

    request_id: str
    num_cached_tokens: int
    num_pulled_tokens: int = 0  # those of them that came from another worker
    queue_seconds: float = 0.0
    transfer_seconds: float = 0.0
    prompt_scores: list[Logprobs] = []


class PromptScores(Struct, tag=True):
    """The next part of a long prompt's scores. All parts come before the request's `Reuse`, which then has none."""

    request_id: str
    scores: list[Logprobs]


class Waiting(Struct, tag=True):
    """A request has been waiting for room. This is repeated for as long as it waits."""

    request_id: str


RequestNotice = Accepted | Failed | Reuse | PromptScores | Waiting
Notice = Serving | RequestNotice


class TokenOutput(Struct, array_like=True, gc=False):
    """One new token of one choice."""

    request_id: str
    choice: int
    token_id: int
    finish_reason: FinishReason | None = None  # "stop" when this very token is a stop token
    logprobs: Logprobs | None = None


class BlockCounts(Struct, frozen=True, gc=False):
    total: int = 0
    free: int = 0
    cached: int = 0
    active: int = 0


class Status(Struct, array_like=True, frozen=True, gc=False):
    state: State = "starting"
    running: int = 0
    waiting: int = 0
    queued_tokens: int = 0  # known and not yet computed
    blocks: BlockCounts = BlockCounts()
    compute_rate: float | None = None  # prompt tokens a second, if lately measured
    fetch_rate: float | None = None
    context_tokens: int = 0  # the total length of the sequences that run, or are about to be handed over
    wanted_blocks: int = 0  # what the waiting sequences need in order to run
    loads_real_weights: bool = False  # whether it is starting, and neither simulates nor uses random weights


class Frame(Struct, array_like=True):
    """Everything that a worker has to send one router after a step. The router reads the notices first."""

    status: Status
    notices: list[Notice]
    outputs: list[TokenOutput]
