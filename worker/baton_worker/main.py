"""Puts a worker together, and runs it until it is told to stop."""

import asyncio
import gc
import logging
import os
import socket
from concurrent.futures import ThreadPoolExecutor

import uvloop

from baton_shared import table
from baton_shared.checkpoint import Checkpoint
from baton_shared.logs.privacy import censor_uncaught_errors
from baton_shared.rendering.renderer import Renderer
from baton_shared.wire import network
from baton_shared.wire.signing import Keyring, Receiver
from baton_worker.engine.grammar import Grammars
from baton_worker.engine.loop import Engine
from baton_worker.engine.step import Runner
from baton_worker.relay.admission import Admission
from baton_worker.relay.publisher import Publisher, own_address
from baton_worker.relay.server import Server
from baton_worker.runner.simulator import Simulator
from baton_worker.settings import CORES_VARIABLE, WorkerSettings
from baton_worker.transfer.tcp import Peers

log = logging.getLogger(__name__)

_WILDCARDS = {"0.0.0.0": socket.AF_INET, "::": socket.AF_INET6}
_DRAIN_POLL_SECONDS = 0.05


def serve(settings: WorkerSettings, keyring: Keyring) -> None:
    # OpenMP reads this as torch loads. By default it spins for milliseconds, even on the core of the thread it awaits.
    os.environ.setdefault("GOMP_SPINCOUNT", "20000")
    uvloop.run(Worker(settings, keyring).serve())
    os._exit(0)  # the step thread may be loading or hung, and Python would wait for it


class Worker:
    def __init__(self, settings: WorkerSettings, keyring: Keyring) -> None:
        self._settings = settings
        self._keyring = keyring
        self._checkpoint = Checkpoint.open(settings.model, settings.revision)
        self._renderer = Renderer.load(self._checkpoint, settings.chat_template)
        self._receiver = Receiver(keyring)
        self._name = settings.name or f"{settings.role}-{self._receiver.boot_id.hex()[:6]}"
        self._server = Server(self._receiver, settings)
        self._admission: Admission | None = None

    async def serve(self) -> None:
        settings = self._settings
        async with (
            table.connect(settings.redis) as redis,
            network.dialler(settings) as session,
            network.listening(self._server.app, settings, settings.port) as site,
        ):

            async def make_writer() -> table.TableWriter:
                host = settings.advertise or settings.host
                if host in _WILDCARDS:
                    host = await own_address(redis, _WILDCARDS[host])
                url = network.base_url(settings, host, site)
                log.info("%s listens at %s", self._name, url)
                model = table.Model.of(self._checkpoint, self._renderer)
                registration = table.Registration(self._receiver.boot_id, self._name, settings.role, url, model)
                return table.TableWriter(redis, self._keyring, registration)

            publisher = Publisher(make_writer)
            duties = [
                publisher.run(),
                self._server.keep_reporting(),
                self._run(Peers(session, self._keyring), publisher),
            ]
            await network.run_until_stopped(duties, self._drain, settings.drain_seconds)

    def _load(self) -> Runner:
        if self._settings.simulate:
            return Simulator(self._settings, self._checkpoint, self._renderer)
        # These modules import torch.
        from baton_worker.runner.device.cores import SharedCores, count_cores
        from baton_worker.runner.loading.load import load_runner
        from baton_worker.runner.model_runner import ModelRunner
        from baton_worker.runner.parallel.ranks import load_parallel

        num_cores = count_cores()
        load = load_parallel if self._settings.tensor_parallel > 1 else load_runner
        runner = load(self._settings, self._checkpoint)
        if isinstance(runner, ModelRunner) and (path := os.environ.get(CORES_VARIABLE)):
            runner.claim_cores = SharedCores(path, num_cores).step
        runner.sampler.keep_to(self._renderer.tokenizer)
        return runner

    async def _run(self, peers: Peers, publisher: Publisher) -> None:
        thread = ThreadPoolExecutor(1, "step")
        runner = await asyncio.get_running_loop().run_in_executor(thread, self._load)
        gc.freeze()  # or each full collection would walk through all of torch, in the middle of a stream
        engine = Engine(runner, thread, peers, self._settings)
        grammars = Grammars(self._renderer.tokenizer, runner.vocab_size, self._checkpoint.end_of_text_ids)
        grammars.warm_up()
        self._admission = Admission(engine, self._renderer, grammars, self._settings)
        self._server.open(self._admission)
        publisher.pool = engine.scheduler.pool
        censor_uncaught_errors()
        log.info("%s is ready, with the weights %s", self._name, runner.weights)
        await engine.run()

    async def _drain(self) -> None:
        """Leave placement, and wait for all requests and leases. Routers move whatever outlasts the drain."""
        if self._admission:
            log.info("%s is draining", self._name)
            self._admission.is_draining = True
            self._server.report()
            while self._admission.engine.requests or self._admission.engine.leases:
                await asyncio.sleep(_DRAIN_POLL_SECONDS)
            await asyncio.sleep(_DRAIN_POLL_SECONDS)  # for the last frames to leave
