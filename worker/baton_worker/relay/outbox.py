"""The notices and tokens that a worker has not yet sent to one router."""

import asyncio
from collections import deque

from msgspec.structs import replace

from baton_shared.wire.messages import Notice, PromptScores, Reuse, TokenOutput

# A frame holds the scores of at most this many prompt tokens, so that a long prompt's do not hold up other streams.
SCORES_PER_FRAME = 256


class Outbox:
    """Everything that is added during one turn of the event loop is sent in one frame, except many prompt scores."""

    def __init__(self, splits_scores: bool = False) -> None:
        self.has_news = asyncio.Event()
        self._splits_scores = splits_scores
        self._notices: list[Notice] = []
        self._outputs: list[TokenOutput] = []
        self._unsent_scores: dict[str, deque[PromptScores]] = {}  # By request id.

    @property
    def has_unsent_scores(self) -> bool:
        return bool(self._unsent_scores)

    def notify(self, notice: Notice) -> None:
        if isinstance(notice, Reuse) and len(scores := notice.prompt_scores) > SCORES_PER_FRAME and self._splits_scores:
            self._unsent_scores[notice.request_id] = deque(
                PromptScores(notice.request_id, scores[start : start + SCORES_PER_FRAME])
                for start in range(0, len(scores), SCORES_PER_FRAME)
            )
            notice = replace(notice, prompt_scores=[])
        self._notices.append(notice)
        self.has_news.set()

    def output(self, output: TokenOutput) -> None:
        self._outputs.append(output)
        self.has_news.set()

    def take(self) -> tuple[list[Notice], list[TokenOutput]]:
        news = self._notices, self._outputs
        self._notices, self._outputs = [], []
        self.has_news.clear()
        return self._with_scores(*news) if self._unsent_scores else news

    def _with_scores(self, notices: list[Notice], outputs: list[TokenOutput]) -> tuple[list[Notice], list[TokenOutput]]:
        """Add one piece of scores to a frame, and keep back the tokens and reuse of requests that have more to come."""
        unsent = self._unsent_scores
        request_id = next(iter(unsent))
        pieces = unsent.pop(request_id)
        sent_notices: list[Notice] = [pieces.popleft()]
        if pieces:
            unsent[request_id] = pieces  # It goes to the back, so requests take turns.
        if unsent:
            self.has_news.set()
        for notice in notices:
            is_kept = isinstance(notice, Reuse) and notice.request_id in unsent
            (self._notices if is_kept else sent_notices).append(notice)
        self._outputs = [output for output in outputs if output.request_id in unsent]
        return sent_notices, [output for output in outputs if output.request_id not in unsent]
