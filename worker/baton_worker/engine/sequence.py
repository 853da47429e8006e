"""One choice of one request, as the scheduler sees it."""

from array import array

from baton_shared.block_keys import Chain
from baton_shared.messages import FinishReason, Source, StartRequest
from baton_shared.sampling import Logprobs
from baton_worker.cache.block_table import BlockTable
from baton_worker.cache.pool import Pool
from baton_worker.engine.step import Draw

Leader = tuple["Sequence", int]  # a sequence to wait for, until it has computed so many tokens


class Sequence:
    """Its computed tokens catch up with its known tokens, and then it draws another. There are no phases."""

    def __init__(self, pool: Pool, start: StartRequest, choice: int, output: list[int]) -> None:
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
        # The length at which this worker's part is over.
        self.final_length = len(self.token_ids) + 1 if start.phase == "context" else self._max_tokens
        self.num_cached_tokens = self.num_prompt_tokens  # falls to the least that it ever resumed from
        self.num_local = 0  # the tokens that this worker's own cache had, when it last resumed
        self.scores: list[Logprobs] = []
        self._num_scores = self.num_prompt_tokens - 1 if start.sampling.score_prompt and not output else 0

        sampling = start.sampling
        has_penalties = sampling.repetition_penalty != 1 or sampling.presence_penalty or sampling.frequency_penalty
        self._can_sample_without_history = not (has_penalties or sampling.grammar)

        self.arrival = (0, 0)  # the scheduler's step, and the sequence's number
        self.num_expected = 0  # while it waits: the tokens that it will not have to compute
        self.leader: Leader | None = None
        self.source: Source | None = None
        self.num_at_source = 0  # the tokens that can be pulled from there
        self.missing: list[tuple[int, int]] = []  # the kind and index of each block that is still being pulled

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
        """Asked after each new token."""
        if self.token_ids[-1] in self.sampling.stop_token_ids:
            return "stop"
        return "length" if len(self.token_ids) >= self._max_tokens else None
