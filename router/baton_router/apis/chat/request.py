"""Converts a Chat Completions body to a `ParsedRequest`."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from baton_router.apis.chat.history import Message, messages_of
from baton_router.apis.choices import ChoicesBody
from baton_router.apis.fields import MAX_DOCUMENTS, Effort, Name, effort_controls, thinking_controls
from baton_router.constraints.requested import Constraints
from baton_router.intake.body import Unsupported, convert
from baton_router.intake.messages import Images
from baton_router.intake.request import Conversation, Count, MaxTokens, NumLogprobs, ParsedRequest
from baton_shared.errors import RequestError


class _LegacyFunctions(Unsupported):
    advice = "Use tools, tool_choice and tool_calls"


class _Reasoning(Struct):
    """OpenRouter's `reasoning`, which clients send to other servers too."""

    effort: Effort | None = None
    enabled: bool | None = None
    max_tokens: Count | None = None
    exclude: Unsupported | None = None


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
    reasoning: _Reasoning | None = None

    # These template controls may be set here, at the top level, as well as in chat_template_kwargs.
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    documents: Annotated[list[dict[str, Any]], Meta(max_length=MAX_DOCUMENTS)] | None = None

    modalities: list[Literal["text"]] | None = None
    functions: _LegacyFunctions | None = None
    function_call: _LegacyFunctions | None = None
    audio: Unsupported | None = None
    echo: Unsupported | None = None
    web_search_options: dict[str, Any] | None = None

    def num_top_logprobs(self) -> int | None:
        return self.top_logprobs or 0 if self.logprobs else None


def adapt(body: ChatBody, images: Images) -> ParsedRequest:
    if body.top_logprobs and not body.logprobs:
        raise RequestError("top_logprobs needs logprobs to be true.", param="top_logprobs")
    if body.web_search_options is not None:
        raise RequestError("Baton cannot search the web. Offer a function tool instead.", param="web_search_options")
    if body.add_special_tokens:
        raise RequestError("The chat template adds them. Remove add_special_tokens.", param="add_special_tokens")
    request = body.request_for_choices(conversation_of(body, images), body.max_completion_tokens or body.max_tokens)
    if body.tool_choice or body.parallel_tool_calls is False:
        request.constraints = _with_tool_choice(request.constraints, body)
    if body.reasoning and body.reasoning.max_tokens is not None:
        request.constraints = replace(request.constraints, max_reasoning_tokens=body.reasoning.max_tokens)
    return request


def conversation_of(body: ChatBody, images: Images) -> Conversation:
    messages = messages_of(body.messages, images)
    conversation = body.conversation(messages, _tools(body.tools) if body.tools else [], _injected(body))
    for key in ("add_generation_prompt", "continue_final_message", "documents"):
        if (value := getattr(body, key)) is not None:
            if conversation.requested.get(key, value) != value:
                raise RequestError(f"{key} has another value in chat_template_kwargs. Set it once.", param=key)
            conversation.requested = conversation.requested | {key: value}
    return conversation


def _injected(body: ChatBody) -> dict[str, Any]:
    reasoning = body.reasoning or _Reasoning()
    injected = effort_controls(body.reasoning_effort or reasoning.effort)
    return injected if reasoning.enabled is None else injected | thinking_controls(reasoning.enabled)


def _tools(tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
    for index, tool in enumerate(tools):
        if tool.get("type") == "custom":
            raise RequestError(
                f"tools[{index}] is a custom tool. Send it to /v1/responses, or describe it as a function.",
                param=f"tools[{index}].type",
            )
    for tool, typed in zip(tools, convert(tools, list[_Tool], "tools"), strict=True):
        if not typed.function.strict:
            tool["function"].pop("strict", None)  # clients differ in whether they spell out the default
    return tools


def _with_tool_choice(constraints: Constraints, body: ChatBody) -> Constraints:
    constraints = replace(constraints, parallel_calls=body.parallel_tool_calls is not False)
    match body.tool_choice:
        case _NamedChoice(function):
            return replace(constraints, tool_choice="required", tool_names=frozenset({function.name}))
        case _AllowedChoice(allowed):
            names = frozenset(tool.function.name for tool in allowed.tools)
            return replace(constraints, tool_choice=allowed.mode, tool_names=names)
        case str() as mode:
            return replace(constraints, tool_choice=mode)
    return constraints
