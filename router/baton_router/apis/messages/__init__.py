"""Anthropic's Messages."""

from aiohttp import web

from baton_router.apis.http_request import Exchange
from baton_router.apis.messages.reply import MessagesReply
from baton_router.apis.messages.request import CountBody, MessagesBody, adapt, conversation_of


async def create(exchange: Exchange) -> web.StreamResponse:
    service, call = exchange.service, exchange.call
    exchange.headers["request-id"] = call.id
    body = await exchange.read(MessagesBody)
    model = service.served_name(body.model)
    answer = await service.start(await call.compute(adapt, body, service.settings.images), call)
    return await exchange.deliver(answer, MessagesReply(call.id, model, answer), stream=body.stream)


async def count_tokens(exchange: Exchange) -> web.Response:
    service, call = exchange.service, exchange.call
    body = await exchange.read(CountBody)
    service.served_name(body.model)
    conversation = await call.compute(conversation_of, body, service.settings.images)
    _, (token_ids,) = await service.render(conversation, call, body.cache_salt)
    return exchange.respond({"input_tokens": len(token_ids)})
