"""Computes the masks of constrained sequences off the event loop, and bounds the memory of each tenant's grammars."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Callable, Collection
from functools import partial

from baton_shared.errors import RequestError
from baton_worker.engine.grammar import MAX_STATES, Grammars, Mask, Matcher, TooManyStatesError
from baton_worker.engine.lanes import Lanes
from baton_worker.engine.sequence import Sequence, SequenceStatus

log = logging.getLogger(__name__)

# llguidance does not report its memory. It grows with the grammar's text, and with the lexer states that masks visit.
_BYTES_PER_CHARACTER = 100
_BYTES_PER_STATE = 1024
_FIRST_MAX_STATES = 4096
_FREE_BYTES = 5 * 2**20  # Each request may use this much, which is enough for an ordinary schema.
_TENANT_BYTES = 512 * 2**20  # What a tenant's requests use beyond that must fit in here.

_TOKENS_PER_REPLAY = 64  # Consuming tokens holds the GIL, so a long output is replayed in pieces.
_WAIT_SECONDS = (0.002, 0.020)  # A step waits for masks for half as long as the last step took, within this range.


class RequestGrammar:
    """One request's grammar, and a matcher for each choice. The matchers share one lexer, and so one thread.

    They can be dropped at any time, and are then built again from the choices' outputs.
    """

    def __init__(self, grammars: Grammars, text: str, tenant: bytes, sequences: Collection[Sequence]) -> None:
        self.tenant = tenant
        self.max_states = _FIRST_MAX_STATES
        self.max_bytes = -1  # What its tenant's budget has granted it. Only the event loop sets this.
        self._grammars = grammars
        self._text = text
        self._sequences = sequences
        self._start: Matcher | None = None
        self._matchers: dict[Sequence, tuple[Matcher, int]] = {}  # With each, the output tokens that it has consumed.

    @property
    def num_bytes(self) -> int:
        """What it needs from its tenant's budget."""
        return max(0, len(self._text) * _BYTES_PER_CHARACTER + self.max_states * _BYTES_PER_STATE - _FREE_BYTES)

    @property
    def has_memory(self) -> bool:
        return self.num_bytes <= self.max_bytes

    @property
    def is_running(self) -> bool:
        return any(sequence.status is not SequenceStatus.WAITING for sequence in self._sequences)

    def check(self) -> None:
        """Compile the grammar. Raises a `RequestError` if it is not valid."""
        while self._start is None:
            try:
                self._start = self._grammars.compile(self._text, self.max_states)
            except TooManyStatesError as error:
                self._grow(error)

    def next_mask(self, sequence: Sequence) -> Mask | None:
        """None if the grammar must first be granted more memory."""
        if not self.has_memory:
            return None
        try:
            self._start = self._start or self._grammars.compile(self._text, self.max_states)
            matcher, num_consumed = self._matchers.get(sequence) or (self._start.copy(), 0)
            output = sequence.token_ids.output
            for start in range(num_consumed, len(output), _TOKENS_PER_REPLAY):
                matcher.consume(output[start : start + _TOKENS_PER_REPLAY])
            self._matchers[sequence] = matcher, len(output)
            return matcher.allowed()
        except TooManyStatesError as error:
            self._grow(error)
            return None

    def drop(self) -> None:
        self._start = None
        self._matchers.clear()

    def _grow(self, error: TooManyStatesError) -> None:
        if self.max_states >= MAX_STATES:
            raise error
        self.drop()
        self.max_states = min(2 * self.max_states, MAX_STATES)


class _Budget:
    """The memory of one tenant's large grammars."""

    def __init__(self) -> None:
        self.holders: dict[RequestGrammar, int] = {}
        self.waiting: dict[RequestGrammar, list[Sequence]] = {}  # With each, the sequences that need a mask.

    def has_room_for(self, grammar: RequestGrammar) -> bool:
        return not self.holders or sum(self.holders.values()) + grammar.num_bytes <= _TENANT_BYTES


class Masks:
    """A sequence sits out the steps until its mask is ready. All other sequences go on."""

    def __init__(self, on_ready: Callable[[], None], on_error: Callable[[str, RequestError], None]) -> None:
        self._on_ready = on_ready
        self._on_error = on_error
        self._lanes = Lanes("masks", self._note_idle)
        self._budgets: defaultdict[bytes, _Budget] = defaultdict(_Budget)
        self._short: set[bytes] = set()  # The tenants that have grammars waiting for memory.
        self._late: set[bytes] = set()  # The tenants that a step has given up waiting for, until they catch up.
        self._all_ready = asyncio.Event()

    def adopt(self, grammar: RequestGrammar) -> None:
        """Keep a grammar that was just compiled, if there is memory for it."""
        if not grammar.num_bytes or (
            grammar.tenant not in self._short and self._budgets[grammar.tenant].has_room_for(grammar)
        ):
            self._grant(grammar)
        else:
            self._revoke(grammar)

    def request(self, grammar: RequestGrammar, sequence: Sequence) -> None:
        """Have the mask for a sequence's next token computed."""
        if grammar.has_memory:
            self._lanes.add(
                grammar.tenant, partial(grammar.next_mask, sequence), partial(self._take, grammar, sequence)
            )
            return
        budget = self._budgets[grammar.tenant]
        budget.holders.pop(grammar, None)  # If it has outgrown its memory, it has dropped its matchers.
        budget.waiting.setdefault(grammar, []).append(sequence)
        self._short.add(grammar.tenant)
        self._on_ready()

    def release(self, grammar: RequestGrammar) -> None:
        self._budgets[grammar.tenant].waiting.pop(grammar, None)
        self._revoke(grammar)
        self._on_ready()

    def share_memory(self) -> None:
        """Give memory to the grammars that wait for it. Call this whenever sequences have started or stopped."""
        for tenant in list(self._short):
            budget = self._budgets[tenant]
            while budget.waiting and (grammar := self._next_with_room(budget)):
                self._grant(grammar)
                for sequence in budget.waiting.pop(grammar):
                    self.request(grammar, sequence)
            if not budget.waiting:
                self._short.remove(tenant)

    async def wait_briefly(self, step_seconds: float) -> None:
        """An ordinary mask takes microseconds, so it is worth waiting for. A tenant with a backlog is not."""
        if self._late.issuperset(self._lanes.busy):
            return
        self._all_ready.clear()
        seconds = min(max(step_seconds / 2, _WAIT_SECONDS[0]), _WAIT_SECONDS[1])
        timer = asyncio.get_running_loop().call_later(seconds, self._all_ready.set)
        await self._all_ready.wait()
        timer.cancel()
        self._late.update(self._lanes.busy)

    def _note_idle(self, tenant: bytes) -> None:
        self._late.discard(tenant)
        if self._late.issuperset(self._lanes.busy):
            self._all_ready.set()

    def _take(self, grammar: RequestGrammar, sequence: Sequence, outcome: Mask | Exception | None) -> None:
        if sequence.status in (SequenceStatus.STOPPING, SequenceStatus.FINISHED):
            return
        if outcome is None:
            self.request(grammar, sequence)
        elif isinstance(outcome, RequestError):
            self._on_error(sequence.request_id, outcome)
        elif isinstance(outcome, Exception):
            log.error("A mask of request %s failed", sequence.request_id, exc_info=outcome)
            self._on_error(sequence.request_id, RequestError("The worker failed on this request.", status=500))
        else:
            sequence.mask, sequence.awaits_mask = outcome, False
            self._on_ready()

    def _next_with_room(self, budget: _Budget) -> RequestGrammar | None:
        """A request that is running takes memory from those that are not, as they may be waiting for its place."""
        grammar = next((grammar for grammar in budget.waiting if grammar.is_running), next(iter(budget.waiting)))
        while not budget.has_room_for(grammar):
            idle = next((holder for holder in reversed(budget.holders) if not holder.is_running), None)
            if idle is None or not grammar.is_running:
                return None
            self._revoke(idle)
        return grammar

    def _grant(self, grammar: RequestGrammar) -> None:
        grammar.max_bytes = grammar.num_bytes
        if grammar.max_bytes:
            self._budgets[grammar.tenant].holders[grammar] = grammar.max_bytes

    def _revoke(self, grammar: RequestGrammar) -> None:
        grammar.max_bytes = -1
        self._budgets[grammar.tenant].holders.pop(grammar, None)
        self._lanes.add(grammar.tenant, grammar.drop, lambda _: None)  # Freeing a large one takes milliseconds.
