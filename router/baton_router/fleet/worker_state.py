"""What a router knows about one worker: what it can serve, and how loaded it is. No I/O."""

from msgspec import Struct
from msgspec.structs import asdict

from baton_router.fleet.weights import Claim
from baton_shared.wire.capabilities import FIRST_CAPABILITIES, REQUEST_CAPABILITIES
from baton_shared.wire.messages import Role, Serving, Status


class Load(Struct, frozen=True, gc=False):
    """What one request adds to a worker."""

    queued_tokens: int = 0
    num_sequences: int = 0
    context_tokens: int = 0
    num_pages: int = 0


class WorkerState:
    def __init__(self, name: str, role: Role, slot: int, hub_name: str | None = None) -> None:
        self.name = name
        self.role = role
        self.slot = slot
        self.status: Status | None = None  # It is None while the worker is out of reach.
        self.is_leaving = False  # Whether it has begun to drain.
        self.excluded: str | None = None  # Why it gets no traffic, although it is ready.
        self._hub_name = hub_name

        # These are known once its model is loaded.
        self.serving: Serving | None = None
        self.claim: Claim | None = None
        self.capabilities: frozenset[str] = frozenset()
        self.lacks: frozenset[str] = frozenset()  # The fields of a request that this router knows and it does not.
        self.max_running = 0

        # The load that the worker last reported, plus what has been sent to it since.
        self.queued_tokens = 0
        self.num_sequences = 0
        self.context_tokens = 0
        self.spare_pages = 0  # What is left when all its sequences run. It is negative if they do not fit together.
        self.cached_pages = 0
        self.compute_rate: float | None = None
        self.fetch_rate: float | None = None

    @property
    def is_serving(self) -> bool:
        return self.status is not None and self.status.state == "ready" and not self.excluded

    @property
    def has_real_weights(self) -> bool:
        if self.serving:
            return self.serving.format.has_real_weights
        return self.status is not None and self.status.loads_real_weights

    def can_run(self, num_tokens: int, needs: frozenset[str]) -> bool:
        return self.serving is not None and num_tokens < self.serving.max_model_len and needs.isdisjoint(self.lacks)

    def update_serving(self, serving: Serving) -> None:
        self.serving = serving
        names = (serving.format.weights, serving.version_of, self._hub_name)
        self.claim = Claim(serving.format.weights, frozenset(name.lower() for name in names if name), serving.since)
        self.capabilities = serving.capabilities or FIRST_CAPABILITIES
        self.lacks = REQUEST_CAPABILITIES - self.capabilities
        self.max_running = serving.max_running

    def update_status(self, status: Status) -> None:
        self.status, blocks = status, status.blocks
        self.is_leaving = status.state == "draining"
        self.queued_tokens, self.num_sequences = status.queued_tokens, status.running + status.waiting
        self.context_tokens = status.context_tokens
        self.spare_pages, self.cached_pages = blocks.total - blocks.active - status.wanted_blocks, blocks.cached
        self.compute_rate, self.fetch_rate = status.compute_rate, status.fetch_rate

    def add_load(self, load: Load) -> None:
        self.queued_tokens += load.queued_tokens
        self.num_sequences += load.num_sequences
        self.context_tokens += load.context_tokens
        self.spare_pages -= load.num_pages

    def describe(self) -> dict[str, object]:
        """What operators are shown of a worker that is in reach."""
        assert self.status
        status = asdict(self.status)
        del status["loads_real_weights"]
        return {
            "name": self.name,
            "role": self.role,
            **status,
            "weights": self.serving and self.serving.format.weights,
            "since": self.serving and self.serving.since,
            "max_model_len": self.serving and self.serving.max_model_len,
            "excluded": self.excluded,
        }
