"""The steps that every public route shares: assign an id, identify the tenant, format errors, and log."""

import re
import secrets
from collections.abc import Awaitable, Callable
from typing import Protocol

from aiohttp import web
from aiohttp.typedefs import Handler

from baton_router.apis.errors import ErrorShape, openai_error
from baton_router.apis.http_request import HttpRequest, is_large, json_response
from baton_router.clients.open_requests import OpenRequest, OpenRequests
from baton_router.intake.service import IntakeService, RequestInfo
from baton_shared.errors import RequestError

Endpoint = Callable[[HttpRequest], Awaitable[web.StreamResponse]]

_HUNG_UP = 499
_CALLER_ID = re.compile(r"[ -~]{1,128}")


class Authenticator(Protocol):
    open_requests: OpenRequests

    def admit(self, request: web.Request) -> OpenRequest:
        """Identify the request's tenant. Raises `RequestError`."""

    def release(self, admitted: OpenRequest) -> None: ...


def error_response(
    error: RequestError, shape: ErrorShape = openai_error, headers: dict[str, str] | None = None
) -> web.Response:
    response = json_response(shape(error), error.status, headers)
    if error.status in (429, 503):
        response.headers["Retry-After"] = "1"
    elif error.status == 408:
        response.force_close()
    return response


def make_handler(
    label: str, endpoint: Endpoint, shape: ErrorShape, service: IntakeService, tenants: Authenticator
) -> Handler:
    async def handle(raw: web.Request) -> web.StreamResponse:
        caller_id = _CALLER_ID.match(raw.headers.get("x-request-id", ""))
        info = RequestInfo(secrets.token_hex(16), caller_id and caller_id[0])
        http = HttpRequest(raw, service, info, tenants.open_requests)
        status = _HUNG_UP
        try:
            try:
                http.admitted = tenants.admit(raw)
                info.tenant = http.admitted.tenant
                response = await endpoint(http)
                if isinstance(response, web.Response) and is_large(response):
                    response = await http.send_in_slices(response)
            except BaseException as error:  # A panic in a Rust library is no `Exception`, and nor is a cancellation.
                response = error_response(http.as_request_error(error), shape, http.headers)
                if raw.writer.output_size and raw.transport:
                    raw.transport.abort()  # Another reply has begun, so there is no way to send this one.
            status = response.status
            return response
        finally:
            if http.admitted:
                tenants.release(http.admitted)
            http.record(label, status)

    return handle
