"""Converts a Messages body to a `ParsedRequest`."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from baton_router.apis.answer_forms import SchemaFormat
from baton_router.apis.fields import KEEP_THINKING, Body, Effort, Name
from baton_router.apis.messages.history import Block, Message, messages_of
from baton_router.constraints.requested import Constraints
from baton_router.intake.body import Unsupported
from baton_router.intake.messages import Images, as_json, check_callable, function_tool, with_notes
from baton_router.intake.request import Conversation, Count, ParsedRequest, Stops
from baton_shared.errors import RequestError


class _ServerState(Unsupported):
    advice = "Send the whole conversation"


class _Compaction(Unsupported):
    advice = "Ask the model for a summary, and send that in place of the earlier messages"


class _Tool(Struct):
    name: Name
    type: str | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    input_examples: list[dict[str, Any]] | None = None
    strict: bool | None = None
    allowed_callers: list[str] | None = None


class _ToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: Name | None = None
    disable_parallel_tool_use: bool | None = None


class _Resumption(Struct):
    type: Literal["disabled"]


class _OutputConfig(Struct):
    effort: Effort | None = None
    format: SchemaFormat | None = None
    task_budget: Unsupported | None = None


class _Edit(Struct):
    type: str
    keep: Any = None

    def keeps_all_thinking(self) -> bool:
        return self.type.startswith("clear_thinking") and self.keep in ("all", {"type": "all"})


class _ContextManagement(Struct):
    edits: list[_Edit] | None = None


class CountBody(Body, kw_only=True):
    """The body of /v1/messages/count_tokens: the fields of a Messages body that the prompt depends on."""

    messages: Annotated[list[Message], Meta(min_length=1)]
    system: str | list[Block] | None = None
    tools: list[_Tool] | None = None
    output_config: _OutputConfig | None = None
    context_management: _ContextManagement | None = None
    container: Unsupported | None = None
    mcp_servers: Unsupported | None = None
    thread: _ServerState | None = None


class MessagesBody(CountBody, kw_only=True):
    max_tokens: Count  # 0 only puts the prompt in the cache
    stop_sequences: Stops | None = None
    tool_choice: _ToolChoice | None = None
    output_format: SchemaFormat | None = None  # the older spelling of output_config.format
    compaction: _Compaction | None = None
    resumption: _Resumption | None = None


def adapt(body: MessagesBody, images: Images) -> ParsedRequest:
    form = (body.output_config and body.output_config.format) or body.output_format
    # Anthropic has no flag for it, and promises that every answer matches its schema.
    answer_form = replace(form, strict=True).constraints("output_config.format") if form else None
    request = body.request(conversation_of(body, images), body.max_tokens or 1, answer_form)
    request.stops = body.stop_sequences or ()
    request.constraints = _with_tool_choice(request.constraints, body.tool_choice or _ToolChoice("auto"))
    return request


def conversation_of(body: CountBody, images: Images) -> Conversation:
    messages = messages_of(body.system or [], body.messages, images)
    tools = [_tool(tool, f"tools[{index}]") for index, tool in enumerate(body.tools or ())]
    return body.conversation(messages, tools, _injected(body, messages))


def _tool(tool: _Tool, param: str) -> dict[str, Any]:
    if tool.type not in (None, "custom"):
        raise RequestError(
            f"{param} is one of Anthropic's own tools, which only its models know. Describe it with an input_schema.",
            param=f"{param}.type",
        )
    if tool.input_schema is None:
        raise RequestError(f"{param} needs an input_schema.", param=f"{param}.input_schema")
    check_callable(tool.allowed_callers, param)
    examples = (
        "\n".join(["Examples of its input:", *map(as_json, tool.input_examples)]) if tool.input_examples else None
    )
    return function_tool(tool.name, with_notes(tool.description, examples), tool.input_schema, tool.strict)


def _injected(body: CountBody, messages: list[dict[str, Any]]) -> dict[str, Any]:
    """The template controls that the body's other fields imply."""
    injected: dict[str, Any] = {}
    for config in (body.output_config, *(message.output_config for message in body.messages)):
        if config and config.effort:  # a system message may change it, and the latest one holds
            injected["reasoning_effort"] = config.effort
    for index, edit in enumerate((body.context_management and body.context_management.edits) or ()):
        if not edit.type.startswith(("clear_thinking", "clear_tool_uses")):
            param = f"context_management.edits[{index}].type"
            raise RequestError(f"{param}: Baton cannot make this edit. {_Compaction.advice}.", param=param)
        if edit.keeps_all_thinking():
            injected |= KEEP_THINKING
    if messages and messages[-1]["role"] == "assistant":  # the body's last message may have added no turn
        injected["continue_final_message"] = True
    return injected


def _with_tool_choice(constraints: Constraints, choice: _ToolChoice) -> Constraints:
    if choice.type == "tool" and not choice.name:
        raise RequestError("tool_choice needs the name of a tool.", param="tool_choice.name")
    return replace(
        constraints,
        tool_choice="required" if choice.type == "any" or choice.type == "tool" else choice.type,
        tool_names=frozenset({choice.name}) if choice.type == "tool" and choice.name else None,
        parallel_calls=not choice.disable_parallel_tool_use,
    )
