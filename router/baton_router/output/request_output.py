"""Turns a request's tokens into deltas. Every API formats these same deltas, whether or not it streams."""

import itertools
from collections.abc import Sequence, Set
from typing import Literal

from msgspec import Struct

from baton_router.dispatch.interface import DispatchedRequest, RenderedRequest
from baton_router.dispatch.merged import MergedRequests
from baton_router.output.detokenizer import Detokenizer
from baton_router.output.events import CallStart, Event, Reasoning, Text
from baton_router.output.parser import ReplyParser
from baton_router.output.stops import StopStrings
from baton_shared.errors import RequestError
from baton_shared.wire.messages import TokenOutput

_READS_PER_JOIN = 64


class Finish(Struct, frozen=True):
    reason: Literal["stop", "length", "tool_calls"]
    stop_string: str | None = None


class Delta(Struct, gc=False):
    """What some tokens add to one choice. Text that is held back comes with a later token."""

    choice: int
    tokens: list[TokenOutput]
    events: list[Event]
    finish: Finish | None = None
    # Set only in a choice's total with logprobs: each token's own delta, which shows the text that it produced.
    parts: "list[Delta] | None" = None


class ChoiceReader(Struct, gc=False):
    """Reads one choice's tokens: decodes them, parses out reasoning and tool calls, and ends at a stop string."""

    detokenizer: Detokenizer
    stops: StopStrings | None
    parser: ReplyParser | None
    spoken_stop_ids: Set[int]  # a stop token produces no text unless it is one of these
    min_tokens: int

    num_tokens: int = 0
    num_reasoning_tokens: int = 0
    has_called: bool = False
    ended: bool = False

    def add(self, output: TokenOutput, delta: Delta) -> None:
        """Read one more token into `delta`."""
        self.num_tokens += 1
        delta.tokens.append(output)
        reason = output.finish_reason
        silent = reason == "stop" and output.token_id not in self.spoken_stop_ids
        text = "" if silent else self.detokenizer.add(output.token_id)
        if reason:
            text += self.detokenizer.end()

        stops = self.stops
        if self.parser is None:
            if stops and self.num_tokens > self.min_tokens:
                text = stops.add(text)
                if stops.found:
                    reason = "stop"
                elif reason:
                    text += stops.end()
            if text:
                delta.events.append(Text(text))
        else:
            if stops and self.num_tokens > self.min_tokens:
                self.parser.stops = stops  # only the parser knows which text is the answer
            events = self.parser.feed(text)
            if reason or self.parser.done:
                events = events + self.parser.finish(is_cut_off=reason == "length")
                reason = "stop" if self.parser.done else reason
            for event in events:
                if isinstance(event, Text):
                    continue
                if isinstance(event, Reasoning):
                    self.num_reasoning_tokens = self.num_tokens
                elif isinstance(event, CallStart):
                    self.has_called = True
            delta.events += events

        if reason:
            self.ended = True
            stop_string = stops.found if stops else None
            delta.finish = Finish("tool_calls") if self.has_called and reason == "stop" else Finish(reason, stop_string)


class RequestOutput:
    """The output of a request that workers have admitted. Whoever holds it must close it.

    With several prompts, the choices are numbered consecutively: first those of the first prompt, and so on.
    """

    def __init__(
        self,
        rendered_requests: Sequence[RenderedRequest],
        dispatched_requests: Sequence[DispatchedRequest],
        choices: Sequence[ChoiceReader],
    ) -> None:
        self.rendered_requests = rendered_requests
        self.dispatched_requests = dispatched_requests
        self.choices = choices
        self.num_open = len(choices)
        self.keeps_tokens = False  # Whether `whole` returns the tokens even if they have no logprobs.
        self._source = (
            dispatched_requests[0]
            if len(dispatched_requests) == 1
            else MergedRequests(dispatched_requests, rendered_requests[0].sampling.num_choices)
        )

    async def deltas(self) -> list[Delta]:
        """Wait for the next step's deltas. Call this only while `num_open` is not zero. It is safe to cancel.

        Tokens of one choice that arrive together share a delta. Tokens with logprobs get one each, because logprobs
        have to stay with the text of their own token.
        """
        outputs = await self._source.outputs()
        if not outputs:
            raise RequestError("The answer broke off before its end. Try again.", status=502)
        deltas: list[Delta] = []
        for output in outputs:
            choice = self.choices[output.choice]
            if choice.ended:
                continue
            if not deltas or deltas[-1].choice != output.choice or output.logprobs:
                deltas.append(Delta(output.choice, [], []))
            choice.add(output, deltas[-1])
            if choice.ended:
                self.num_open -= 1
                if not output.finish_reason:
                    self._source.stop(output.choice)
        for delta in deltas:
            if len(delta.events) > 1:
                delta.events = _joined(delta.events)
        return deltas

    async def whole(self) -> list[Delta]:
        """Wait until every choice has ended, and return one delta for each choice, in order, with all of its output.

        It holds as few objects as it can, because freeing several for each token of many replies pauses other streams.
        """
        with_logprobs = self.rendered_requests[0].sampling.num_logprobs is not None
        totals = [Delta(index, [], [], parts=[] if with_logprobs else None) for index in range(len(self.choices))]
        num_reads = 0
        while self.num_open:
            for delta in await self.deltas():
                total = totals[delta.choice]
                if with_logprobs or self.keeps_tokens:
                    total.tokens += delta.tokens
                total.events += delta.events
                total.finish = delta.finish
                if total.parts is not None:
                    total.parts.append(delta)
            num_reads += 1
            if num_reads % _READS_PER_JOIN == 0 or not self.num_open:
                for total in totals:
                    total.events = _joined(total.events)
        return totals

    def close(self) -> None:
        self._source.close()

    @property
    def num_prompt_tokens(self) -> int:
        return sum(len(rendered.prompt) for rendered in self.rendered_requests)

    @property
    def num_cached_tokens(self) -> int:
        return sum(dispatched.num_cached_tokens for dispatched in self.dispatched_requests)

    @property
    def num_output_tokens(self) -> int:
        return sum(choice.num_tokens for choice in self.choices)

    @property
    def num_reasoning_tokens(self) -> int:
        return sum(choice.num_reasoning_tokens for choice in self.choices)


def _joined(events: list[Event]) -> list[Event]:
    """Merge adjacent events of the same kind. The starts of calls stay separate."""
    joined: list[Event] = []
    for kind, group in itertools.groupby(events, type):
        if kind is CallStart:
            joined += group
        else:
            joined.append(kind("".join([event.text for event in group if not isinstance(event, CallStart)])))
    return joined
