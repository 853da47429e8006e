"""Converts the system prompt and the messages of a Messages body to the renderer's messages."""

from typing import Any, Literal

from msgspec import Struct

from baton_router.apis.fields import Effort
from baton_router.intake.body import Unsupported, convert
from baton_router.intake.messages import Images, MessageBuilder, Part, as_content, as_json, text_of
from baton_shared.errors import RequestError

# Claude Code begins its system prompt with this line. It changes with every request, which would defeat the cache.
_BILLING_HEADER = "x-anthropic-billing-header:"
_ERROR_PREFIX = "Error: "  # chat templates have no flag for a call that failed
# Only Anthropic can read the first. The others are its own records of a turn, and not something that the model wrote.
_UNREAD_BLOCKS = frozenset({"redacted_thinking", "fallback", "mcp_tool_listing"})


class _Source(Struct):
    type: str
    data: str | None = None
    content: Any = None


class Block(Part):
    """A content block of any type."""

    thinking: str = ""
    id: str = ""
    name: str = ""
    input: Any = None
    tool_use_id: str = ""
    tool_name: str = ""
    is_error: bool | None = None
    status: Literal["completed", "failed"] | None = None
    title: str | None = None
    context: str | None = None
    source: _Source | str | None = None
    content: Any = None  # its shape depends on the type
    tool_changes: Unsupported | None = None


class _OutputConfig(Struct):
    effort: Effort | None = None


class Message(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[Block] | None = None
    clear_at: Literal["next_user_message", "never"] | None = None
    output_config: _OutputConfig | None = None


def messages_of(system: str | list[Block], messages: list[Message], images: Images) -> list[dict[str, Any]]:
    builder = MessageBuilder()
    last_user_index = max((index for index, message in enumerate(messages) if message.role == "user"), default=-1)
    for index, message in enumerate(messages):
        param = f"messages[{index}].content"
        if message.content is None:
            if message.role != "system" or message.output_config is None:
                raise RequestError(f"{param} is missing.", param=param)
        elif message.clear_at == "next_user_message" and index < last_user_index:
            continue
        elif message.role == "assistant":
            _add_assistant(builder, message.content, param, images)
        else:
            _add_user(builder, message.role, message.content, param, images)
    texts = _without_billing_header(_texts_of(system or [], "system", images))
    return ([{"role": "system", "content": as_content(texts)}] if texts else []) + builder.messages()


def _without_billing_header(texts: list[str]) -> list[str]:
    if texts and texts[0].startswith(_BILLING_HEADER):
        rest = texts[0].partition("\n")[2]
        return [rest, *texts[1:]] if rest.strip() else texts[1:]
    return texts


def _add_assistant(builder: MessageBuilder, content: str | list[Block], within: str, images: Images) -> None:
    """Add an assistant's turn. A history from Anthropic may hold the calls and results of the tools that it ran."""
    if isinstance(content, str):
        builder.add_text(content)
        return
    for index, block in enumerate(content):
        param = f"{within}[{index}]"
        if block.type in ("tool_use", "server_tool_use", "mcp_tool_use"):
            builder.add_tool_call(block.id, block.name, block.input)
        elif block.type.endswith("_tool_result"):
            _add_result(builder, block, param, images)
        elif block.type == "thinking":
            builder.add_reasoning(block.thinking)
        elif block.type == "compaction":
            _compact(builder, block, param)
        elif block.type not in _UNREAD_BLOCKS:
            builder.add_text(_text_of(block, param, images))


def _add_user(builder: MessageBuilder, role: str, content: str | list[Block], within: str, images: Images) -> None:
    """Add a user's message. Its tool results come first, as separate messages, because they must follow the calls."""
    if isinstance(content, str):
        builder.add_message(role, content)
        return
    texts = []
    for index, block in enumerate(content):
        param = f"{within}[{index}]"
        if block.type.endswith("tool_result"):
            _add_result(builder, block, param, images)
        elif block.type == "compaction":
            _compact(builder, block, param)
        else:
            texts.append(_text_of(block, param, images))
    if texts or not content:
        builder.add_message(role, as_content(texts))


def _add_result(builder: MessageBuilder, block: Block, param: str, images: Images) -> None:
    if block.type in ("tool_result", "mcp_tool_result"):
        texts = _texts_of(_blocks_in(block.content, f"{param}.content"), f"{param}.content", images)
    else:
        texts = [as_json(_without_encrypted(block.content))]
    if block.is_error or block.status == "failed":
        texts[:1] = [_ERROR_PREFIX + "".join(texts[:1])]
    builder.add_tool_result(block.tool_use_id, as_content(texts))


def _compact(builder: MessageBuilder, block: Block, param: str) -> None:
    """Replace the conversation so far by the block's summary. A block with none stands for a compaction that failed."""
    if block.content:
        builder.clear()
        builder.add_message("user", convert(block.content, str, f"{param}.content"))


def _texts_of(content: str | list[Block], within: str, images: Images) -> list[str]:
    if isinstance(content, str):
        return [content]
    return [_text_of(block, f"{within}[{index}]", images) for index, block in enumerate(content)]


def _text_of(block: Block, param: str, images: Images) -> str:
    source = block.source
    match block.type:
        case "tool_reference":  # a tool search's result; the tool itself is already in the prompt
            return f"The tool {block.tool_name} can now be called."
        case "search_result" if isinstance(source, str):
            about, content, within = f"Source: {source}", block.content, f"{param}.content"
        case "document" if isinstance(source, _Source) and source.type in ("text", "content"):
            about, content, within = block.context or "", source.data or source.content, f"{param}.source.content"
        case _:
            return text_of(block, param, images)
    return "\n\n".join(filter(None, (block.title, about, *_texts_of(_blocks_in(content, within), within, images))))


def _blocks_in(content: object, param: str) -> str | list[Block]:
    return content if isinstance(content, str) else convert(content or [], list[Block], param)


def _without_encrypted(value: object) -> object:
    """A result of one of Anthropic's own tools, without the fields that only Anthropic can read."""
    if isinstance(value, list):
        return [_without_encrypted(each) for each in value]
    if isinstance(value, dict):
        return {key: _without_encrypted(each) for key, each in value.items() if not key.startswith("encrypted_")}
    return value
