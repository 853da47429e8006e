"""OpenAI's Completions, which continues prompts without a chat template and can return their logprobs."""

from functools import partial

from aiohttp import web

from baton_router.apis.completions.listing import ListedOutput, PromptListing, list_prompt
from baton_router.apis.completions.reply import CompletionsReply
from baton_router.apis.completions.request import CompletionsBody, adapt
from baton_router.apis.http_request import HttpRequest
from baton_router.intake.prompt_only import PromptOnlyOutput
from baton_router.intake.service import OutputType
from baton_router.intake.threads import run_in_thread
from baton_router.output.request_output import RequestOutput


class _ListedPromptOnly(PromptOnlyOutput, ListedOutput):
    """The output of a request that only scores its prompts."""


async def create(http: HttpRequest) -> web.StreamResponse:
    service, info = http.service, http.info
    body = await http.read(CompletionsBody)
    model = service.served_name(body.model)
    request = await info.compute(adapt, body)
    output_type: OutputType = RequestOutput
    if request.repeats_prompt or request.score_prompt:

        async def list_in_thread(output: RequestOutput, index: int) -> PromptListing:
            return await run_in_thread(info.tenant, list_prompt, service, body, output, index)

        output_type = partial(_ListedPromptOnly if body.max_tokens == 0 else ListedOutput, list_in_thread)
    output = await service.start(request, info, output_type)
    return await http.deliver(output, CompletionsReply(http, body, model, output), stream=body.stream)
