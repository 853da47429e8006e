"""One choice of one request, as the scheduler sees it."""

from array import array
from enum import Enum, auto

from msgspec import Struct

from baton_shared.block_keys import Chain
from baton_shared.messages import FinishReason, Source, StartRequest
from baton_shared.sampling import Logprobs
from baton_worker.cache.block_table import BlockTable
from baton_worker.cache.pool import Pool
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

    def __init__(self, pool: Pool, start: StartRequest, choice: int, output: list[int]) -> None:
        self.status = SequenceStatus.WAITING
        self.request_id = start.request_id
        self.choice = choice
        self.sampling = start.sampling
        self.priority = start.priority
        self.token_ids = array("I", start.prompt)
        self.num_prompt_tokens = len(self.token_ids)
        self.token_ids.extend(output)
        self.chain = Chain(start.root, self.token_ids, pool.kinds[0].block_size)
        self.block_table = BlockTable(pool, self.chain, start.tenant)

        self._max_tokens = self.num_prompt_tokens + start.sampling.max_tokens
        # The length at which this worker is done with it. A context worker draws only one token.
        self.final_length = len(self.token_ids) + 1 if start.phase == "context" else self._max_tokens
        self.num_cached_tokens = self.num_prompt_tokens  # The fewest tokens that it has ever been admitted with.
        self.num_local = 0  # The tokens that this worker's own cache had at its last admission.
        self.scores: list[Logprobs] = []
        self._num_scores = self.num_prompt_tokens - 1 if start.sampling.score_prompt and not output else 0

        sampling = start.sampling
        has_penalties = sampling.repetition_penalty != 1 or sampling.presence_penalty or sampling.frequency_penalty
        self._can_sample_without_history = not (has_penalties or sampling.grammar)

        self.arrival = (0, 0)  # The step at which it arrived, and a serial number that breaks ties.
        self.num_expected = 0  # While it waits: the tokens that it is expected to find in a cache.
        self.leader: Leader | None = None
        self.source: Source | None = None  # The worker to pull its blocks from.
        self.num_at_source = 0  # The tokens that can be pulled from there.
        self.missing: list[tuple[int, int]] = []  # While it pulls: the kind and index of each block to come.

    @property
    def num_uncomputed(self) -> int:
        return len(self.token_ids) - self.block_table.num_computed

    @property
    def reuse_limit(self) -> int:
        """How many tokens may come from a cache. The rest must be computed, for their logits."""
        return len(self.scores) if len(self.scores) < self._num_scores else len(self.token_ids) - 1

    @property
    def can_run_ahead(self) -> bool:
        """Whether the step after its next draw can be scheduled without knowing that token."""
        return self._can_sample_without_history and len(self.token_ids) + 1 < self.final_length

    def draw(self, position: int) -> Draw:
        return Draw(self.sampling, self.choice, position, self.token_ids, self.num_prompt_tokens)

    def targets(self, start: int, end: int) -> "array[int]":
        """The prompt tokens that computing from `start` to `end` has to score."""
        return self.token_ids[start + 1 : min(end, self._num_scores) + 1]

    def finish_reason(self) -> FinishReason | None:
        """Why the newest token ends the sequence, or None if it goes on."""
        if self.token_ids[-1] in self.sampling.stop_token_ids:
            return "stop"
        return "length" if len(self.token_ids) >= self._max_tokens else None
