"""Formats a request's output as a Completions reply."""

from typing import Any

from baton_router.apis.choices import ChoicesReply
from baton_router.apis.completions.listing import ListedOutput, LogprobsLister, PromptListing
from baton_router.apis.completions.request import CompletionsBody
from baton_router.apis.http_request import HttpRequest
from baton_router.output.detokenizer import Detokenizer
from baton_router.output.events import Text
from baton_router.output.request_output import Delta, RequestOutput


class CompletionsReply(ChoicesReply):
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"
    lists_prompt_in_choices = True

    def __init__(self, http: HttpRequest, body: CompletionsBody, model: str, output: RequestOutput) -> None:
        super().__init__(http, body, model, output)
        self._special_ids = http.service.renderer.special_ids
        self._listers: dict[int, LogprobsLister] = {}  # for each choice that has begun

    def _chunk_choice(self, delta: Delta) -> dict[str, Any]:
        return self._whole_choice(delta)

    def _whole_choice(self, total: Delta) -> dict[str, Any]:
        text = "".join([event.text for event in total.events if isinstance(event, Text)])
        if total.choice in self._listers:
            return self._choice(total, "text", text, self._logprobs(total))
        listing = self._listing(total.choice)
        self._listers[total.choice] = listing.lister.fork()
        if logprobs := self._logprobs(total):
            logprobs = {name: listing.columns.get(name, []) + column for name, column in logprobs.items()}
        return self._choice(total, "text", listing.echo + text, logprobs) | listing.fields

    def _listing(self, choice: int) -> PromptListing:
        if isinstance(self._output, ListedOutput):
            return self._output.listing(choice)
        detokenizer = Detokenizer(self._vocabulary, self._special_ids, continues=True)
        return PromptListing("", {}, LogprobsLister(self._vocabulary, detokenizer), {})

    def _logprobs(self, delta: Delta) -> dict[str, Any] | None:
        if not self._with_logprobs:
            return None
        return self._listers[delta.choice].columns((token.token_id, token.logprobs) for token in delta.tokens)
