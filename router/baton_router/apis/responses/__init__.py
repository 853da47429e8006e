"""OpenAI's Responses."""

from aiohttp import web

from baton_router.apis.http_request import HttpRequest
from baton_router.apis.responses.reply import ResponsesReply
from baton_router.apis.responses.request import ResponsesBody, adapt
from baton_router.apis.responses.store import ResponseStore
from baton_shared.errors import RequestError


async def create(store: ResponseStore, http: HttpRequest) -> web.StreamResponse:
    service, info = http.service, http.info
    body = await http.read(ResponsesBody)
    model = service.served_name(body.model)
    earlier = []
    if body.previous_response_id is not None:
        previous = await store.load(info.tenant, body.previous_response_id)
        if previous is None:
            raise _not_found("previous_response_id", "previous_response_not_found")
        info.num_bytes += len(previous.history)
        earlier = await info.compute(previous.messages)
    adapted = await info.compute(adapt, body, earlier, service.settings.images)
    output = await service.start(adapted.request, info)
    reply = ResponsesReply(http, body, model, output, adapted, store)
    return await http.deliver(output, reply, stream=body.stream)


async def retrieve(store: ResponseStore, http: HttpRequest) -> web.Response:
    if http.raw.query.get("stream") == "true":
        raise RequestError("A stored response cannot be streamed again. Remove stream.", param="stream")
    stored = await store.load(http.info.tenant, http.raw.match_info["id"])
    if stored is None:
        raise _not_found("response_id")
    return http.respond(stored.response)


async def delete(store: ResponseStore, http: HttpRequest) -> web.Response:
    response_id = http.raw.match_info["id"]
    if not await store.delete(http.info.tenant, response_id):
        raise _not_found("response_id")
    return http.respond({"id": response_id, "object": "response", "deleted": True})


def _not_found(param: str, code: str | None = None) -> RequestError:
    return RequestError(
        "That response was not found. It has expired, was deleted or was never stored. Send the whole conversation.",
        status=404,
        param=param,
        code=code,
    )
