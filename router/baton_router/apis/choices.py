"""What Chat Completions and Completions share: a body that asks for choices, and a reply that lists them."""

import time
from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any, ClassVar, Literal

from msgspec import Struct

from baton_router.apis.answer_forms import SchemaFormat
from baton_router.apis.errors import openai_error
from baton_router.apis.fields import Body
from baton_router.apis.http_request import HttpRequest, data_event
from baton_router.apis.logprobs import TokenIdLabels, prompt_logprobs, with_top
from baton_router.constraints.requested import Constraints
from baton_router.intake.request import Conversation, NumChoices, NumLogprobs, ParsedRequest, RawPrompts, Stop, Stops
from baton_router.intake.service import IntakeService
from baton_router.intake.threads import run_in_thread
from baton_router.output.detokenizer import TokenTexts
from baton_router.output.request_output import Delta, RequestOutput
from baton_shared.errors import RequestError

_DONE = b"data: [DONE]\n\n"


class _JsonSchema(Struct):
    schema: dict[str, Any] | None = None
    strict: bool | None = None


class _ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _JsonSchema | None = None


class _StreamOptions(Struct):
    include_usage: bool | None = None


class ChoicesBody(Body, kw_only=True):
    n: NumChoices | None = None
    best_of: int | None = None
    stop: Stop | Stops | None = None
    response_format: _ResponseFormat | None = None
    stream_options: _StreamOptions | None = None
    return_token_ids: bool | None = None
    return_tokens_as_token_ids: bool | None = None
    prompt_logprobs: NumLogprobs | None = None
    add_special_tokens: bool | None = None

    def num_top_logprobs(self) -> int | None:
        """How many alternatives the reply lists for each output token, or None if it lists no logprobs."""
        raise NotImplementedError

    def num_choices(self) -> int:
        if self.best_of not in (None, self.n or 1):
            raise RequestError("Baton returns every choice that it generates. Use n, not best_of.", param="best_of")
        return self.n or 1

    def token_labels(self, service: IntakeService) -> TokenTexts:
        return TokenIdLabels(service.renderer.tokenizer) if self.return_tokens_as_token_ids else service.vocabulary

    def request_for_choices(self, source: Conversation | RawPrompts, max_tokens: int | None) -> ParsedRequest:
        request = self.request(source, max_tokens, self._response_format())
        request.num_choices = self.num_choices()
        request.stops = [self.stop] if isinstance(self.stop, str) else self.stop or []
        request.num_logprobs = self.num_top_logprobs()
        if self.prompt_logprobs is not None:
            if self.stream:
                raise RequestError("A stream has no place for prompt_logprobs. Remove one.", param="prompt_logprobs")
            # Workers report as many alternatives for the prompt as for the output, and the reply trims each.
            request.num_logprobs = max(request.num_logprobs or 0, self.prompt_logprobs)
            request.score_prompt = True
        return request

    def _response_format(self) -> Constraints | None:
        if (form := self.response_format) is None:
            return None
        given = form.json_schema or _JsonSchema()
        return SchemaFormat(form.type, given.schema, given.strict).constraints("response_format.json_schema")


class ChoicesReply(ABC):
    """The parts of a `Reply` that both APIs share. A subclass formats a single choice."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    lists_prompt_in_choices: ClassVar[bool] = False  # otherwise `prompt_logprobs` is a field of the reply itself

    def __init__(self, http: HttpRequest, body: ChoicesBody, model: str, output: RequestOutput) -> None:
        self._output = output
        self._info = http.info
        self._model = model
        self._token_texts = http.service.vocabulary
        self._vocabulary = body.token_labels(http.service)
        self._num_top_logprobs = body.num_top_logprobs()
        self._num_top_prompt_logprobs = body.prompt_logprobs
        self._with_logprobs = self._num_top_logprobs is not None
        self._with_token_ids = output.keeps_tokens = bool(body.return_token_ids)
        self._with_usage = bool(body.stream_options and body.stream_options.include_usage)

    @cached_property
    def _head(self) -> dict[str, Any]:
        """The fields that every chunk begins with. Do not read it before the first output, which names the weights."""
        return {
            "id": self.id_prefix + self._info.id,
            "object": self.chunk_object,
            "created": int(time.time()),
            "model": self._model,
            "system_fingerprint": next(filter(None, (each.weights for each in self._output.dispatched_requests)), None),
        }

    @abstractmethod
    def _whole_choice(self, total: Delta) -> dict[str, Any]: ...

    @abstractmethod
    def _chunk_choice(self, delta: Delta) -> dict[str, Any]: ...

    async def whole(self, totals: list[Delta]) -> dict[str, Any]:
        # Listing logprobs takes long enough to hold up other streams. One choice at a time lets a hang-up stop it.
        choices = [
            await run_in_thread(self._info.tenant, self._choice_with_logprobs, total)
            if self._with_logprobs
            else self._whole_choice(total)
            for total in totals
        ]
        reply = {**self._head, "object": self.whole_object, "choices": choices, "usage": self._usage()}
        if self._num_top_prompt_logprobs is not None and not self.lists_prompt_in_choices:
            prompt, scores = self._output.rendered_requests[0].prompt, self._output.dispatched_requests[0].prompt_scores
            reply["prompt_logprobs"] = await run_in_thread(
                self._info.tenant, prompt_logprobs, prompt, scores, self._num_top_prompt_logprobs, self._token_texts
            )
        return reply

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

    def _choice_with_logprobs(self, total: Delta) -> dict[str, Any]:
        for token in total.tokens:  # they have more alternatives if `prompt_logprobs` asked for more
            token.logprobs = token.logprobs and with_top(token.logprobs, self._num_top_logprobs or 0)
        choice = self._whole_choice(total)
        total.tokens, total.parts = [], None  # freeing those of all choices at once would hold up the event loop
        return choice

    def _usage(self) -> dict[str, Any]:
        num_prompt_tokens, num_output_tokens = self._output.num_prompt_tokens, self._output.num_output_tokens
        return {
            "prompt_tokens": num_prompt_tokens,
            "completion_tokens": num_output_tokens,
            "total_tokens": num_prompt_tokens + num_output_tokens,
            "prompt_tokens_details": {"cached_tokens": self._output.num_cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": self._output.num_reasoning_tokens},
        }
