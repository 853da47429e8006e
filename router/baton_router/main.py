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
from baton_router.apis.routes import add_routes
from baton_router.dispatch.dispatcher import Dispatcher
from baton_router.fleet.discovery import Discovery
from baton_router.fleet.registry import WorkerRegistry
from baton_router.intake.tenants import Tenants
from baton_router.settings import LISTENER_VARIABLE, RouterSettings
from baton_shared import network, table
from baton_shared.checkpoint import Checkpoint
from baton_shared.rendering.renderer import Renderer
from baton_shared.signing import Keyring

log = logging.getLogger(__name__)

_MEETING_SECONDS = 1.0
# While a thread renders a large prompt, the event loop waits this long for the GIL after each system call.
_SWITCH_SECONDS = 0.0005
# Between two collections. With Python's default, most would look at requests that are about to end anyway.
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
        admin = AdminRoutes(registry, dispatcher, tenants)

        app = web.Application(client_max_size=settings.max_body_bytes)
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
        duties = [registry.run(), Discovery(table.TableReader(redis, keyring), registry, model).run()]
        if settings.api_keys_file:
            duties.append(tenants.keep_reloading())
        tasks = [asyncio.create_task(duty) for duty in duties]
        exits.push_async_callback(network.cancel, tasks)
        listener = None
        if descriptor := os.environ.get(LISTENER_VARIABLE):
            listener = socket.socket(fileno=int(descriptor))
            # Until this process has met the workers, it would refuse requests that the others can serve.
            with suppress(TimeoutError):
                await asyncio.wait_for(registry.has_had_workers.wait(), _MEETING_SECONDS)
        async with network.listening(app, settings, settings.port, listener) as runner:

            async def drain() -> None:
                """Take no new connection, and close each open one after its current request."""
                log.info("The router is draining")
                admin.is_draining = True
                for site in runner.sites:
                    await site.stop()
                assert runner.server
                await asyncio.sleep(0)  # requests that have already arrived begin
                runner.server.pre_shutdown()
                await runner.server.shutdown(settings.drain_seconds)

            gc.freeze()
            gc.set_threshold(_YOUNG_OBJECTS)
            log.info("The router listens at %s", network.base_url(settings, settings.host, runner))
            await network.run_until_stopped(tasks, drain, settings.drain_seconds)
