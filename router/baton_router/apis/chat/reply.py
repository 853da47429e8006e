"""Formats a request's output as a Chat Completions reply."""

import secrets
from typing import Any

from baton_router.apis.chat.request import ChatBody
from baton_router.apis.choices import ChoicesReply
from baton_router.apis.http_request import HttpRequest, data_event
from baton_router.apis.logprobs import logprob_entries
from baton_router.intake.messages import tool_call
from baton_router.output.events import CallStart, Reasoning, Text
from baton_router.output.request_output import Delta, RequestOutput


class ChatReply(ChoicesReply):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, http: HttpRequest, body: ChatBody, model: str, output: RequestOutput) -> None:
        super().__init__(http, body, model, output)
        self._num_calls = [0] * len(output.choices)
        self._opened = False

    async def whole(self, totals: list[Delta]) -> dict[str, Any]:
        return await super().whole(totals) | self._prompt_token_ids()

    def step(self, deltas: list[Delta]) -> bytes:
        if self._opened:
            return super().step(deltas)
        self._opened = True
        opening = b"".join(
            data_event(
                self._head
                | {"choices": [self._choice(Delta(index, [], []), "delta", {"role": "assistant"}, None)]}
                | (self._prompt_token_ids() if index == 0 else {})
            )
            for index in range(len(self._output.choices))
        )
        return opening + super().step(deltas)

    def _whole_choice(self, total: Delta) -> dict[str, Any]:
        message = {"role": "assistant", "content": None, **self._message(total)}
        for call in message.get("tool_calls", ()):
            del call["index"]
        return self._choice(total, "message", message, self._logprobs(total))

    def _chunk_choice(self, delta: Delta) -> dict[str, Any]:
        return self._choice(delta, "delta", self._message(delta), self._logprobs(delta))

    def _message(self, delta: Delta) -> dict[str, Any]:
        message: dict[str, Any] = {}
        for event in delta.events:
            if isinstance(event, Text):
                message["content"] = message.get("content", "") + event.text
            elif isinstance(event, Reasoning):
                # Clients differ in which of these two fields they read.
                message["reasoning_content"] = message["reasoning"] = message.get("reasoning", "") + event.text
            elif isinstance(event, CallStart):
                call = tool_call(f"call_{secrets.token_hex(12)}", event.name, "")
                message.setdefault("tool_calls", []).append({"index": self._num_calls[delta.choice], **call})
                self._num_calls[delta.choice] += 1
            else:
                # If the call began in an earlier chunk, its index alone says which call the arguments belong to.
                calls = message.setdefault("tool_calls", [{"index": self._num_calls[delta.choice] - 1, "function": {}}])
                calls[-1]["function"]["arguments"] = event.text
        if delta.finish and not self._num_calls[delta.choice]:
            message.setdefault("content", "")  # the content may be null only in a message with tool calls
        return message

    def _logprobs(self, delta: Delta) -> dict[str, Any] | None:
        return {"content": logprob_entries(delta.tokens, self._vocabulary)} if self._with_logprobs else None

    def _prompt_token_ids(self) -> dict[str, Any]:
        return {"prompt_token_ids": self._output.rendered_requests[0].prompt.tolist()} if self._with_token_ids else {}
