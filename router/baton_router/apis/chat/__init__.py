"""OpenAI's Chat Completions."""

from aiohttp import web

from baton_router.apis.chat.reply import ChatReply
from baton_router.apis.chat.request import ChatBody, adapt
from baton_router.apis.http_request import HttpRequest


async def create(http: HttpRequest) -> web.StreamResponse:
    service, info = http.service, http.info
    body = await http.read(ChatBody)
    model = service.served_name(body.model)
    output = await service.start(await info.compute(adapt, body, service.settings.images), info)
    return await http.deliver(output, ChatReply(http, body, model, output), stream=body.stream)
