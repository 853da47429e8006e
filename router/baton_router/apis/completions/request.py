"""Converts a Completions body to a `ParsedRequest`."""

from collections.abc import Sequence

from baton_router.apis.choices import ChoicesBody
from baton_router.intake.body import Unsupported, convert
from baton_router.intake.request import MAX_CHOICES, Count, NumLogprobs, ParsedRequest, RawPrompts
from baton_shared.errors import RequestError


class CompletionsBody(ChoicesBody, kw_only=True):
    prompt: str | list[int | str | list[int]]
    max_tokens: Count | None = 16
    echo: bool | None = None
    logprobs: NumLogprobs | None = None
    suffix: Unsupported | None = None

    def num_top_logprobs(self) -> int | None:
        return self.logprobs

    def scores_echo(self) -> bool:
        return bool(self.echo) and self.logprobs is not None


def adapt(body: CompletionsBody) -> ParsedRequest:
    if body.max_tokens == 0 and not body.echo and body.prompt_logprobs is None:
        raise RequestError("max_tokens may be 0 only with echo or prompt_logprobs.", param="max_tokens")
    request = body.request_for_choices(_prompts(body), 1 if body.max_tokens == 0 else body.max_tokens)
    request.score_prompt |= body.scores_echo()
    request.repeats_prompt = bool(body.echo or body.return_token_ids)
    return request


def _prompts(body: CompletionsBody) -> RawPrompts:
    """The prompt is a string or token ids, or a list of either."""
    prompts: Sequence[str | list[int]]
    if isinstance(body.prompt, str):
        prompts = [body.prompt]
    elif not body.prompt or isinstance(body.prompt[0], int):
        prompts = [convert(body.prompt, list[int], "prompt")]
    elif len(body.prompt) * body.num_choices() > MAX_CHOICES:
        raise RequestError(f"Prompts times n is more than {MAX_CHOICES}. Send several requests.", param="prompt")
    else:
        prompts = convert(body.prompt, list[str | list[int]], "prompt")
    return body.raw_prompts(prompts, body.add_special_tokens)
