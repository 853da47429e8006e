"""Formats a request's output as a Messages reply."""

import secrets
from typing import Any

import msgspec

from baton_router.apis.errors import anthropic_error
from baton_router.apis.http_request import named_event
from baton_router.output.calls.arguments import is_whole, whole_members
from baton_router.output.events import Arguments, CallStart, Event, Reasoning, Text
from baton_router.output.request_output import Delta, Finish, RequestOutput
from baton_shared.errors import RequestError

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}

# Clients send a thinking block back only if it has a signature, so each gets this constant one. Baton reads the block's
# text, and never checks the signature.
_SIGNATURE = "baton"


class MessagesReply:
    def __init__(self, request_id: str, model: str, output: RequestOutput) -> None:
        self._id = f"msg_{request_id}"
        self._model = model
        self._output = output
        self._opened = False
        self._index = -1  # of the latest block
        self._open_kind: type[Event] | None = None

    async def whole(self, totals: list[Delta]) -> dict[str, Any]:
        (total,) = totals
        blocks: list[dict[str, Any]] = []
        for event in total.events:
            if isinstance(event, Arguments):
                is_cut_off = event is total.events[-1] and total.finish == Finish("length")
                blocks[-1]["input"] = _input(event.text, is_cut_off=is_cut_off)
            else:
                blocks.append(_block(event))
        return self._message(blocks, total.finish)

    def step(self, deltas: list[Delta]) -> bytes:
        events = []
        if not self._opened:
            self._opened = True
            events.append({"type": "message_start", "message": self._message([], None)})
        for delta in deltas:
            for event in delta.events:
                if isinstance(event, CallStart):
                    events += self._open_block(event)
                    continue
                if not isinstance(event, Arguments) and type(event) is not self._open_kind:
                    events += self._open_block(type(event)(""))
                events.append(self._block_delta(_delta_of(event)))
            if delta.finish:
                events += self._close_block()
                events.append({"type": "message_delta", "delta": _ending(delta.finish), "usage": self._usage()})
        return b"".join(map(named_event, events))

    async def end(self) -> bytes:
        return named_event({"type": "message_stop"})

    def keep_alive(self) -> bytes:
        # A ping may come before message_start, because that event has to wait until the number of cached tokens is
        # known.
        return named_event({"type": "ping"})

    def failure(self, error: RequestError) -> bytes:
        return named_event(anthropic_error(error))

    def _open_block(self, start: Text | Reasoning | CallStart) -> list[dict[str, Any]]:
        closing = self._close_block()
        self._index += 1
        self._open_kind = type(start)
        return [*closing, {"type": "content_block_start", "index": self._index, "content_block": _block(start)}]

    def _block_delta(self, delta: dict[str, str]) -> dict[str, Any]:
        return {"type": "content_block_delta", "index": self._index, "delta": delta}

    def _close_block(self) -> list[dict[str, Any]]:
        if self._open_kind is None:
            return []
        stop = {"type": "content_block_stop", "index": self._index}
        if self._open_kind is Reasoning:
            return [self._block_delta({"type": "signature_delta", "signature": _SIGNATURE}), stop]
        return [stop]

    def _message(self, content: list[dict[str, Any]], finish: Finish | None) -> dict[str, Any]:
        return {
            "id": self._id,
            "type": "message",
            "role": "assistant",
            "model": self._model,
            "content": content,
            **_ending(finish),
            "usage": self._usage(),
        }

    def _usage(self) -> dict[str, int]:
        """The three input counts add up to the prompt's length. Tokens written to the cache count as ordinary input."""
        return {
            "input_tokens": self._output.num_prompt_tokens - self._output.num_cached_tokens,
            "cache_read_input_tokens": self._output.num_cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": self._output.num_output_tokens,
        }


def _block(event: Text | Reasoning | CallStart) -> dict[str, Any]:
    if isinstance(event, Text):
        return {"type": "text", "text": event.text}
    if isinstance(event, Reasoning):
        return {"type": "thinking", "thinking": event.text, "signature": _SIGNATURE if event.text else ""}
    tool_use_id = f"toolu_{secrets.token_hex(12)}"
    return {"type": "tool_use", "id": tool_use_id, "name": event.name, "input": {}}


def _input(arguments: str, *, is_cut_off: bool) -> object:
    """A call's input in a reply that is not streamed, where it has to be an object."""
    if is_whole(arguments):
        return msgspec.Raw(arguments)
    # A malformed call must not pass for one with fewer arguments. A cut one is told by the stop reason.
    return msgspec.Raw(whole_members(arguments)) if is_cut_off else {"INVALID_JSON": arguments}


def _delta_of(event: Text | Reasoning | Arguments) -> dict[str, str]:
    """The delta that appends this event to the open content block."""
    if isinstance(event, Text):
        return {"type": "text_delta", "text": event.text}
    if isinstance(event, Reasoning):
        return {"type": "thinking_delta", "thinking": event.text}
    return {"type": "input_json_delta", "partial_json": event.text}


def _ending(finish: Finish | None) -> dict[str, str | None]:
    if finish is None:
        return {"stop_reason": None, "stop_sequence": None}
    reason = "stop_sequence" if finish.stop_string else _STOP_REASONS[finish.reason]
    return {"stop_reason": reason, "stop_sequence": finish.stop_string}
