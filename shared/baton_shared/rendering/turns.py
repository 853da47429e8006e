"""Chat Completions' messages as typed turns, which the renderer is free to change."""

from typing import Any, Literal

import msgspec
from msgspec import Struct

from baton_shared.errors import RequestError

MAX_MESSAGES = 100_000


class _Part(Struct):
    type: Literal["text"]
    text: str


class Function(Struct):
    name: str
    arguments: Any = None


class Call(Struct):
    function: Function
    id: str | None = None


class Turn(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_Part] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[Call] | None = None
    tool_call_id: str | None = None

    def __post_init__(self) -> None:
        """Keep the reasoning in `reasoning` alone, and calls only in an assistant's turn."""
        self.reasoning, self.reasoning_content = self.reasoning_content or self.reasoning, None
        if self.role != "assistant":
            self.tool_calls = None

    @property
    def texts(self) -> list[str]:
        return [part.text for part in self.content] if isinstance(self.content, list) else [self.content or ""]

    @property
    def text(self) -> str:
        return "\n".join(self.texts)


def read_turns(messages: list[dict[str, Any]]) -> list[Turn]:
    if not 1 <= len(messages) <= MAX_MESSAGES:
        raise RequestError(f"There are {len(messages)} messages. Send from 1 to {MAX_MESSAGES}.", param="messages")
    try:
        return msgspec.convert(messages, list[Turn])
    except msgspec.ValidationError as error:
        raise RequestError(f"A message is not valid: {str(error)[-300:]}.", param="messages") from None


def arguments_object(arguments: Any) -> dict[str, Any]:
    """A tool call's arguments as an object.

    Models do write malformed calls, and clients send them back. Anything that is not an object is therefore kept, under
    the key "arguments".
    """
    if isinstance(arguments, str):
        try:
            arguments = msgspec.json.decode(arguments.strip() or "{}")
        except (msgspec.DecodeError, msgspec.ValidationError, RecursionError):
            return {"arguments": arguments}
    if arguments is None:
        return {}
    return arguments if isinstance(arguments, dict) else {"arguments": arguments}
