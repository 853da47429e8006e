"""/v1/models, in a shape that OpenAI's and Anthropic's clients both read."""

from typing import Any

from aiohttp import web

from baton_router.apis.http_request import Exchange
from baton_router.intake.service import Service


async def list_models(exchange: Exchange) -> web.Response:
    names = exchange.service.model_names
    models = [_describe(exchange.service, name) for name in names]
    return exchange.respond(
        {"object": "list", "data": models, "has_more": False, "first_id": names[0], "last_id": names[-1]}
    )


async def retrieve(exchange: Exchange) -> web.Response:
    name = exchange.service.served_name(exchange.http.match_info["name"])
    return exchange.respond(_describe(exchange.service, name))


def _describe(service: Service, name: str) -> dict[str, Any]:
    return {
        "id": name,
        "object": "model",
        "type": "model",
        "display_name": name,
        "owned_by": "baton",
        "lifecycle": "active",
        # A checkpoint does not say when it was made.
        "created": 0,
        "created_at": "1970-01-01T00:00:00Z",
        "max_model_len": service.max_model_len,
        "chat_template_kwargs": sorted(service.renderer.readable_controls()),
    }
