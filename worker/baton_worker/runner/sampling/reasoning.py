"""Closes a reasoning that has used up its budget. This needs no tensors, so the simulator does it too."""

from collections.abc import Callable, Sequence
from operator import attrgetter

from baton_shared.sampling import ReasoningBudget
from baton_worker.engine.step import Draw
from baton_worker.runner.sampling.memo import Memo

# White space may come before the opening marker. A marker that comes any later is part of an answer.
_MOST_TOKENS_BEFORE_OPENING = 2

Decode = Callable[[Sequence[int]], str]


class _Reasoning:
    """How far one output has come with its reasoning. It depends only on the tokens that it has read."""

    def __init__(self, budget: ReasoningBudget, num_prompt_tokens: int, decode: Decode | None) -> None:
        self._budget = budget
        # A model may spell a marker of several tokens with other tokens, such as ".</" for "." and "</".
        self._decode = decode if len(budget.close_ids) > 1 else None
        self._close_text = self._decode(budget.close_ids) if self._decode else ""
        self._num_read = num_prompt_tokens
        self._opens_by = num_prompt_tokens + _MOST_TOKENS_BEFORE_OPENING + len(budget.open_ids)
        self._is_open = not budget.open_ids
        self._is_over = False
        self._num_tokens = 0
        self._recent: tuple[int, ...] = ()  # The last few tokens, enough to hold a marker.
        self._num_recent = max(len(budget.open_ids), len(budget.close_ids), len(self._close_text))

    def forced_token(self, draw: Draw) -> int | None:
        if self._is_over:
            return None
        for token_id in draw.tokens_from(self._num_read):
            self._read(token_id)
            if self._is_over:
                return None
        if not self._is_open or self._num_tokens < self._budget.max_tokens:
            return None
        # Go on with as much of the close as is there already, whether the model began it or we did.
        close_ids = self._budget.close_ids
        return next(close_ids[done] for done in reversed(range(len(close_ids))) if self._ends_with(close_ids[:done]))

    def _read(self, token_id: int) -> None:
        self._num_read += 1
        self._recent = (*self._recent, token_id)[-self._num_recent :]
        if self._is_open:
            self._num_tokens += 1
            self._is_over = self._has_closed()
        elif self._ends_with(self._budget.open_ids):
            self._is_open, self._recent = True, ()
        else:
            self._is_over = self._num_read >= self._opens_by

    def _has_closed(self) -> bool:
        if self._decode:
            return self._close_text in self._decode(self._recent)
        return self._ends_with(self._budget.close_ids)

    def _ends_with(self, marker: tuple[int, ...]) -> bool:
        return not marker or self._recent[-len(marker) :] == marker


class ReasoningBudgets:
    def __init__(self) -> None:
        self.decode: Decode | None = None  # Without this, a marker is known only by its usual tokens.
        self._reasonings = Memo(attrgetter("token_ids"), self._start_reasoning)

    def keep_only(self, draws: Sequence[Draw]) -> None:
        self._reasonings.keep_only(draws)

    def forced_token(self, draw: Draw) -> int | None:
        """The token to write in place of drawing one, if there is one.

        A grammar may not allow the close yet, as in the middle of a character. The close then waits until it does.
        """
        if not draw.sampling.reasoning_budget:
            return None
        token_id = self._reasonings[draw].forced_token(draw)
        return token_id if token_id is not None and draw.allows(token_id) else None

    def _start_reasoning(self, draw: Draw) -> _Reasoning:
        assert draw.sampling.reasoning_budget
        return _Reasoning(draw.sampling.reasoning_budget, draw.num_prompt_tokens, self.decode)
