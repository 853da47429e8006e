"""OpenAI's Chat Completions."""

from aiohttp import web

from baton_router.apis.chat.reply import ChatReply
from baton_router.apis.chat.request import ChatBody, adapt
from baton_router.apis.http_request import Exchange


async def create(exchange: Exchange) -> web.StreamResponse:
    service, call = exchange.service, exchange.call
    body = await exchange.read(ChatBody)
    model = service.served_name(body.model)
    answer = await service.start(await call.compute(adapt, body, service.settings.images), call)
    return await exchange.deliver(answer, ChatReply(exchange, body, model, answer), stream=body.stream)
