"""Converts a Responses body to a `ParsedRequest`."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from baton_router.apis.fields import Body, Effort, Name, SchemaFormat, effort_controls
from baton_router.apis.responses.tools import ToolSet, custom_arguments, function_name
from baton_router.constraints.requested import Constraints
from baton_router.intake.body import Unsupported, convert
from baton_router.intake.messages import Images, MessageBuilder, Part, content_of, texts_of
from baton_router.intake.request import MaxTokens, NumLogprobs, ParsedRequest
from baton_shared.errors import RequestError

# The items that OpenAI's hosted tools leave in a history. Baton ignores those tools, so it ignores these items too.
_HOSTED_ITEMS = frozenset(
    {"web_search_call", "file_search_call", "code_interpreter_call", "image_generation_call", "mcp_list_tools"}
)


class _ServerState(Unsupported):
    advice = "Send the conversation as input, or use previous_response_id"


class Item(Struct):
    """An input or output item of any type. A client that sends an output item back may omit its id and status."""

    type: str = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | list[Part] | None = None
    summary: list[Part] | None = None
    call_id: str | None = None
    name: str = ""
    namespace: str | None = None
    arguments: Any = None
    input: str = ""
    output: str | list[Part] | None = None
    tools: list[dict[str, Any]] | None = None


class _Reasoning(Struct):
    effort: Effort | None = None


class _Text(Struct):
    format: SchemaFormat | None = None


class _Named(Struct):
    type: Literal["function", "custom"]
    name: Name
    namespace: Name | None = None


class _Allowed(Struct):
    mode: Literal["auto", "required"]
    tools: list[_Named]


class ResponsesBody(Body, kw_only=True):
    input: str | list[Item] = []  # noqa: RUF012
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool | None = None
    max_output_tokens: MaxTokens | None = None
    include: list[str] | None = None
    top_logprobs: NumLogprobs | None = None
    reasoning: _Reasoning | None = None
    metadata: Annotated[dict[str, str], Meta(max_length=16)] | None = None
    parallel_tool_calls: bool | None = None

    # Untyped, since the reply repeats them.
    tools: list[dict[str, Any]] | None = None
    tool_choice: Literal["auto", "none", "required"] | dict[str, Any] | None = None
    text: dict[str, Any] | None = None

    truncation: Literal["auto", "disabled"] | None = None
    background: Unsupported | None = None
    conversation_id: _ServerState | None = field(default=None, name="conversation")
    prompt: _ServerState | None = None


class AdaptedRequest(Struct):
    """The parsed request, with what the reply needs in order to name tool calls and to store the conversation."""

    request: ParsedRequest
    tool_set: ToolSet
    history: list[dict[str, Any]]  # what a later response continues: all messages but the instructions


def adapt(body: ResponsesBody, earlier: Sequence[dict[str, Any]], images: Images) -> AdaptedRequest:
    items = [Item(role="user", content=body.input)] if isinstance(body.input, str) else body.input
    history = extend(earlier, items, images)
    instructions = [{"role": "system", "content": body.instructions}] if body.instructions else []
    if not history and not instructions:
        raise RequestError("input is missing or empty. Send a string or a list of items.", param="input")
    tool_set = ToolSet()
    tool_set.offer(body.tools or [], "tools")
    for index, item in enumerate(items):
        if item.type == "additional_tools":
            tool_set.offer(item.tools or [], f"input[{index}].tools")
    injected = effort_controls(body.reasoning.effort if body.reasoning else None)
    with_logprobs = body.top_logprobs or "message.output_text.logprobs" in (body.include or ())
    request = ParsedRequest(
        source=body.conversation(instructions + history, tool_set.functions, injected),
        options=body,
        max_tokens=body.max_output_tokens,
        constraints=_constraints(body),
        num_logprobs=body.top_logprobs or 0 if with_logprobs else None,
    )
    return AdaptedRequest(request, tool_set, history)


def extend(earlier: Sequence[dict[str, Any]], items: Sequence[Item], images: Images) -> list[dict[str, Any]]:
    """Return the `earlier` messages, followed by the messages that `items` stand for."""
    builder = MessageBuilder(earlier)
    for index, item in enumerate(items):
        _add_item(builder, item, f"input[{index}]", images)
    return builder.messages()


def _add_item(builder: MessageBuilder, item: Item, param: str, images: Images) -> None:
    match item.type:
        case "message":
            if item.role is None or item.content is None:
                param += ".role" if item.role is None else ".content"
                raise RequestError(f"{param} is missing.", param=param)
            if item.role == "assistant":
                for text in texts_of(item.content, f"{param}.content", images):
                    builder.add_text(text)
            else:
                builder.add_message(item.role, content_of(item.content, f"{param}.content", images))
        case "reasoning":
            for text in texts_of(item.content or item.summary or [], f"{param}.content", images):
                builder.add_reasoning(text)
        case "function_call" | "custom_tool_call":
            arguments = item.arguments if item.type == "function_call" else custom_arguments(item.input)
            builder.add_tool_call(item.call_id or "", function_name(item.name, item.namespace), arguments)
        case "function_call_output" | "custom_tool_call_output":
            builder.add_tool_result(item.call_id or "", content_of(item.output or "", f"{param}.output", images))
        case "additional_tools":
            pass  # templates take all tools in one place
        case "item_reference":
            raise RequestError(f"{param} refers to an item. Send the item, or use previous_response_id.", param=param)
        case kind if kind not in _HOSTED_ITEMS:
            raise RequestError(f"{param} has the type {kind[:64]!r}, which Baton cannot read.", param=f"{param}.type")


def _constraints(body: ResponsesBody) -> Constraints:
    form = convert(body.text, _Text, "text").format if body.text else None
    choice = body.tool_choice or "auto"
    names = None
    if isinstance(choice, dict):
        if choice.get("type") == "allowed_tools":
            allowed = convert(choice, _Allowed, "tool_choice")
        else:
            allowed = _Allowed("required", [convert(choice, _Named, "tool_choice")])
        choice, names = allowed.mode, frozenset(function_name(tool.name, tool.namespace) for tool in allowed.tools)
    return Constraints(
        tool_choice=choice,
        tool_names=names,
        parallel_calls=body.parallel_tool_calls is not False,
        schema=form.answer_schema("text.format") if form else None,
    )
