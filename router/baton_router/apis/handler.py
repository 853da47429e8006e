"""The steps that every public route shares: assign an id, identify the tenant, format errors, and log."""

import re
import secrets
from collections.abc import Awaitable, Callable
from typing import Protocol

from aiohttp import web
from aiohttp.typedefs import Handler

from baton_router.apis.errors import ErrorShape, openai_error
from baton_router.apis.http_request import HttpRequest, json_response
from baton_router.intake.service import IntakeService, RequestInfo
from baton_shared.errors import RequestError

Endpoint = Callable[[HttpRequest], Awaitable[web.StreamResponse]]

_HUNG_UP = 499
_CALLER_ID = re.compile(r"[ -~]{1,128}")


class Authenticator(Protocol):
    def identify(self, request: web.Request) -> str:
        """The request's tenant. Raises `RequestError`."""


def error_response(
    error: RequestError, shape: ErrorShape = openai_error, headers: dict[str, str] | None = None
) -> web.Response:
    response = json_response(shape(error), error.status, headers)
    if error.status in (429, 503):
        response.headers["Retry-After"] = "1"
    return response


def make_handler(
    label: str, endpoint: Endpoint, shape: ErrorShape, service: IntakeService, tenants: Authenticator
) -> Handler:
    async def handle(raw: web.Request) -> web.StreamResponse:
        caller_id = _CALLER_ID.match(raw.headers.get("x-request-id", ""))
        http = HttpRequest(raw, service, RequestInfo(secrets.token_hex(16), caller_id and caller_id[0]))
        status = _HUNG_UP
        try:
            try:
                http.info.tenant = tenants.identify(raw)
                response = await endpoint(http)
            except Exception as error:
                response = error_response(http.as_request_error(error), shape, http.headers)
            status = response.status
            return response
        finally:
            http.record(label, status)

    return handle
