"""The public routes."""

from functools import partial

from aiohttp import web
from redis.asyncio import Redis

from baton_router.apis import chat, completions, messages, models, responses, tokens
from baton_router.apis.errors import ErrorShape, anthropic_error, openai_error, responses_error
from baton_router.apis.handler import Authenticator, Endpoint, make_handler
from baton_router.apis.http_request import HttpRequest
from baton_router.apis.responses.store import ResponseStore
from baton_router.intake.service import IntakeService, RequestDispatcher
from baton_router.settings import RouterSettings
from baton_shared.checkpoint import Checkpoint
from baton_shared.errors import RequestError
from baton_shared.rendering.renderer import Renderer
from baton_shared.wire.signing import Keyring

_ANY_PATH = "/{path:.*}"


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
    routes: list[tuple[str, str, Endpoint, ErrorShape]] = [
        ("POST", "/v1/chat/completions", chat.create, openai_error),
        ("POST", "/v1/completions", completions.create, openai_error),
        ("POST", "/v1/responses", partial(responses.create, store), responses_error),
        ("POST", "/v1/responses/input_tokens", partial(responses.count_tokens, store), responses_error),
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
        app.router.add_route(method, path, make_handler(label, endpoint, shape, service, tenants))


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
