"""Converts a Responses body to a `ParsedRequest`."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field
from msgspec.structs import replace

from baton_router.apis.answer_forms import SchemaFormat
from baton_router.apis.fields import DROP_THINKING, KEEP_THINKING, Body, Effort, Name, effort_controls
from baton_router.apis.responses.history import Item, extend
from baton_router.apis.responses.tools import ToolSet, function_name
from baton_router.constraints.requested import Constraints
from baton_router.intake.body import Unsupported, convert
from baton_router.intake.messages import Images
from baton_router.intake.request import MaxTokens, NumLogprobs, ParsedRequest
from baton_shared.errors import RequestError


class _ServerState(Unsupported):
    advice = "Send the conversation as input, or use previous_response_id"


class _Compaction(Unsupported):
    advice = "Ask the model for a summary, and send that in place of the earlier items"


class _Reasoning(Struct, omit_defaults=True):
    effort: Effort | None = None
    context: Literal["auto", "current_turn", "all_turns"] | None = None
    mode: Literal["standard"] | None = None
    experimental: Annotated[dict[str, Any], Meta(max_length=0)] | None = None

    def controls(self) -> dict[str, Any]:
        earlier_thinking = {"current_turn": DROP_THINKING, "all_turns": KEEP_THINKING}.get(self.context or "auto", {})
        return effort_controls(self.effort) | earlier_thinking


class _CacheOptions(Struct):
    prewarm: Unsupported | None = None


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
    context_management: _Compaction | None = None
    prompt_cache_options: _CacheOptions | None = None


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
        if item.type in ("additional_tools", "tool_search_output"):
            tool_set.offer(item.tools or [], f"input[{index}].tools", may_repeat=item.type == "tool_search_output")
    injected = body.reasoning.controls() if body.reasoning else {}
    form = convert(body.text, _Text, "text").format if body.text else None
    request = body.request(
        body.conversation(instructions + history, tool_set.functions, injected),
        body.max_output_tokens,
        form.constraints("text.format") if form else None,
    )
    request.constraints = _with_tool_choice(request.constraints, body)
    if body.top_logprobs or "message.output_text.logprobs" in (body.include or ()):
        request.num_logprobs = body.top_logprobs or 0
    return AdaptedRequest(request, tool_set, history)


def _with_tool_choice(constraints: Constraints, body: ResponsesBody) -> Constraints:
    choice = body.tool_choice or "auto"
    names = None
    if isinstance(choice, dict):
        if choice.get("type") == "allowed_tools":
            allowed = convert(choice, _Allowed, "tool_choice")
        else:
            allowed = _Allowed("required", [convert(choice, _Named, "tool_choice")])
        choice, names = allowed.mode, frozenset(function_name(tool.name, tool.namespace) for tool in allowed.tools)
    return replace(
        constraints, tool_choice=choice, tool_names=names, parallel_calls=body.parallel_tool_calls is not False
    )
