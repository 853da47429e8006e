"""Starts each request on the fleet, and sends operators' commands to the workers."""

import asyncio
import random
import secrets
from array import array
from collections.abc import Callable
from functools import lru_cache
from hashlib import sha256
from typing import Protocol

import msgspec

from baton_router.dispatch.driver import RequestDriver
from baton_router.dispatch.interface import DispatchedRequest, RenderedRequest
from baton_router.fleet.link import Link, PendingCommand
from baton_router.fleet.view import FleetView
from baton_router.placement.planner import RoutePlanner
from baton_router.settings import RouterSettings
from baton_shared.block_keys import root_key
from baton_shared.errors import RequestError
from baton_shared.table import Model
from baton_shared.wire.messages import Drain, Reset, StartRequest
from baton_shared.wire.signing import Keyring

_root_key = lru_cache(maxsize=1024)(root_key)

# It takes the arguments of `RoutePlanner`.
PlannerFactory = Callable[[FleetView[Link], bytes, "array[int]", int, bool], RoutePlanner[Link]]


class Workers(Protocol):
    """What a dispatcher needs of the `WorkerRegistry`."""

    links: dict[bytes, Link]
    view: FleetView[Link]


class Dispatcher:
    def __init__(
        self,
        settings: RouterSettings,
        registry: Workers,
        keyring: Keyring,
        model: Model,
        make_planner: PlannerFactory = RoutePlanner,
    ) -> None:
        self._make_planner = make_planner
        self._settings = settings
        self._registry = registry
        self._keyring = keyring
        self._model = model
        self._draining = asyncio.Lock()
        self._turn = random.getrandbits(16)  # Each router starts its rotation at a different worker.

    @property
    def max_model_len(self) -> int | None:
        return self._registry.view.max_model_len

    async def start(self, request: RenderedRequest) -> DispatchedRequest:
        """Returns once a worker has admitted the request, so that a refusal can still be an HTTP error."""
        start = StartRequest(
            request_id=request.id,
            caller_id=request.caller_id,
            phase="both",
            prompt=request.prompt.tobytes(),
            outputs={choice: [] for choice in range(request.sampling.num_choices)},
            sampling=request.sampling,
            root=_root_key(self._keyring.current, self._model.config, request.tenant, request.cache_salt),
            tenant=_tenant_tag(request.tenant),
            priority=request.priority,
            renderer=self._model.tokenizer_and_template,
            controls=msgspec.json.encode(request.chat.controls) if request.chat else b"",
            chat=msgspec.json.encode(request.chat)
            if request.chat and random.random() < self._settings.rerender_share
            else b"",
        )
        self._turn += 1
        planner = self._make_planner(
            self._registry.view, start.root, request.prompt, self._turn, self._settings.disaggregate == "auto"
        )
        driver = RequestDriver(start, planner)
        try:
            await driver.admitted()
        except BaseException:
            driver.close()
            raise
        return driver

    async def reset_cache(self, tenant: str | None) -> list[str]:
        """Empty every worker's cache, or one tenant's part of it. Returns their names when all are done."""
        links = [link for link in self._registry.links.values() if link.serving and not link.is_replaced]
        if missed := await _broadcast(
            links, Reset(secrets.token_hex(16), None if tenant is None else _tenant_tag(tenant))
        ):
            raise RequestError(f"These workers are out of reach and were not reset: {', '.join(missed)}.", status=503)
        return [link.name for link in links]

    async def drain(self, name: str) -> None:
        """Returns once the worker takes no new request."""
        async with self._draining:  # Otherwise two drains at once could each count on the other's worker to stay.
            in_reach = [link for link in self._registry.links.values() if link.status]
            links = [link for link in in_reach if link.name == name]
            if not links:
                raise RequestError("No worker in reach has this name. `baton status` lists them.", status=404)
            if all(link in links for link in in_reach if link.is_serving):
                raise RequestError(f"Draining {name} would leave no ready worker. Add another first.", status=409)
            if await _broadcast(links, Drain(secrets.token_hex(16))):
                raise RequestError(f"{name} is starting or out of reach. Try again shortly.", status=503)


async def _broadcast(links: list[Link], command: Reset | Drain) -> list[str]:
    """Send a command to these workers and wait for their answers. Returns the names of those that did not accept."""
    changed = asyncio.Event()
    pending_commands = {link: PendingCommand(command.request_id, changed) for link in links if link.status}
    try:
        for link, pending in pending_commands.items():
            link.begin(pending, command)
        while not all(pending.is_accepted or pending.error for pending in pending_commands.values()):
            await changed.wait()
            changed.clear()
    finally:
        for link, pending in pending_commands.items():
            link.end(pending, cancel=False)
    return [link.name for link in links if link not in pending_commands or not pending_commands[link].is_accepted]


@lru_cache(maxsize=1024)
def _tenant_tag(tenant: str) -> bytes:
    return sha256(tenant.encode(errors="surrogatepass")).digest()[:16] if tenant else b""
