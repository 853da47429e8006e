"""Converts the items of the Responses API to the renderer's messages."""

from collections.abc import Sequence
from typing import Any, Literal

from msgspec import Struct

from baton_router.apis.responses.tools import function_name
from baton_router.intake.body import convert
from baton_router.intake.messages import (
    Content,
    Images,
    MessageBuilder,
    Part,
    as_json,
    content_of,
    custom_arguments,
    texts_of,
)
from baton_shared.errors import RequestError

MAX_REFERENCES = 10_000

# The items that OpenAI's hosted tools leave in a history. The assistant's next message says what came of them.
_HOSTED_ITEMS = frozenset(
    {"web_search_call", "file_search_call", "code_interpreter_call", "image_generation_call", "mcp_list_tools"}
)
# These give tools to the model or look for some. Templates take all tools in one place.
_TOOL_ITEMS = frozenset({"additional_tools", "tool_search_call", "tool_search_output"})


class Item(Struct, omit_defaults=True):
    """An input or output item of any type. A client that sends an output item back may omit its id and status."""

    type: str | None = None  # a message or a reference may leave it out
    id: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | list[Part] | None = None
    summary: list[Part] | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: Any = None
    input: str | None = None
    action: Any = None  # what a shell is to run
    operation: Any = None  # what a patch is to change
    output: Any = None  # its shape depends on the type
    error: Any = None
    status: str | None = None
    tools: list[dict[str, Any]] | None = None

    def is_reference(self) -> bool:
        return self.type == "item_reference" or (self.type is None and self.role is None and self.id is not None)


def references_in(items: Sequence[Item]) -> dict[int, str]:
    """The id that each reference names, by the reference's index."""
    references = {index: item.id or "" for index, item in enumerate(items) if item.is_reference()}
    if len(references) > MAX_REFERENCES:
        raise RequestError(f"input refers to more than {MAX_REFERENCES} items. Send fewer.", param="input")
    return references


def extend(earlier: Sequence[dict[str, Any]], items: Sequence[Item], images: Images) -> list[dict[str, Any]]:
    """Return the `earlier` messages, followed by the messages that `items` stand for. None may be a reference."""
    builder = MessageBuilder(earlier)
    for index, item in enumerate(items):
        _add_item(builder, item, f"input[{index}]", images)
    return builder.messages()


def _add_item(builder: MessageBuilder, item: Item, param: str, images: Images) -> None:
    call_id = item.call_id or item.id or ""
    match item.type or "message":
        case "message":
            _add_message(builder, item, param, images)
        case "reasoning":
            for text in texts_of(item.content or item.summary or [], f"{param}.content", images):
                builder.add_reasoning(text)
        case "function_call" | "custom_tool_call":
            arguments = item.arguments if item.type == "function_call" else custom_arguments(item.input or "")
            builder.add_tool_call(call_id, function_name(item.name or "", item.namespace), arguments)
        case "function_call_output" | "custom_tool_call_output" | "local_shell_call_output":
            builder.add_tool_result(call_id, _output_of(item, param, images))
        # Baton does not offer these tools, but a history that began at OpenAI may hold their calls.
        case "shell_call" | "local_shell_call" | "apply_patch_call" as kind:
            builder.add_tool_call(call_id, kind.removesuffix("_call"), item.action or item.operation)
        case "shell_call_output" | "apply_patch_call_output":
            builder.add_tool_result(call_id, as_json({"status": item.status, "output": item.output}))
        case "mcp_call":
            builder.add_tool_call(call_id, item.name or "", item.arguments)
            builder.add_tool_result(call_id, as_json(item.error) if item.error else _output_of(item, param, images))
        case kind if kind not in _HOSTED_ITEMS and kind not in _TOOL_ITEMS:
            raise RequestError(f"{param} has the type {kind[:64]!r}, which Baton cannot read.", param=f"{param}.type")


def _add_message(builder: MessageBuilder, item: Item, param: str, images: Images) -> None:
    if item.role is None or item.content is None:
        param += ".role" if item.role is None else ".content"
        raise RequestError(f"{param} is missing.", param=param)
    if item.role == "assistant":
        for text in texts_of(item.content, f"{param}.content", images):
            builder.add_text(text)
    else:
        builder.add_message(item.role, content_of(item.content, f"{param}.content", images))


def _output_of(item: Item, within: str, images: Images) -> Content:
    param, output = f"{within}.output", item.output or ""
    return output if isinstance(output, str) else content_of(convert(output, list[Part], param), param, images)
