"""Builds the renderer's messages and tools, so that a conversation gives the same prompt through every API."""

from collections.abc import Sequence
from typing import Any, Literal

import msgspec
from msgspec import Struct

from baton_shared.errors import RequestError

Images = Literal["refuse", "placeholder"]
Content = str | list[dict[str, str]]

_TEXT_TYPES = frozenset({"text", "input_text", "output_text", "summary_text", "reasoning_text"})
_MEDIA = {
    **dict.fromkeys(("image", "image_url", "input_image"), "an image"),
    **dict.fromkeys(("file", "input_file", "document", "container_upload"), "a file"),
    **dict.fromkeys(("input_audio", "audio_url"), "a recording"),
    **dict.fromkeys(("video_url", "input_video_reference"), "a video"),
}


class Part(Struct):
    """A piece of a message's content."""

    type: str
    text: str | None = None
    refusal: str | None = None

    def readable(self) -> str | None:
        """The part's text, if it is of a kind that has any."""
        if self.type == "refusal":
            return self.refusal
        return self.text if self.type in _TEXT_TYPES else None


def text_of(part: Part, param: str, images: Images) -> str:
    """The text of a part. An image or other medium is refused or replaced by a note, as `images` says.

    `param` is the part's path in the body, for errors.
    """
    if (text := part.readable()) is not None:
        return text
    if part.type in _TEXT_TYPES:
        raise RequestError(f"{param} has no text.", param=f"{param}.text")
    medium = _MEDIA.get(part.type)
    if medium is None:
        raise RequestError(f"{param} has the type {part.type[:64]!r}, which Baton cannot read. Send text.", param=param)
    if images == "refuse":
        raise RequestError(
            f"{param} is {medium}, and this model reads text only. Remove it, or start the router with "
            "--images placeholder, which puts a note to the model in its place.",
            param=param,
        )
    return f"[There was {medium} here. It was left out, because you can read text only.]"


def texts_of(content: str | Sequence[Part], param: str, images: Images) -> list[str]:
    if isinstance(content, str):
        return [content]
    return [text_of(part, f"{param}[{index}]", images) for index, part in enumerate(content)]


def content_of(content: str | Sequence[Part], param: str, images: Images) -> Content:
    return as_content(texts_of(content, param, images))


def as_content(texts: Sequence[str]) -> Content:
    """A message's content: a plain string for one text, and a list of parts for several."""
    return [{"type": "text", "text": text} for text in texts] if len(texts) > 1 else "".join(texts)


def as_json(value: object) -> str:
    """The text that the model sees of a value that an API sends as JSON and a chat template has no place for."""
    return msgspec.json.encode(value).decode()


def with_notes(description: str | None, *notes: str | None) -> str | None:
    """A tool's description, followed by what else the model should know of the tool."""
    return "\n\n".join(filter(None, (description, *notes))) or description


def custom_arguments(text: str) -> dict[str, str]:
    """OpenAI's custom tools take free text. To the model, such a tool is a function of one string."""
    return {"input": text}


def check_callable(allowed_callers: list[str] | None, param: str) -> None:
    if allowed_callers is not None and "direct" not in allowed_callers:
        raise RequestError(
            f'{param} may be called only from code, and Baton runs none. Add "direct" to allowed_callers.',
            param=f"{param}.allowed_callers",
        )


def function_tool(name: str, description: str | None, parameters: object, strict: bool | None) -> dict[str, Any]:
    function = {"name": name, "description": description, "parameters": parameters, "strict": strict or None}
    return {"type": "function", "function": {key: value for key, value in function.items() if value is not None}}


def tool_call(call_id: str | None, name: str, arguments: object) -> dict[str, Any]:
    return {"id": call_id or "", "type": "function", "function": {"name": name, "arguments": arguments}}


class MessageBuilder:
    """Builds a list of messages, for the APIs that send an assistant's turn in pieces.

    The reasoning, the text and the tool calls of a turn are collected, and become one message when the turn ends.
    """

    def __init__(self, earlier: Sequence[dict[str, Any]] = ()) -> None:
        self._messages = list(earlier)
        self._reasoning: list[str] = []
        self._texts: list[str] = []
        self._calls: list[dict[str, Any]] = []

    def add_message(self, role: str, content: Content) -> None:
        """Add a whole message from any role but the assistant's."""
        self.end_turn()
        self._messages.append({"role": role, "content": content})

    def add_tool_result(self, call_id: str, content: Content) -> None:
        self.add_message("tool", content)
        self._messages[-1]["tool_call_id"] = call_id

    def add_reasoning(self, text: str) -> None:
        self._reasoning.append(text)

    def add_text(self, text: str) -> None:
        self._texts.append(text)

    def add_tool_call(self, call_id: str, name: str, arguments: object) -> None:
        self._calls.append(tool_call(call_id, name, arguments))

    def clear(self) -> None:
        """Drop everything so far, because a summary replaces it."""
        self.end_turn()
        self._messages.clear()

    def end_turn(self) -> None:
        if not (self._reasoning or self._texts or self._calls):
            return
        message: dict[str, Any] = {"role": "assistant", "content": as_content(self._texts) if self._texts else None}
        if any(self._reasoning):
            message["reasoning_content"] = "\n\n".join(self._reasoning)
        if self._calls:
            message["tool_calls"] = self._calls
        self._messages.append(message)
        self._reasoning, self._texts, self._calls = [], [], []

    def messages(self) -> list[dict[str, Any]]:
        self.end_turn()
        return self._messages
