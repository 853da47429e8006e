"""The routes for operators and monitoring: health, readiness, metrics and /admin."""

from typing import TypeVar

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client.aiohttp import make_aiohttp_handler

from baton_router import metrics
from baton_router.admin.scaling import Scale, scale
from baton_router.apis.handler import error_response
from baton_router.apis.http_request import json_response
from baton_router.clients.deadlines import receive_within
from baton_router.dispatch.dispatcher import Dispatcher
from baton_router.fleet.registry import WorkerRegistry
from baton_router.intake.body import decode
from baton_router.intake.tenants import Tenants
from baton_router.settings import RouterSettings
from baton_shared.errors import RequestError

Body = TypeVar("Body")


class _ResetBody(msgspec.Struct, forbid_unknown_fields=True):
    tenant: str | None = None


class _DrainBody(msgspec.Struct, forbid_unknown_fields=True):
    name: str


class AdminRoutes:
    def __init__(
        self, settings: RouterSettings, registry: WorkerRegistry, dispatcher: Dispatcher, tenants: Tenants
    ) -> None:
        self.is_draining = False
        self._settings = settings
        self._registry = registry
        self._dispatcher = dispatcher
        self._tenants = tenants
        self._export_metrics = make_aiohttp_handler(metrics.registry())

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/health", _with_error_responses(self._health)),
            web.get("/ready", _with_error_responses(self._ready)),
            web.get("/metrics", _with_error_responses(self._metrics)),
            web.get("/admin/fleet", _with_error_responses(self._fleet)),
            web.post("/admin/cache/reset", _with_error_responses(self._reset_cache)),
            web.post("/admin/drain", _with_error_responses(self._drain)),
            web.post("/admin/scale", _with_error_responses(self._scale)),
        ]

    async def _health(self, request: web.Request) -> web.Response:
        return json_response({"status": "ok"})

    async def _ready(self, request: web.Request) -> web.Response:
        if self.is_draining or not self._registry.view.cohorts:
            raise RequestError("The router is draining." if self.is_draining else "No worker is ready.", status=503)
        return json_response({"status": "ready"})

    async def _metrics(self, request: web.Request) -> web.StreamResponse:
        self._tenants.require_metrics_reader(request)
        response: web.StreamResponse = await self._export_metrics(request)
        return response

    async def _fleet(self, request: web.Request) -> web.Response:
        self._tenants.require_admin(request)
        workers = [
            link.describe() for link in sorted(self._registry.links.values(), key=lambda link: link.name) if link.status
        ]
        return json_response({"workers": workers})

    async def _reset_cache(self, request: web.Request) -> web.Response:
        self._tenants.require_admin(request)
        name = (await self._read(request, _ResetBody, 'no body, or {"tenant": NAME}')).tenant
        tenant = None if name is None else self._tenants.resolve(name)
        return json_response({"workers": await self._dispatcher.reset_cache(tenant)})

    async def _drain(self, request: web.Request) -> web.Response:
        self._tenants.require_admin(request)
        name = (await self._read(request, _DrainBody, '{"name": NAME}')).name
        await self._dispatcher.drain(name)
        return json_response({"workers": [name]})

    async def _scale(self, request: web.Request) -> web.Response:
        self._tenants.require_admin(request)
        return json_response({"workers": await scale(await self._read(request, Scale, '{"role": ROLE, "count": N}'))})

    async def _read(self, request: web.Request, shape: type[Body], example: str) -> Body:
        data = await receive_within(request, self._settings.client_timeout_seconds)
        try:
            return decode(data or b"{}", shape)
        except RequestError as error:
            raise RequestError(f"{error.message} Send {example}.", param=error.param) from error


def _with_error_responses(handler: Handler) -> Handler:
    """Wrap a handler, so that a `RequestError` becomes an error response."""

    async def answer(request: web.Request) -> web.StreamResponse:
        try:
            return await handler(request)
        except RequestError as error:
            return error_response(error)

    return answer
