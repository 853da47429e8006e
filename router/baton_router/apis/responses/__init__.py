"""OpenAI's Responses."""

import msgspec
from aiohttp import web

from baton_router.apis.http_request import HttpRequest
from baton_router.apis.responses.history import Item, references_in
from baton_router.apis.responses.reply import ResponsesReply
from baton_router.apis.responses.request import AdaptedRequest, ResponsesBody, adapt
from baton_router.apis.responses.store import ResponseStore
from baton_shared.errors import RequestError


async def create(store: ResponseStore, http: HttpRequest) -> web.StreamResponse:
    service, info = http.service, http.info
    body = await http.read(ResponsesBody)
    model = service.served_name(body.model)
    adapted = await _adapt(store, http, body)
    output = await service.start(adapted.request, info)
    reply = ResponsesReply(http, body, model, output, adapted, store)
    return await http.deliver(output, reply, stream=body.stream)


async def count_tokens(store: ResponseStore, http: HttpRequest) -> web.Response:
    body = await http.read(ResponsesBody)
    http.service.served_name(body.model)
    adapted = await _adapt(store, http, body)
    token_ids = await http.service.tokenize(adapted.request.source, http.info, body.cache_salt)
    return http.respond({"object": "response.input_tokens", "input_tokens": len(token_ids)})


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


async def _adapt(store: ResponseStore, http: HttpRequest, body: ResponsesBody) -> AdaptedRequest:
    """Adapt the body, with the stored response and the stored items that it refers to."""
    info, earlier = http.info, []
    if body.previous_response_id is not None:
        previous = await store.load(info.tenant, body.previous_response_id)
        if previous is None:
            raise _not_found("previous_response_id", "previous_response_not_found")
        info.num_bytes += len(previous.history)
        earlier = await info.compute(previous.messages)
    if isinstance(body.input, list) and (references := await info.compute(references_in, body.input)):
        stored = await store.load_items(info.tenant, list(references.values()))
        info.num_bytes += sum(len(item or b"") for item in stored)
        if info.num_bytes > (limit := http.service.settings.max_body_bytes):
            raise RequestError(f"With the items that it refers to, the input is over {limit} bytes.", status=413)
        await info.compute(_put_in_place, body.input, dict(zip(references, stored, strict=True)))
    return await info.compute(adapt, body, earlier, http.service.settings.images)


def _put_in_place(items: list[Item], stored: dict[int, bytes | None]) -> None:
    for index, item in stored.items():
        if item is None:
            raise _not_found(f"input[{index}].id", what="item")
        items[index] = msgspec.json.decode(item, type=Item)


def _not_found(param: str, code: str | None = None, what: str = "response") -> RequestError:
    return RequestError(
        f"That {what} was not found. It has expired, was deleted or was never stored. Send the whole conversation.",
        status=404,
        param=param,
        code=code,
    )
