"""Converts a Chat Completions body to a `ParsedRequest`."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from baton_router.apis.choices import ChoicesBody
from baton_router.apis.fields import Effort, Name, effort_controls
from baton_router.constraints.requested import Constraints
from baton_router.intake.body import Unsupported, convert
from baton_router.intake.messages import Images, Part, content_of, tool_call
from baton_router.intake.request import Conversation, MaxTokens, NumLogprobs, ParsedRequest
from baton_shared.errors import RequestError


class _LegacyFunctions(Unsupported):
    advice = "Use tools, tool_choice and tool_calls"


class _Called(Struct):
    name: str
    arguments: Any = None  # may be anything that a model wrote earlier; the renderer normalizes it


class _ToolCall(Struct):
    function: _Called
    id: str | None = None


class Message(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Part] | None = None
    name: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[_ToolCall] | None = None
    tool_call_id: str | None = None
    function_call: _LegacyFunctions | None = None
    audio: Unsupported | None = None


class _Function(Struct):
    name: Name
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class _Tool(Struct):
    function: _Function
    type: Literal["function"] = "function"


class _NamedChoice(Struct, tag="function"):
    function: _Function


class _Allowed(Struct):
    mode: Literal["auto", "required"]
    tools: list[_Tool]


class _AllowedChoice(Struct, tag="allowed_tools"):
    allowed_tools: _Allowed


class ChatBody(ChoicesBody, kw_only=True):
    messages: Annotated[list[Message], Meta(min_length=1)]
    max_tokens: MaxTokens | None = None
    max_completion_tokens: MaxTokens | None = None
    logprobs: bool | None = None
    top_logprobs: NumLogprobs | None = None
    tools: list[dict[str, Any]] | None = None  # untyped, since templates print their keys in the caller's order
    tool_choice: Literal["auto", "none", "required"] | _NamedChoice | _AllowedChoice | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: Effort | None = None

    # These template controls may be set here, at the top level, as well as in chat_template_kwargs.
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    documents: list[dict[str, Any]] | None = None

    modalities: list[Literal["text"]] | None = None
    functions: _LegacyFunctions | None = None
    function_call: _LegacyFunctions | None = None
    audio: Unsupported | None = None
    echo: Unsupported | None = None
    web_search_options: dict[str, Any] | None = None


def adapt(body: ChatBody, images: Images) -> ParsedRequest:
    if body.top_logprobs and not body.logprobs:
        raise RequestError("top_logprobs needs logprobs to be true.", param="top_logprobs")
    if body.web_search_options is not None:
        raise RequestError("Baton cannot search the web. Offer a function tool instead.", param="web_search_options")
    return ParsedRequest(
        source=conversation_of(body, images),
        options=body,
        max_tokens=body.max_completion_tokens or body.max_tokens,
        num_choices=body.num_choices(),
        stops=body.stops(),
        constraints=_constraints(body),
        num_logprobs=body.top_logprobs or 0 if body.logprobs else None,
    )


def conversation_of(body: ChatBody, images: Images) -> Conversation:
    messages = [_message(message, index, images) for index, message in enumerate(body.messages)]
    conversation = body.conversation(messages, _tools(body.tools or []), effort_controls(body.reasoning_effort))
    for key in ("add_generation_prompt", "continue_final_message", "documents"):
        if (value := getattr(body, key)) is not None:
            if conversation.requested.get(key, value) != value:
                raise RequestError(f"{key} has another value in chat_template_kwargs. Set it once.", param=key)
            conversation.requested = conversation.requested | {key: value}
    return conversation


def _message(message: Message, index: int, images: Images) -> dict[str, Any]:
    content = message.content
    if content is None and message.role != "assistant":
        param = f"messages[{index}].content"
        raise RequestError(f"{param} is missing. Only an assistant's message may have none.", param=param)
    plain: dict[str, Any] = {"role": message.role, "content": message.refusal if content is None else content}
    if isinstance(content, list):
        plain["content"] = content_of(content, f"messages[{index}].content", images)
    if message.name:
        plain["name"] = message.name
    if reasoning := message.reasoning_content or message.reasoning:
        plain["reasoning_content"] = reasoning
    if message.tool_calls:
        plain["tool_calls"] = [tool_call(c.id, c.function.name, c.function.arguments) for c in message.tool_calls]
    if message.tool_call_id is not None:
        plain["tool_call_id"] = message.tool_call_id
    return plain


def _tools(tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
    for tool, typed in zip(tools, convert(tools, list[_Tool], "tools"), strict=True):
        if not typed.function.strict:
            tool["function"].pop("strict", None)  # clients differ in whether they spell out the default
    return tools


def _constraints(body: ChatBody) -> Constraints:
    constraints = Constraints(parallel_calls=body.parallel_tool_calls is not False, schema=body.answer_schema())
    match body.tool_choice:
        case _NamedChoice(function):
            return replace(constraints, tool_choice="required", tool_names=frozenset({function.name}))
        case _AllowedChoice(allowed):
            names = frozenset(tool.function.name for tool in allowed.tools)
            return replace(constraints, tool_choice=allowed.mode, tool_names=names)
        case str() as mode:
            return replace(constraints, tool_choice=mode)
    return constraints
