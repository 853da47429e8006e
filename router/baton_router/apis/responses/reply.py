"""Formats a request's output as a Responses reply.

A reply that is not streamed is built in the same way: it is the response that the stream's last event would hold.
"""

import time
from itertools import accumulate
from typing import Any

import msgspec

from baton_router.apis.errors import responses_error
from baton_router.apis.http_request import HttpRequest, named_event
from baton_router.apis.logprobs import logprob_entries
from baton_router.apis.responses.call_item import CallItem, new_id
from baton_router.apis.responses.history import Item, extend
from baton_router.apis.responses.request import AdaptedRequest, ResponsesBody
from baton_router.apis.responses.store import ResponseStore
from baton_router.intake.threads import run_in_thread
from baton_router.output.events import Arguments, CallStart, Reasoning, Text
from baton_router.output.request_output import Delta, RequestOutput
from baton_shared.errors import RequestError
from baton_shared.wire.messages import TokenOutput

_Json = dict[str, Any]


class ResponsesReply:
    def __init__(
        self,
        http: HttpRequest,
        body: ResponsesBody,
        model: str,
        output: RequestOutput,
        adapted: AdaptedRequest,
        store: ResponseStore,
    ) -> None:
        self._info = http.info
        self._vocabulary = http.service.vocabulary
        self._output = output
        self._adapted = adapted
        self._store = store
        self._items: list[_Json] = []  # the output items that are complete
        self._response = _new_response(f"resp_{http.info.id}", body, model, output, adapted.tool_set.offered)
        self._cut_short = False

        self._unsent: list[_Json] = []
        self._num_events = 0
        self._emit("response.created", response=dict(self._response))
        self._emit("response.in_progress", response=dict(self._response))

        # The state of the message or reasoning item that is being written.
        self._open_kind: type[Text | Reasoning] | None = None
        self._place: _Json = {}
        self._pieces: list[str] = []
        self._logprobs: list[_Json] = []
        self._unclaimed: list[TokenOutput] = []  # the tokens since the last event, if they have logprobs
        self._call: CallItem | None = None  # the call that is being written

    async def whole(self, totals: list[Delta]) -> _Json:
        if parts := totals[0].parts:
            # Listing a whole answer's logprobs takes long enough to hold up other streams.
            await run_in_thread(self._info.tenant, self._add_all, parts)
        else:
            self._add(totals[0])
        await self._conclude()
        return self._response

    def step(self, deltas: list[Delta]) -> bytes:
        self._add_all(deltas)
        return self._flush()

    async def end(self) -> bytes:
        await self._conclude()
        self._emit(f"response.{self._response['status']}", response=self._response)
        return self._flush()

    def keep_alive(self) -> bytes:
        self._emit("response.in_progress", response=self._response)
        return self._flush()

    def failure(self, error: RequestError) -> bytes:
        """Some clients raise on the `error` event, and others know only `response.failed`."""
        detail = responses_error(error)["error"]
        code = error.code or ("rate_limit_exceeded" if error.status == 429 else "server_error")
        summary = {"code": code, "message": detail["message"]}
        self._emit("error", **summary, param=detail["param"], error=detail)
        failed = {"status": "failed", "error": summary, "output": self._items, "store": False}
        self._emit("response.failed", response=self._response | failed)
        return self._flush()

    def _emit(self, kind: str, /, **fields: object) -> None:
        self._unsent.append({"type": kind, "sequence_number": self._num_events, **fields})
        self._num_events += 1

    def _flush(self) -> bytes:
        events, self._unsent = self._unsent, []
        return b"".join(map(named_event, events))

    def _add_all(self, deltas: list[Delta]) -> None:
        for delta in deltas:
            self._add(delta)

    def _add(self, delta: Delta) -> None:
        if self._adapted.request.num_logprobs is not None:
            self._unclaimed += delta.tokens
        for event in delta.events:
            if not isinstance(event, Text):
                self._unclaimed.clear()
            elif self._unclaimed and self._open_kind is not Text:
                self._drop_tokens_before(event.text)
            if isinstance(event, Arguments):
                self._add_arguments(event.text)
                continue
            if type(event) is not self._open_kind:
                self._close_text("completed")
                self._close_call()
            if isinstance(event, CallStart):
                self._call = CallItem(self._adapted.tool_set.origin(event.name))
                self._begin_item(self._call.item("in_progress"))
            else:
                self._add_text(event)
        if delta.finish:
            self._cut_short = delta.finish.reason == "length"
            self._close_text("incomplete" if self._cut_short else "completed")
            self._close_call()

    def _drop_tokens_before(self, text: str) -> None:
        """Drop the logprobs of the tokens that come before `text`, which is the first text of a message.

        Those tokens are markers and whitespace. They produce no event, and are not part of the message.
        """
        spellings = [self._vocabulary.bytes_of(token.token_id) for token in self._unclaimed]
        written, wanted = b"".join(spellings), text.encode()
        start = 0 if written.startswith(wanted) else written.rfind(wanted)
        del self._unclaimed[: sum(end <= start for end in accumulate(map(len, spellings)))]

    def _claim_logprobs(self) -> list[_Json]:
        """Assign the logprobs of the tokens since the last event to the open message, and return them."""
        logprobs = logprob_entries(self._unclaimed, self._vocabulary)
        self._unclaimed.clear()
        self._logprobs += logprobs
        return logprobs

    def _add_text(self, event: Text | Reasoning) -> None:
        if self._open_kind is None:
            self._open_kind, self._pieces, self._logprobs = type(event), [], []
            item_id = new_id("msg" if isinstance(event, Text) else "rs")
            self._place = {"item_id": item_id, "output_index": len(self._items), "content_index": 0}
            self._begin_item(self._text_item("in_progress", []))
            self._emit("response.content_part.added", **self._place, part=self._part("", []))
        self._pieces.append(event.text)
        if isinstance(event, Text):
            logprobs = self._claim_logprobs() if self._unclaimed else []
            self._emit("response.output_text.delta", **self._place, delta=event.text, logprobs=logprobs)
        else:
            self._emit("response.reasoning_text.delta", **self._place, delta=event.text)

    def _close_text(self, status: str) -> None:
        if self._open_kind is None:
            return
        text = "".join(self._pieces)
        if self._open_kind is Text:
            self._claim_logprobs()
            self._emit("response.output_text.done", **self._place, text=text, logprobs=self._logprobs)
        else:
            self._emit("response.reasoning_text.done", **self._place, text=text)
        part = self._part(text, self._logprobs)
        self._emit("response.content_part.done", **self._place, part=part)
        self._end_item(self._text_item(status, [part]))
        self._open_kind = None

    def _part(self, text: str, logprobs: list[_Json]) -> _Json:
        if self._open_kind is Text:
            return {"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs}
        return {"type": "reasoning_text", "text": text}

    def _text_item(self, status: str, content: list[_Json]) -> _Json:
        item = {"id": self._place["item_id"], "status": status, "content": content}
        if self._open_kind is Text:
            return {"type": "message", "role": "assistant", **item}
        return {"type": "reasoning", "summary": [], **item}

    def _add_arguments(self, text: str) -> None:
        assert self._call is not None
        self._emit_call_delta(self._call, self._call.add(text))

    def _emit_call_delta(self, call: CallItem, text: str) -> None:
        if text:
            self._emit(f"{call.event_prefix}.delta", item_id=call.id, output_index=len(self._items), delta=text)

    def _close_call(self) -> None:
        call, self._call = self._call, None
        if call is None:
            return
        self._emit_call_delta(call, call.end())
        item = call.item("incomplete" if self._cut_short and not call.is_whole else "completed")
        written = {"name": item["name"], call.field: item[call.field]}
        self._emit(f"{call.event_prefix}.done", item_id=call.id, output_index=len(self._items), **written)
        self._end_item(item)

    def _begin_item(self, item: _Json) -> None:
        self._emit("response.output_item.added", output_index=len(self._items), item=item)

    def _end_item(self, item: _Json) -> None:
        self._emit("response.output_item.done", output_index=len(self._items), item=item)
        self._items.append(item)

    async def _conclude(self) -> None:
        """Complete the response and store it.

        This happens before the client sees the end, so its next turn finds it.
        """
        response = self._response
        response |= {"output": self._items, "usage": _usage(self._output)}
        if self._cut_short:
            response |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        else:
            response |= {"status": "completed", "completed_at": int(time.time())}
        if response["store"]:
            history = extend(self._adapted.history, msgspec.convert(self._items, list[Item]), "refuse")
            response["store"] = await self._store.save(self._info.tenant, response, history)


def _new_response(
    response_id: str, body: ResponsesBody, model: str, output: RequestOutput, tools: list[_Json]
) -> _Json:
    """A response with no output yet. It shows the values in effect, which may differ from the requested ones."""
    sampling = output.rendered_requests[0].sampling
    return {
        "id": response_id,
        "object": "response",
        "created_at": int(time.time()),
        "status": "in_progress",
        "model": model,
        "output": [],
        "usage": None,
        "error": None,
        "incomplete_details": None,
        "instructions": body.instructions,
        "previous_response_id": body.previous_response_id,
        "store": body.store is not False,
        "metadata": body.metadata or {},
        "max_output_tokens": sampling.max_tokens,
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "reasoning": body.reasoning,
        "text": body.text or {"format": {"type": "text"}},
        "tools": tools,
        "tool_choice": body.tool_choice or "auto",
        "parallel_tool_calls": body.parallel_tool_calls is not False,
        "truncation": "disabled",
    }


def _usage(output: RequestOutput) -> _Json:
    return {
        "input_tokens": output.num_prompt_tokens,
        "input_tokens_details": {"cached_tokens": output.num_cached_tokens, "cache_write_tokens": 0},
        "output_tokens": output.num_output_tokens,
        "output_tokens_details": {"reasoning_tokens": output.num_reasoning_tokens},
        "total_tokens": output.num_prompt_tokens + output.num_output_tokens,
    }
