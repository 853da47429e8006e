"""What Chat Completions and Completions share: a body that asks for choices, and a reply that lists them."""

import asyncio
import time
from abc import ABC, abstractmethod
from typing import Any, ClassVar, Literal

from msgspec import Struct

from baton_router.apis.errors import openai_error
from baton_router.apis.fields import Body, SchemaFormat
from baton_router.apis.http_request import HttpRequest, data_event
from baton_router.intake.body import Unsupported
from baton_router.intake.request import NumChoices, Stop, Stops
from baton_router.output.request_output import Delta, RequestOutput
from baton_shared.errors import RequestError

_DONE = b"data: [DONE]\n\n"


class _JsonSchema(Struct):
    schema: dict[str, Any] | None = None


class _ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _JsonSchema | None = None


class _StreamOptions(Struct):
    include_usage: bool | None = None


class _PromptLogprobs(Unsupported):
    advice = "Use /v1/completions with echo and logprobs"


class ChoicesBody(Body, kw_only=True):
    n: NumChoices | None = None
    best_of: int | None = None
    stop: Stop | Stops | None = None
    response_format: _ResponseFormat | None = None
    stream_options: _StreamOptions | None = None
    return_token_ids: bool | None = None
    prompt_logprobs: _PromptLogprobs | None = None

    def num_choices(self) -> int:
        if self.best_of not in (None, self.n or 1):
            raise RequestError("Baton returns every choice that it generates. Use n, not best_of.", param="best_of")
        return self.n or 1

    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or []

    def answer_schema(self) -> dict[str, Any] | None:
        if (form := self.response_format) is None:
            return None
        schema = form.json_schema.schema if form.json_schema else None
        return SchemaFormat(form.type, schema).answer_schema("response_format.json_schema")


class ChoicesReply(ABC):
    """The parts of a `Reply` that both APIs share. A subclass formats a single choice."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, http: HttpRequest, body: ChoicesBody, model: str, output: RequestOutput) -> None:
        self._output = output
        self._vocabulary = http.service.vocabulary
        self._with_logprobs = output.rendered_requests[0].sampling.num_logprobs is not None
        self._with_token_ids = bool(body.return_token_ids)
        self._with_usage = bool(body.stream_options and body.stream_options.include_usage)
        self._head = {
            "id": self.id_prefix + http.info.id,
            "object": self.chunk_object,
            "created": int(time.time()),
            "model": model,
        }

    @abstractmethod
    def _whole_choice(self, total: Delta) -> dict[str, Any]: ...

    @abstractmethod
    def _chunk_choice(self, delta: Delta) -> dict[str, Any]: ...

    async def whole(self, totals: list[Delta]) -> dict[str, Any]:
        lazy = map(self._whole_choice, totals)
        # Listing a whole answer's logprobs takes long enough to hold up other streams.
        choices = await asyncio.to_thread(list, lazy) if self._with_logprobs else list(lazy)
        return {**self._head, "object": self.whole_object, "choices": choices, "usage": self._usage()}

    def step(self, deltas: list[Delta]) -> bytes:
        chunks = []
        for delta in deltas:
            if delta.events or delta.finish or self._with_logprobs or self._with_token_ids:
                chunks.append(data_event({**self._head, "choices": [self._chunk_choice(delta)]}))
        return b"".join(chunks)

    async def end(self) -> bytes:
        if self._with_usage:
            return data_event({**self._head, "choices": [], "usage": self._usage()}) + _DONE
        return _DONE

    def keep_alive(self) -> bytes:
        return b": keep-alive\n\n"

    def failure(self, error: RequestError) -> bytes:
        return data_event(openai_error(error)) + _DONE

    def _choice(self, delta: Delta, key: str, content: object, logprobs: object) -> dict[str, Any]:
        reason = delta.finish.reason if delta.finish else None
        choice = {"index": delta.choice, key: content, "logprobs": logprobs, "finish_reason": reason}
        if self._with_token_ids:
            choice["token_ids"] = [token.token_id for token in delta.tokens]
        return choice

    def _num_output_tokens(self) -> int:
        return self._output.num_output_tokens

    def _usage(self) -> dict[str, Any]:
        num_prompt_tokens, num_output_tokens = self._output.num_prompt_tokens, self._num_output_tokens()
        return {
            "prompt_tokens": num_prompt_tokens,
            "completion_tokens": num_output_tokens,
            "total_tokens": num_prompt_tokens + num_output_tokens,
            "prompt_tokens_details": {"cached_tokens": self._output.num_cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": self._output.num_reasoning_tokens},
        }
