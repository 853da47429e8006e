"""Anthropic's Messages."""

from aiohttp import web

from baton_router.apis.http_request import HttpRequest
from baton_router.apis.messages.reply import MessagesReply
from baton_router.apis.messages.request import CountBody, MessagesBody, adapt, conversation_of
from baton_router.intake.prompt_only import PromptOnlyOutput
from baton_router.output.request_output import RequestOutput


async def create(http: HttpRequest) -> web.StreamResponse:
    service, info = http.service, http.info
    http.headers["request-id"] = info.id
    body = await http.read(MessagesBody)
    model = service.served_name(body.model)
    request = await info.compute(adapt, body, service.settings.images)
    output = await service.start(request, info, RequestOutput if body.max_tokens else PromptOnlyOutput)
    return await http.deliver(output, MessagesReply(info.id, model, output), stream=body.stream)


async def count_tokens(http: HttpRequest) -> web.Response:
    service, info = http.service, http.info
    body = await http.read(CountBody)
    service.served_name(body.model)
    conversation = await info.compute(conversation_of, body, service.settings.images)
    token_ids = await service.tokenize(conversation, info, body.cache_salt)
    return http.respond({"input_tokens": len(token_ids)})
