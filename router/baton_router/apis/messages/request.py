"""Converts a Messages body to a `ParsedRequest`."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from baton_router.apis.fields import Body, Effort, Name, SchemaFormat, thinking_controls
from baton_router.constraints.requested import Constraints
from baton_router.intake.body import Unsupported, convert
from baton_router.intake.messages import (
    Images,
    MessageBuilder,
    Part,
    as_content,
    content_of,
    function_tool,
    text_of,
    texts_of,
)
from baton_router.intake.request import Conversation, MaxTokens, ParsedRequest, Stops
from baton_shared.errors import RequestError

# Claude Code begins its system prompt with this line. It changes with every request, which would defeat the cache.
_BILLING_HEADER = "x-anthropic-billing-header:"


class _Source(Struct):
    type: str
    data: str | None = None


class _Block(Part):
    """A content block of any type."""

    thinking: str = ""
    id: str = ""
    name: str = ""
    input: Any = None
    tool_use_id: str = ""
    tool_name: str = ""
    title: str | None = None
    source: _Source | str | None = None
    content: Any = None  # its shape depends on the type

    def readable(self) -> str | None:
        if self.type == "document" and isinstance(self.source, _Source) and self.source.type == "text":
            return "\n\n".join(filter(None, (self.title, self.source.data)))
        if self.type == "tool_reference":  # a tool search's result; the tool itself is already in the prompt
            return f"The tool {self.tool_name} can now be called."
        return super().readable()


class _Message(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[_Block]


class _Tool(Struct):
    name: Name
    type: str | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool | None = None


class _ToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: Name | None = None
    disable_parallel_tool_use: bool | None = None


class _Thinking(Struct):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]


class _OutputConfig(Struct):
    effort: Effort | None = None
    format: SchemaFormat | None = None


class _Edit(Struct):
    type: str
    keep: Any = None

    def keeps_all_thinking(self) -> bool:
        return self.type.startswith("clear_thinking") and self.keep in ("all", {"type": "all"})


class _ContextManagement(Struct):
    edits: list[_Edit] | None = None


class CountBody(Body, kw_only=True):
    """The body of /v1/messages/count_tokens: the fields of a Messages body that the prompt depends on."""

    messages: Annotated[list[_Message], Meta(min_length=1)]
    system: str | list[_Block] | None = None
    tools: list[_Tool] | None = None
    thinking: _Thinking | None = None
    output_config: _OutputConfig | None = None
    context_management: _ContextManagement | None = None
    container: Unsupported | None = None
    mcp_servers: Unsupported | None = None


class MessagesBody(CountBody, kw_only=True):
    max_tokens: MaxTokens
    stop_sequences: Stops | None = None
    tool_choice: _ToolChoice | None = None
    output_format: SchemaFormat | None = None  # the older spelling of output_config.format


def adapt(body: MessagesBody, images: Images) -> ParsedRequest:
    return ParsedRequest(
        source=conversation_of(body, images),
        options=body,
        max_tokens=body.max_tokens,
        stops=body.stop_sequences or (),
        constraints=_constraints(body),
    )


def conversation_of(body: CountBody, images: Images) -> Conversation:
    builder = MessageBuilder()
    if system := _without_billing_header(texts_of(body.system or [], "system", images)):
        builder.add_message("system", as_content(system))
    for index, message in enumerate(body.messages):
        param = f"messages[{index}].content"
        if message.role == "assistant":
            _add_assistant(builder, message.content, param, images)
        else:
            _add_user(builder, message, param, images)
    tools = [_tool(tool, f"tools[{index}]") for index, tool in enumerate(body.tools or ())]
    messages = builder.messages()
    return body.conversation(messages, tools, _injected(body, messages))


def _without_billing_header(texts: list[str]) -> list[str]:
    if texts and texts[0].startswith(_BILLING_HEADER):
        rest = texts[0].partition("\n")[2]
        return [rest, *texts[1:]] if rest.strip() else texts[1:]
    return texts


def _add_assistant(builder: MessageBuilder, content: str | list[_Block], param: str, images: Images) -> None:
    if isinstance(content, str):
        builder.add_text(content)
        return
    for index, block in enumerate(content):
        if block.type == "tool_use":
            builder.add_tool_call(block.id, block.name, block.input)
        elif block.type == "thinking":
            builder.add_reasoning(block.thinking)
        elif block.type != "redacted_thinking":  # only Anthropic can read that
            builder.add_text(text_of(block, f"{param}[{index}]", images))


def _add_user(builder: MessageBuilder, message: _Message, param: str, images: Images) -> None:
    """Add a user's message. Its tool results come first, as separate messages, because they must follow the calls."""
    if isinstance(message.content, str):
        builder.add_message(message.role, message.content)
        return
    texts = []
    for index, block in enumerate(message.content):
        if block.type == "tool_result":
            where = f"{param}[{index}].content"
            content = (
                block.content if isinstance(block.content, str) else convert(block.content or [], list[_Block], where)
            )
            builder.add_tool_result(block.tool_use_id, content_of(content, where, images))
        else:
            texts.append(text_of(block, f"{param}[{index}]", images))
    if texts or not message.content:
        builder.add_message(message.role, as_content(texts))


def _tool(tool: _Tool, param: str) -> dict[str, Any]:
    if tool.type not in (None, "custom"):
        raise RequestError(
            f"{param} is one of Anthropic's own tools, which only its models know. Describe it with an input_schema.",
            param=f"{param}.type",
        )
    if tool.input_schema is None:
        raise RequestError(f"{param} needs an input_schema.", param=f"{param}.input_schema")
    return function_tool(tool.name, tool.description, tool.input_schema, tool.strict)


def _injected(body: CountBody, messages: list[dict[str, Any]]) -> dict[str, Any]:
    """The template controls that the body's other fields imply."""
    injected = thinking_controls(body.thinking.type != "disabled") if body.thinking else {}
    if body.output_config and body.output_config.effort:
        injected["reasoning_effort"] = body.output_config.effort
    if body.context_management and any(edit.keeps_all_thinking() for edit in body.context_management.edits or ()):
        injected |= {"clear_thinking": False, "drop_thinking": False}
    if messages and messages[-1]["role"] == "assistant":  # the body's last message may have added no turn
        injected["continue_final_message"] = True
    return injected


def _constraints(body: MessagesBody) -> Constraints:
    choice = body.tool_choice or _ToolChoice("auto")
    if choice.type == "tool" and not choice.name:
        raise RequestError("tool_choice needs the name of a tool.", param="tool_choice.name")
    form = (body.output_config and body.output_config.format) or body.output_format
    return Constraints(
        tool_choice="required" if choice.type == "any" or choice.type == "tool" else choice.type,
        tool_names=frozenset({choice.name}) if choice.type == "tool" and choice.name else None,
        parallel_calls=not choice.disable_parallel_tool_use,
        schema=form.answer_schema("output_config.format") if form else None,
    )
