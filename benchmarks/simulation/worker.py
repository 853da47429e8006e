"""A real worker's engine, admission and publisher, joined to the router's link in memory."""

import asyncio
from collections.abc import Coroutine
from types import SimpleNamespace
from typing import Any, cast

from baton_router.fleet.link import Link
from baton_shared.rendering.renderer import Renderer
from baton_shared.table import Model, TableWriter
from baton_shared.wire.messages import STATUS_SECONDS, Frame, Heartbeat, Status, Waiting
from baton_worker.engine.grammar import Grammars
from baton_worker.engine.loop import Engine
from baton_worker.relay.admission import Admission
from baton_worker.relay.outbox import Outbox
from baton_worker.relay.publisher import Publisher
from baton_worker.relay.status import WaitingRequests, serving_of, status_of
from baton_worker.settings import WorkerSettings
from benchmarks.simulation.model import CostModel, VirtualThread
from benchmarks.simulation.network import HintTable, HintWriter, Network

MODEL = Model(hub_name=None, config="simulated", tokenizer_and_template="simulated")

# A trace has no chats and no grammars, so admission needs only the renderer's fingerprint.
_RENDERER = cast(Renderer, SimpleNamespace(fingerprint=MODEL.tokenizer_and_template))
_GRAMMARS = cast(Grammars, None)
_REPORT_SECONDS = STATUS_SECONDS / 5  # This is how often a worker's server reports a change of load.


class VirtualWorker:
    def __init__(self, settings: WorkerSettings, link: Link, network: Network, table: HintTable) -> None:
        self.link = link
        self.model = CostModel(settings)
        self.engine = engine = Engine(self.model, VirtualThread(self.model), network, settings)
        self._admission = Admission(engine, _RENDERER, _GRAMMARS, settings)
        self._outbox = Outbox()
        self._table = table
        network.join(link.source, engine.provider)
        self._serving = serving_of(engine, settings, since=0.0)
        link.receive(Frame(self._status(), [self._serving], []))

    def duties(self) -> list[Coroutine[Any, Any, None]]:
        """The caller runs these until the replay ends."""
        publisher = Publisher(self._make_writer)
        publisher.pool = self.engine.scheduler.pool
        return [self.engine.run(), publisher.run(), self._carry_commands(), self._carry_frames(), self._report_load()]

    async def _make_writer(self) -> TableWriter:
        return cast(TableWriter, HintWriter(self._table, self.link.slot))

    async def _carry_commands(self) -> None:
        while True:
            if not isinstance(command := await self.link.next_command(), Heartbeat):
                self._admission.handle(command, self._outbox)

    async def _carry_frames(self) -> None:
        while await self._outbox.has_news.wait():
            self.link.receive(Frame(self._status(), *self._outbox.take()))

    async def _report_load(self) -> None:
        waiting = WaitingRequests()
        while True:
            await asyncio.sleep(_REPORT_SECONDS)
            for request in waiting.tick(self.engine, _REPORT_SECONDS):
                self._outbox.notify(Waiting(request.start.request_id))
            if self._status() != self.link.status:
                self._outbox.has_news.set()

    def _status(self) -> Status:
        return status_of(self._admission, self._serving)
