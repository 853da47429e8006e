"""/v1/models, in a shape that OpenAI's and Anthropic's clients both read."""

from typing import Any

from aiohttp import web

from baton_router.apis.http_request import HttpRequest
from baton_router.intake.service import IntakeService


async def list_models(http: HttpRequest) -> web.Response:
    names = http.service.model_names
    models = [_describe(http.service, name) for name in names]
    return http.respond(
        {"object": "list", "data": models, "has_more": False, "first_id": names[0], "last_id": names[-1]}
    )


async def retrieve(http: HttpRequest) -> web.Response:
    name = http.service.served_name(http.raw.match_info["name"])
    return http.respond(_describe(http.service, name))


def _describe(service: IntakeService, name: str) -> dict[str, Any]:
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
