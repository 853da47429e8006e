"""Puts a router together, and runs it until it is told to stop."""

import asyncio
import gc
import logging
import os
import socket
import sys
from contextlib import AsyncExitStack, suppress

import uvloop
from aiohttp import web

from baton_router.admin import console
from baton_router.admin.routes import AdminRoutes
from baton_router.aiohttp_internals import close_connections
from baton_router.apis.routes import add_routes
from baton_router.clients.deadlines import keep_dropping_stalled_readers
from baton_router.dispatch.dispatcher import Dispatcher
from baton_router.fleet.discovery import Discovery
from baton_router.fleet.registry import WorkerRegistry
from baton_router.intake.tenants import Tenants
from baton_router.settings import LISTENER_VARIABLE, RouterSettings
from baton_shared import table
from baton_shared.checkpoint import Checkpoint
from baton_shared.errors import RequestError
from baton_shared.logs.privacy import censor_uncaught_errors
from baton_shared.rendering.renderer import Renderer
from baton_shared.wire import network
from baton_shared.wire.signing import Keyring

log = logging.getLogger(__name__)

_DISCOVERY_WAIT_SECONDS = 1.0
_FAREWELL_SECONDS = 1.0  # how long the requests that outlast a drain get to send their errors
# Python's thread switch interval. While a thread renders a large prompt, the event loop has to wait this long for the
# GIL after each system call, so it is set well below the default.
_SWITCH_SECONDS = 0.0005
# How many new objects trigger a garbage collection. With Python's much lower default, most collections would only look
# at requests that are about to end anyway.
_YOUNG_OBJECTS = 10_000


def serve(settings: RouterSettings, keyring: Keyring) -> None:
    network.allow_many_connections()
    sys.setswitchinterval(_SWITCH_SECONDS)
    tenants = Tenants(settings)
    checkpoint = Checkpoint.open(settings.model, settings.revision)
    renderer = Renderer.load(checkpoint, settings.chat_template)
    renderer.check_defaults(settings.default_chat_template_kwargs)
    uvloop.run(_serve(settings, keyring, tenants, checkpoint, renderer))


async def _serve(
    settings: RouterSettings, keyring: Keyring, tenants: Tenants, checkpoint: Checkpoint, renderer: Renderer
) -> None:
    async with table.connect(settings.redis) as redis, network.dialler(settings) as session, AsyncExitStack() as exits:
        model = table.Model.of(checkpoint, renderer)
        registry = WorkerRegistry(session, keyring)
        dispatcher = Dispatcher(settings, registry, keyring, model)
        admin = AdminRoutes(settings, registry, dispatcher, tenants)

        app = web.Application(client_max_size=settings.max_body_bytes)
        tenants.allowed_origins.add_to(app)
        app.add_routes(admin.routes() + console.routes())
        add_routes(
            app,
            settings=settings,
            checkpoint=checkpoint,
            renderer=renderer,
            dispatcher=dispatcher,
            tenants=tenants,
            redis=redis,
            keyring=keyring,
        )
        loops = [registry.run(), Discovery(table.TableReader(redis, keyring), registry, model).run()]
        if settings.api_keys_file:
            loops.append(tenants.keep_reloading())
        tasks = [asyncio.create_task(loop) for loop in loops]
        exits.push_async_callback(network.cancel, tasks)
        listener = None
        if descriptor := os.environ.get(LISTENER_VARIABLE):
            listener = socket.socket(fileno=int(descriptor))
            # Other router processes share this socket. Wait until this one knows some workers, or it would refuse
            # requests that the other processes can serve.
            with suppress(TimeoutError):
                await asyncio.wait_for(registry.has_had_workers.wait(), _DISCOVERY_WAIT_SECONDS)
        async with network.listening(app, settings, settings.port, listener, settings.client_timeout_seconds) as runner:
            tasks.append(asyncio.create_task(keep_dropping_stalled_readers(runner, settings.client_timeout_seconds)))

            async def drain() -> None:
                """Take no new connection, and close each open one after its current request."""
                log.info("The router is draining")
                admin.is_draining = True
                for site in runner.sites:
                    await site.stop()
                await asyncio.sleep(0)  # let the handlers of requests that have already arrived start
                await close_connections(runner)

            censor_uncaught_errors()
            gc.freeze()
            gc.set_threshold(_YOUNG_OBJECTS)
            log.info("The router listens at %s", network.base_url(settings, settings.host, runner))
            # The shields keep the links to the workers open until the last requests have been ended.
            await network.run_until_stopped([asyncio.shield(task) for task in tasks], drain, settings.drain_seconds)
            stopped = RequestError("The router stopped before this request was done. Try again.", status=503)
            await tenants.open_requests.end_all(stopped, _FAREWELL_SECONDS)
    os._exit(0)  # Python would wait for each thread, though the requests that they work for have ended
