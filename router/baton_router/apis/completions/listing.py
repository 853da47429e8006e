"""What a Completions reply repeats of a prompt: its text, its ids and its logprobs.

That can be megabytes. So it is listed once for all of the prompt's choices, in a thread, and is kept as JSON.
"""

import asyncio
import copy
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

import msgspec
from msgspec import Raw, Struct

from baton_router.apis.completions.request import CompletionsBody
from baton_router.apis.logprobs import finite, prompt_logprobs, with_top
from baton_router.intake.service import IntakeService
from baton_router.output.detokenizer import Detokenizer, TokenTexts
from baton_router.output.request_output import Delta, RequestOutput
from baton_shared.sampling import Logprobs

Scored = Iterable[tuple[int, Logprobs | None]]  # token ids with their logprobs; a prompt's first token has none


class LogprobsLister:
    """Lists logprobs in the Completions API's four columns, and keeps track of each token's offset in the text."""

    def __init__(self, labels: TokenTexts, detokenizer: Detokenizer, offset: int = 0) -> None:
        self._labels = labels
        self._detokenizer = detokenizer
        self._offset = offset

    def fork(self) -> "LogprobsLister":
        return LogprobsLister(self._labels, copy.copy(self._detokenizer), self._offset)

    def columns(self, scored: Scored) -> dict[str, list[Raw]]:
        """Each column as a list of at most one `Raw`, which holds all of its values with commas between them.

        Two such lists can be joined, and encoding them is only a copy.
        """
        columns: dict[str, list[bytes]] = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for token_id, logprobs in scored:
            chosen, top = (finite(logprobs.chosen), self._top(token_id, logprobs)) if logprobs else (None, None)
            row = (self._labels.label(token_id), chosen, top, self._offset)
            for column, value in zip(columns.values(), row, strict=True):
                column.append(msgspec.json.encode(value))
            self._offset += len(self._detokenizer.add(token_id))
        return {name: [Raw(b",".join(values))] if values else [] for name, values in columns.items()}

    def _top(self, token_id: int, logprobs: Logprobs) -> dict[str, float]:
        """The top logprobs by token text, always including the chosen token.

        If two tokens have the same text, the more likely one is kept.
        """
        top: dict[str, float] = {}
        for other_id, logprob in (*logprobs.top, (token_id, logprobs.chosen)):
            top.setdefault(self._labels.label(other_id), finite(logprob))
        return top


class PromptListing(Struct):
    echo: str  # the text that each choice begins with
    columns: dict[str, list[Raw]]  # the prompt's logprobs, if the choices begin with those too
    lister: LogprobsLister  # in the state from which each choice goes on
    fields: dict[str, Any]  # other fields of a choice, such as prompt_token_ids


def list_prompt(service: IntakeService, body: CompletionsBody, output: RequestOutput, index: int) -> PromptListing:
    """List the request's prompt number `index`. Its scores come with its first output, so call this after that."""
    prompt, scores = output.rendered_requests[index].prompt.tolist(), output.dispatched_requests[index].prompt_scores
    labels, special_ids = body.token_labels(service), service.renderer.special_ids
    echo = _text_of(service, body, index, prompt) if body.echo else ""
    # Special tokens that the tokenizer added, such as BOS, are not in the text, and so take up no room in it.
    shown_ids = {each for each in special_ids.intersection(prompt) if service.vocabulary.label(each) in echo}
    lister = LogprobsLister(labels, Detokenizer(service.vocabulary, special_ids, shown_ids, continues=not body.echo))
    listing = PromptListing(echo, {}, lister, {})
    if body.scores_echo():
        echoed_scores = [with_top(each, body.logprobs or 0) for each in scores]
        listing.columns = lister.columns(zip(prompt, [None, *echoed_scores], strict=True))
    if body.return_token_ids:
        listing.fields["prompt_token_ids"] = Raw(msgspec.json.encode(prompt))
    if body.prompt_logprobs is not None:
        listing.fields["prompt_logprobs"] = prompt_logprobs(prompt, scores, body.prompt_logprobs, service.vocabulary)
    return listing


def _text_of(service: IntakeService, body: CompletionsBody, index: int, prompt: list[int]) -> str:
    given = body.prompt if isinstance(body.prompt, str) else body.prompt[index]
    return given if isinstance(given, str) else service.text_of(prompt)


class ListedOutput(RequestOutput):
    """An output that holds a prompt's first deltas back until that prompt has been listed."""

    def __init__(self, list_later: Callable[[RequestOutput, int], Awaitable[PromptListing]], *args: Any) -> None:
        super().__init__(*args)
        self._list_later = list_later
        self._num_choices = self.rendered_requests[0].sampling.num_choices
        self._listings: dict[int, asyncio.Future[PromptListing]] = {}
        self._held: list[Delta] = []

    async def deltas(self) -> list[Delta]:
        # A keep-alive cancels this call and then repeats it, so neither the deltas nor the listing may be lost.
        self._held = self._held or await super().deltas()
        for delta in self._held:
            index = delta.choice // self._num_choices
            if index not in self._listings:
                self._listings[index] = asyncio.ensure_future(self._list_later(self, index))
            await asyncio.shield(self._listings[index])
        deltas, self._held = self._held, []
        return deltas

    def listing(self, choice: int) -> PromptListing:
        return self._listings[choice // self._num_choices].result()

    def close(self) -> None:
        for listing in self._listings.values():
            listing.cancel()
        super().close()
