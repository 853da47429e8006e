"""One choice of one request, as the scheduler sees it."""

from array import array
from enum import Enum, auto

from msgspec import Struct

from baton_shared.block_keys import Branch
from baton_shared.sampling import Logprobs
from baton_shared.wire.messages import FinishReason, Source, StartRequest
from baton_worker.cache.block_table import BlockTable
from baton_worker.cache.pool import Pool
from baton_worker.cache.prompt import Prompt, TokenIds
from baton_worker.engine.grammar import Mask
from baton_worker.engine.step import Draw


class SequenceStatus(Enum):
    """Where a sequence is in its life. Only the scheduler changes this."""

    WAITING = auto()  # It holds no blocks. It is new, or was preempted, or its pull failed.
    PULLING = auto()  # It holds its blocks, and some of them are still arriving from another worker.
    RUNNING = auto()  # It holds its blocks, and takes part in steps.
    STOPPING = auto()  # It was removed during a step. It keeps its blocks until that step has stopped writing them.
    FINISHED = auto()  # It has left the scheduler.


class Leader(Struct, frozen=True):
    """A sequence whose prompt begins like another's. The other waits for it, so that the prefix is computed once."""

    sequence: "Sequence"
    num_shared: int  # The length of the common prefix, in tokens.

    def is_underway(self) -> bool:
        """Whether the shared prefix is not in the cache yet, and this sequence is still going to put it there."""
        status = self.sequence.status
        if status is SequenceStatus.FINISHED:
            return False
        return status is SequenceStatus.PULLING or self.sequence.block_table.num_computed < self.num_shared


class Sequence:
    """A prompt and its output so far.

    Each step computes the KV of tokens that have none yet, whether they are from the prompt or newly drawn. When every
    token has its KV, the step also draws the next one. So the scheduler needs no prefill phase and no decode phase.
    """

    def __init__(self, pool: Pool, start: StartRequest, prompt: Prompt, choice: int, output: list[int]) -> None:
        self.status = SequenceStatus.WAITING
        self.request_id = start.request_id
        self.choice = choice
        self.sampling = start.sampling
        self.priority = start.priority
        self.tenant = start.tenant
        self.token_ids = TokenIds(prompt.token_ids, output)
        self.num_tokens = len(self.token_ids)
        self.num_prompt_tokens = len(prompt.token_ids)
        self.chain = Branch(prompt.chain, self.token_ids)
        self.block_table = BlockTable(pool, self.chain, start.tenant)

        self._max_tokens = self.num_prompt_tokens + start.sampling.max_tokens
        # The length at which this worker is done with it. A context worker draws only one token.
        self.final_length = self.num_tokens + 1 if start.phase == "context" else self._max_tokens
        self.num_cached_tokens = self.num_prompt_tokens  # The fewest tokens that it has ever been admitted with.
        self.num_local = 0  # The tokens that this worker's own cache had at its last admission.
        self.num_scores = self.num_prompt_tokens - 1 if start.sampling.score_prompt and not output else 0
        self.scores: list[Logprobs] = prompt.scores if self.num_scores else []

        self.mask: Mask | None = None  # The tokens that its grammar allows next.
        self.awaits_mask = bool(start.sampling.grammar)  # While it does, it cannot draw.
        self._needs_last_token = start.sampling.needs_last_token

        self.arrival = (0, 0)  # The step at which it arrived, and a serial number that breaks ties.
        self.rank: tuple[float, tuple[int, int]] = (0, self.arrival)  # Among its tenant's, the lowest goes first.
        self.num_expected = 0  # While it waits: the tokens that it is expected to find in a cache.
        self.num_borrowed = 0  # The tokens whose blocks it is expected to share with its request's first choice.
        self.num_pages_needed: int | None = None  # Set once it has failed to fit, so that it is not looked up in vain.
        self.leader: Leader | None = None
        self.source: Source | None = None  # The worker to pull its blocks from.
        self.num_at_source = 0  # The tokens that can be pulled from there.
        self.missing: list[tuple[int, int]] = []  # While it pulls: the kind and index of each block to come.

    @property
    def num_uncomputed(self) -> int:
        return self.num_tokens - self.block_table.num_computed

    @property
    def reuse_limit(self) -> int:
        """How many tokens may come from a cache. The rest must be computed, for their logits."""
        return len(self.scores) if len(self.scores) < self.num_scores else self.num_tokens - 1

    @property
    def can_run_ahead(self) -> bool:
        """Whether the step after its next draw can be scheduled without knowing that token."""
        return not self._needs_last_token and self.num_tokens + 1 < self.final_length

    def draw(self, position: int) -> Draw:
        return Draw(self.sampling, self.choice, position, self.token_ids, self.num_prompt_tokens, self.mask)

    def append(self, token_id: int) -> None:
        self.token_ids.output.append(token_id)
        self.num_tokens += 1
        self.awaits_mask = self.mask is not None

    def targets(self, start: int, end: int) -> "array[int]":
        """The prompt tokens that computing from `start` to `end` has to score."""
        return self.token_ids[start + 1 : min(end, self.num_scores) + 1]

    def finish_reason(self) -> FinishReason | None:
        """Why the newest token ends the sequence, or None if it goes on."""
        if self.token_ids.output[-1] in self.sampling.stop_token_ids:
            return "stop"
        return "length" if self.num_tokens >= self._max_tokens else None
