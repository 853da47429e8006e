"""OpenAI's Completions API, which continues prompts without a chat template and can return their logprobs."""

from collections.abc import Sequence
from typing import Any

from aiohttp import web

from baton_router.apis.choices import ChoicesBody, ChoicesReply
from baton_router.apis.http_request import HttpRequest
from baton_router.apis.logprobs import finite
from baton_router.constraints.requested import Constraints
from baton_router.intake.body import Unsupported, convert
from baton_router.intake.request import MAX_CHOICES, Count, NumLogprobs, ParsedRequest, RawPrompts
from baton_router.output.detokenizer import Detokenizer
from baton_router.output.events import Text
from baton_router.output.request_output import Delta, Finish, RequestOutput
from baton_shared.errors import RequestError
from baton_shared.sampling import Logprobs

_Scored = list[tuple[int, Logprobs | None]]  # token ids with their logprobs; a prompt's first token has none


class CompletionsBody(ChoicesBody, kw_only=True):
    prompt: str | list[int | str | list[int]]
    max_tokens: Count | None = 16
    echo: bool | None = None
    logprobs: NumLogprobs | None = None
    add_special_tokens: bool | None = None
    suffix: Unsupported | None = None

    def prompts(self) -> Sequence[str | list[int]]:
        """The prompt is a string or token ids, or a list of either."""
        if isinstance(self.prompt, str):
            return [self.prompt]
        if self.prompt and not isinstance(self.prompt[0], int):
            return convert(self.prompt, list[str | list[int]], "prompt")
        return [convert(self.prompt, list[int], "prompt")]


async def create(http: HttpRequest) -> web.StreamResponse:
    body = await http.read(CompletionsBody)
    model = http.service.served_name(body.model)
    raw_prompts = body.raw_prompts(body.prompts(), body.add_special_tokens)
    output = await http.service.start(_adapt(body, raw_prompts), http.info)
    return await http.deliver(output, _Reply(http, body, model, output, raw_prompts), stream=body.stream)


def _adapt(body: CompletionsBody, raw_prompts: RawPrompts) -> ParsedRequest:
    if len(raw_prompts.prompts) * body.num_choices() > MAX_CHOICES:
        raise RequestError(f"Prompts times n is more than {MAX_CHOICES}. Send several requests.", param="prompt")
    if body.max_tokens == 0 and not body.echo:
        raise RequestError("max_tokens may be 0 only with echo.", param="max_tokens")
    return ParsedRequest(
        source=raw_prompts,
        options=body,
        max_tokens=1 if body.max_tokens == 0 else body.max_tokens,  # a worker always draws one; the reply drops it
        num_choices=body.num_choices(),
        stops=body.stops(),
        constraints=Constraints(schema=body.answer_schema()),
        num_logprobs=body.logprobs,
        score_prompt=bool(body.echo) and body.logprobs is not None,
    )


class _Reply(ChoicesReply):
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"

    def __init__(
        self, http: HttpRequest, body: CompletionsBody, model: str, output: RequestOutput, raw_prompts: RawPrompts
    ) -> None:
        super().__init__(http, body, model, output)
        self._body = body
        self._raw_prompts = raw_prompts
        self._renderer = http.service.renderer
        self._offsets: dict[int, int] = {}  # for each choice that has begun, its next token's offset in the text
        self._readers: dict[int, Detokenizer] = {}

    def _chunk_choice(self, delta: Delta) -> dict[str, Any]:
        return self._whole_choice(delta)

    def _whole_choice(self, total: Delta) -> dict[str, Any]:
        delta = Delta(total.choice, [], [], Finish("length")) if self._body.max_tokens == 0 else total
        text = "".join([event.text for event in delta.events if isinstance(event, Text)])
        scored: _Scored = [(token.token_id, token.logprobs) for token in delta.tokens]
        if delta.choice in self._offsets:
            return self._choice(delta, "text", text, self._logprobs(delta.choice, scored))

        index = delta.choice // self._body.num_choices()
        prompt = self._output.rendered_requests[index].prompt.tolist()
        echo, shown_ids = (
            self._echo(self._raw_prompts.prompts[index], prompt) if self._body.echo else ("", frozenset[int]())
        )
        self._offsets[delta.choice] = 0
        self._readers[delta.choice] = Detokenizer(
            self._vocabulary, self._renderer.special_ids, shown_ids, continues=not self._body.echo
        )
        if self._output.rendered_requests[index].sampling.score_prompt:
            scored = [
                *zip(prompt, [None, *self._output.dispatched_requests[index].prompt_scores], strict=True),
                *scored,
            ]
        choice = self._choice(delta, "text", echo + text, self._logprobs(delta.choice, scored))
        return choice | {"prompt_token_ids": prompt} if self._with_token_ids else choice

    def _echo(self, given: str | list[int], prompt: list[int]) -> tuple[str, frozenset[int]]:
        """Return the prompt's text, and the ids of the special tokens that appear in that text.

        Special tokens that the tokenizer added, such as BOS, are not among them.
        """
        text = given if isinstance(given, str) else self._renderer.decode(given, skip_special_tokens=False)
        special_ids = self._renderer.special_ids.intersection(prompt)
        return text, frozenset(token_id for token_id in special_ids if self._vocabulary.label(token_id) in text)

    def _logprobs(self, choice: int, scored: _Scored) -> dict[str, Any] | None:
        if not self._with_logprobs:
            return None
        offsets = []
        for token_id, _ in scored:
            offsets.append(self._offsets[choice])
            self._offsets[choice] += len(self._readers[choice].add(token_id))
        return {
            "tokens": [self._vocabulary.label(token_id) for token_id, _ in scored],
            "token_logprobs": [logprobs and finite(logprobs.chosen) for _, logprobs in scored],
            "top_logprobs": [logprobs and self._alternatives(token_id, logprobs) for token_id, logprobs in scored],
            "text_offset": offsets,
        }

    def _alternatives(self, token_id: int, logprobs: Logprobs) -> dict[str, float]:
        """The top logprobs by token text, always including the chosen token.

        If two tokens have the same text, the more likely one is kept.
        """
        alternatives: dict[str, float] = {}
        for other_id, logprob in (*logprobs.top, (token_id, logprobs.chosen)):
            alternatives.setdefault(self._vocabulary.label(other_id), finite(logprob))
        return alternatives

    def _num_output_tokens(self) -> int:
        return 0 if self._body.max_tokens == 0 else super()._num_output_tokens()
