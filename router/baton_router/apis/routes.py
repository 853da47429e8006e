"""The public routes, and the steps that they share: assign an id, identify the tenant, format errors, and log."""

import re
import secrets
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Protocol

from aiohttp import web
from aiohttp.typedefs import Handler
from redis.asyncio import Redis

from baton_router.apis import chat, completions, messages, models, responses, tokens
from baton_router.apis.errors import ErrorShape, anthropic_error, openai_error, responses_error
from baton_router.apis.http_request import HttpRequest, json_response
from baton_router.apis.responses.store import ResponseStore
from baton_router.intake.service import IntakeService, RequestDispatcher, RequestInfo
from baton_router.settings import RouterSettings
from baton_shared.checkpoint import Checkpoint
from baton_shared.errors import RequestError
from baton_shared.rendering.renderer import Renderer
from baton_shared.signing import Keyring

_Endpoint = Callable[[HttpRequest], Awaitable[web.StreamResponse]]

_ANY_PATH = "/{path:.*}"
_HUNG_UP = 499
_CALLER_ID = re.compile(r"[ -~]{1,128}")


class Authenticator(Protocol):
    def identify(self, request: web.Request) -> str:
        """The request's tenant. Raises `RequestError`."""


def add_routes(
    app: web.Application,
    *,
    settings: RouterSettings,
    checkpoint: Checkpoint,
    renderer: Renderer,
    dispatcher: RequestDispatcher,
    tenants: Authenticator,
    redis: Redis,
    keyring: Keyring,
) -> None:
    service = IntakeService(settings, checkpoint, renderer, dispatcher)
    store = ResponseStore(settings, redis, keyring, checkpoint.fingerprint)
    routes: list[tuple[str, str, _Endpoint, ErrorShape]] = [
        ("POST", "/v1/chat/completions", chat.create, openai_error),
        ("POST", "/v1/completions", completions.create, openai_error),
        ("POST", "/v1/responses", partial(responses.create, store), responses_error),
        ("GET", "/v1/responses/{id}", partial(responses.retrieve, store), responses_error),
        ("DELETE", "/v1/responses/{id}", partial(responses.delete, store), responses_error),
        ("POST", "/v1/messages", messages.create, anthropic_error),
        ("POST", "/v1/messages/count_tokens", messages.count_tokens, anthropic_error),
        ("GET", "/v1/models", models.list_models, openai_error),
        ("GET", "/v1/models/{name:.+}", models.retrieve, openai_error),
        ("POST", "/tokenize", tokens.tokenize, openai_error),
        ("POST", "/detokenize", tokens.detokenize, openai_error),
        ("*", _ANY_PATH, _unknown, openai_error),
    ]
    for method, path, endpoint, shape in routes:
        label = "unknown" if endpoint is _unknown else path
        app.router.add_route(method, path, _handler(label, endpoint, shape, service, tenants))


def error_response(
    error: RequestError, shape: ErrorShape = openai_error, headers: dict[str, str] | None = None
) -> web.Response:
    response = json_response(shape(error), error.status, headers)
    if error.status in (429, 503):
        response.headers["Retry-After"] = "1"
    return response


def _handler(
    label: str, endpoint: _Endpoint, shape: ErrorShape, service: IntakeService, tenants: Authenticator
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


async def _unknown(http: HttpRequest) -> web.StreamResponse:
    """Answer a request that matched no route: 405 if the path exists with another method, and otherwise 404."""
    raw = http.raw
    methods: set[str] = set()
    for resource in raw.app.router.resources():
        methods |= (await resource.resolve(raw))[1] - {"*"}
    if not methods:
        raise RequestError(
            f"There is no route {raw.path[:200]!r}. An OpenAI client's base URL ends in /v1, and an Anthropic "
            "client's does not.",
            status=404,
        )
    http.headers["Allow"] = ", ".join(sorted(methods))
    raise RequestError(f"This route takes {http.headers['Allow']}.", status=405)
