"""A request's tokens as they come from its workers, and as its client reads them. It outlasts failovers and moves."""

import asyncio
from collections import deque

from baton_router.dispatch.timings import RequestTimings
from baton_router.fleet.link import Link
from baton_router.placement.planner import RoutePlanner
from baton_shared.errors import RequestError
from baton_shared.sampling import Logprobs
from baton_shared.wire.messages import Reuse, StartRequest, TokenOutput

# One read returns at most this many tokens, so that a slow client's backlog does not hold up other streams.
_MAX_OUTPUTS = 64


class Answer:
    def __init__(self, start: StartRequest, planner: RoutePlanner[Link], timings: RequestTimings) -> None:
        self.open_choices = start.outputs  # Each choice that has not ended, with its tokens so far.
        self.prompt_scores: list[Logprobs] = []
        self.has_outgrown_worker = False  # Whether a choice has reached its worker's limit, but not another's.
        self.error: RequestError | None = None  # The reader gets it after the last token.
        self.changed = asyncio.Event()  # It wakes the driver's task.
        self._loop = asyncio.get_running_loop()
        # This wakes the reader of the outputs. That happens for each token, and a future costs less than an event.
        self._reader = self._loop.create_future()
        self._max_tokens = start.sampling.max_tokens
        self._planner = planner
        self._timings = timings
        self._unread: deque[TokenOutput] = deque()
        self._stopped: set[int] = set()  # The choices whose unread tokens are dropped.

    async def outputs(self) -> list[TokenOutput]:
        unread = self._unread
        while unread or self.open_choices:
            if not unread:
                await self.next_update()
            if len(unread) > _MAX_OUTPUTS:
                await asyncio.sleep(0)
                outputs = [unread.popleft() for _ in range(_MAX_OUTPUTS)]
            else:
                outputs = list(unread)
                unread.clear()
            if self._stopped:
                outputs = [output for output in outputs if output.choice not in self._stopped]
            if outputs:
                return outputs
        return []

    def stop(self, choice: int) -> list[int] | None:
        """Returns the choice's tokens, if it was still open."""
        self._stopped.add(choice)
        return self.open_choices.pop(choice, None)

    def note_reuse(self, reuse: Reuse, prompt_scores: list[Logprobs], link: Link) -> None:
        self._timings.reused(reuse)
        if self._planner.weights is None and link.serving:  # This notice comes with the answer's first token.
            self._planner.weights = link.serving.format.weights
            self.prompt_scores = prompt_scores

    def note_output(self, output: TokenOutput, link: Link) -> bool:
        if (tokens := self.open_choices.get(output.choice)) is None:
            return False
        tokens.append(output.token_id)
        self._timings.token(len(tokens))
        if not self._unread:  # The reader waits only when it has read everything.
            self.wake_reader()
        self._unread.append(output)
        if output.finish_reason:
            self._planner.expect_answer(link, tokens[:-1])
            is_cut_short = output.finish_reason == "length" and len(tokens) < self._max_tokens
            if is_cut_short and self._planner.can_continue():
                output.finish_reason = None
                self.has_outgrown_worker = True
            else:
                del self.open_choices[output.choice]
            self.changed.set()
        return True

    def next_update(self) -> asyncio.Future[None]:
        if self.error:
            raise self.error
        self._reader = self._loop.create_future()
        return self._reader

    def wake_reader(self) -> None:
        if not self._reader.done():
            self._reader.set_result(None)
