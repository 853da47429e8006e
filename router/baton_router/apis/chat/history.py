"""Converts the messages of a Chat Completions body to the renderer's."""

from typing import Any, Literal

from msgspec import Struct

from baton_router.intake.body import Unsupported
from baton_router.intake.messages import Images, Part, as_content, custom_arguments, text_of, texts_of, tool_call
from baton_shared.errors import RequestError


class _Part(Part):
    thinking: str | list[Part] | None = None  # Anthropic's blocks have a string here, and Mistral's have parts


class _Called(Struct):
    name: str
    arguments: Any = None  # may be anything that a model wrote earlier; the renderer normalizes it


class _CalledCustom(Struct):
    name: str
    input: str


class _ToolCall(Struct):
    id: str | None = None
    function: _Called | None = None
    custom: _CalledCustom | None = None


class Message(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[_Part] | None = None
    name: str | None = None
    refusal: str | None = None
    tool_calls: list[_ToolCall] | None = None
    tool_call_id: str | None = None
    function_call: _Called | None = None  # the older form of a call, whose result has the role "function"
    audio: Unsupported | None = None

    # Clients send reasoning back under any of these names, and often under several.
    reasoning_content: str | None = None
    reasoning: str | None = None
    thinking: str | None = None
    thinking_blocks: list[_Part] | None = None


def messages_of(messages: list[Message], images: Images) -> list[dict[str, Any]]:
    plain_messages = []
    function_call_id = ""  # the older form of a call has no id, so its place gives it one
    for index, message in enumerate(messages):
        plain = _message(message, index, images)
        if message.function_call:
            function_call_id, call = f"call_{index}", message.function_call
            plain.setdefault("tool_calls", []).append(tool_call(function_call_id, call.name, call.arguments))
        if message.role == "function":
            plain |= {"role": "tool", "tool_call_id": function_call_id}
        plain_messages.append(plain)
    return plain_messages


def _message(message: Message, index: int, images: Images) -> dict[str, Any]:
    content = message.content
    if content is None and message.role not in ("assistant", "tool", "function"):
        param = f"messages[{index}].content"
        raise RequestError(f"{param} is missing.", param=param)
    plain: dict[str, Any] = {"role": message.role, "content": content or message.refusal or content}
    reasoning = message.reasoning_content or message.reasoning or message.thinking
    if isinstance(content, list):
        texts, thoughts = _texts_and_thoughts(content, message.role, f"messages[{index}].content", images)
        plain["content"], reasoning = as_content(texts), reasoning or thoughts
    if message.thinking_blocks and not reasoning:
        param = f"messages[{index}].thinking_blocks"
        _, reasoning = _texts_and_thoughts(message.thinking_blocks, message.role, param, images)
    if message.name:
        plain["name"] = message.name
    if reasoning:
        plain["reasoning_content"] = reasoning
    if message.tool_calls:
        plain["tool_calls"] = [_call(call, index, number) for number, call in enumerate(message.tool_calls)]
    if message.tool_call_id is not None:
        plain["tool_call_id"] = message.tool_call_id
    return plain


def _texts_and_thoughts(parts: list[_Part], role: str, within: str, images: Images) -> tuple[list[str], str]:
    texts, thoughts = [], []
    for index, part in enumerate(parts):
        param = f"{within}[{index}]"
        if role != "assistant" or part.type not in ("thinking", "reasoning", "redacted_thinking"):
            texts.append(text_of(part, param, images))
        else:  # a redacted part has neither field, and only Anthropic can read it
            thoughts.append("".join(texts_of(part.thinking or part.text or "", f"{param}.thinking", images)))
    return texts, "\n\n".join(filter(None, thoughts))


def _call(call: _ToolCall, message_index: int, index: int) -> dict[str, Any]:
    if call.function:
        return tool_call(call.id, call.function.name, call.function.arguments)
    if call.custom:
        return tool_call(call.id, call.custom.name, custom_arguments(call.custom.input))
    param = f"messages[{message_index}].tool_calls[{index}].function"
    raise RequestError(f"{param} is missing.", param=param)
