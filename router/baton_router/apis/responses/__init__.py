"""OpenAI's Responses."""

from aiohttp import web

from baton_router.apis.http_request import Exchange
from baton_router.apis.responses.reply import ResponsesReply
from baton_router.apis.responses.request import ResponsesBody, adapt
from baton_router.apis.responses.store import ResponseStore
from baton_shared.errors import RequestError


async def create(store: ResponseStore, exchange: Exchange) -> web.StreamResponse:
    service, call = exchange.service, exchange.call
    body = await exchange.read(ResponsesBody)
    model = service.served_name(body.model)
    earlier = []
    if body.previous_response_id is not None:
        previous = await store.load(call.tenant, body.previous_response_id)
        if previous is None:
            raise _not_found("previous_response_id", "previous_response_not_found")
        call.num_bytes += len(previous.history)
        earlier = await call.compute(previous.messages)
    adapted = await call.compute(adapt, body, earlier, service.settings.images)
    answer = await service.start(adapted.request, call)
    reply = ResponsesReply(exchange, body, model, answer, adapted, store)
    return await exchange.deliver(answer, reply, stream=body.stream)


async def retrieve(store: ResponseStore, exchange: Exchange) -> web.Response:
    if exchange.http.query.get("stream") == "true":
        raise RequestError("A stored response cannot be streamed again. Remove stream.", param="stream")
    stored = await store.load(exchange.call.tenant, exchange.http.match_info["id"])
    if stored is None:
        raise _not_found("response_id")
    return exchange.respond(stored.response)


async def delete(store: ResponseStore, exchange: Exchange) -> web.Response:
    response_id = exchange.http.match_info["id"]
    if not await store.delete(exchange.call.tenant, response_id):
        raise _not_found("response_id")
    return exchange.respond({"id": response_id, "object": "response", "deleted": True})


def _not_found(param: str, code: str | None = None) -> RequestError:
    return RequestError(
        "That response was not found. It has expired, was deleted or was never stored. Send the whole conversation.",
        status=404,
        param=param,
        code=code,
    )
