"""The notices and tokens that a worker has not yet sent to one router."""

import asyncio

from baton_shared.messages import Notice, Status, TokenOutput


class Outbox:
    """Everything that is added during one turn of the event loop is sent in one frame."""

    def __init__(self) -> None:
        self.has_news = asyncio.Event()
        self.last_status: Status | None = None  # The status that this router was last sent.
        self.quiet_seconds = 0.0  # The time since then, rounded up to a tick.
        self._notices: list[Notice] = []
        self._outputs: list[TokenOutput] = []

    def notify(self, notice: Notice) -> None:
        self._notices.append(notice)
        self.has_news.set()

    def output(self, output: TokenOutput) -> None:
        self._outputs.append(output)
        self.has_news.set()

    def take(self) -> tuple[list[Notice], list[TokenOutput]]:
        news = self._notices, self._outputs
        self._notices, self._outputs = [], []
        self.has_news.clear()
        return news
