"""/tokenize and /detokenize, in vLLM's shapes. Neither needs a worker."""

from array import array
from collections.abc import Sequence
from typing import Annotated

import msgspec
from aiohttp import web
from msgspec import Meta, Raw, Struct

from baton_router.apis.chat.history import Message
from baton_router.apis.chat.request import ChatBody, conversation_of
from baton_router.apis.http_request import HttpRequest
from baton_router.intake.request import Conversation, RawPrompts, check_token_ids
from baton_router.intake.service import IntakeService
from baton_shared.errors import RequestError

_SLICE_LENGTH = 2**16


class _TokenizeBody(ChatBody, kw_only=True):
    messages: Annotated[list[Message], Meta(min_length=1)] = []  # noqa: RUF012
    prompt: str | None = None
    return_token_strs: bool | None = None


class _DetokenizeBody(Struct):
    tokens: list[int]
    model: Annotated[str, Meta(max_length=1024)] | None = None


async def tokenize(http: HttpRequest) -> web.Response:
    service, info = http.service, http.info
    body = await http.read(_TokenizeBody)
    service.served_name(body.model)
    token_ids = await service.tokenize(await info.compute(_source, service, body), info, body.cache_salt)
    return http.respond(await info.compute(_listing, service, body, token_ids))


async def detokenize(http: HttpRequest) -> web.Response:
    body = await http.read(_DetokenizeBody)
    http.service.served_name(body.model)
    return http.respond(await http.info.compute(_detokenize, http.service, body.tokens))


def _source(service: IntakeService, body: _TokenizeBody) -> Conversation | RawPrompts:
    if (body.prompt is None) == (not body.messages):
        raise RequestError("Send either messages or prompt.", param="messages")
    if body.prompt is None:
        return conversation_of(body, service.settings.images)
    return body.raw_prompts([body.prompt], body.add_special_tokens)


def _listing(service: IntakeService, body: _TokenizeBody, token_ids: "array[int]") -> dict[str, object]:
    spelling_of = service.renderer.tokenizer.id_to_token
    spellings = [spelling_of(token_id) for token_id in token_ids] if body.return_token_strs else None
    return {
        "count": len(token_ids),
        "max_model_len": service.max_model_len,
        "tokens": _in_slices(token_ids),
        "token_strs": None if spellings is None else _in_slices(spellings),
    }


def _in_slices(values: Sequence[object]) -> list[Raw]:
    """A list that encodes as `values` would. Encoding it slice by slice lets the event loop have the GIL in between."""
    starts = range(0, len(values), _SLICE_LENGTH)
    return [Raw(msgspec.json.encode(list(values[start : start + _SLICE_LENGTH]))[1:-1]) for start in starts]


def _detokenize(service: IntakeService, token_ids: list[int]) -> dict[str, str]:
    if len(token_ids) > service.max_counted_tokens:
        raise RequestError(f"There are more than {service.max_counted_tokens} tokens. Send fewer.", param="tokens")
    check_token_ids(token_ids, service.renderer.vocab_size, "tokens")
    return {"prompt": service.text_of(token_ids)}
