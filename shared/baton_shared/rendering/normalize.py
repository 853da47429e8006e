"""Turns Chat Completions' messages into the shape that one template expects, without dropping any text."""

import hashlib
import json
from collections.abc import Callable
from itertools import groupby, takewhile
from typing import Any, Literal

import msgspec
from msgspec import Struct

from baton_shared.errors import RequestError
from baton_shared.rendering.templates.dialect import CallStyle, Dialect, Message, as_parts

MAX_MESSAGES = 100_000

_INSTRUCTING = ("system", "developer")
_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")  # each is read by some template


class _Part(Struct):
    type: Literal["text"]
    text: str


class _Function(Struct):
    name: str
    arguments: Any = None


class _Call(Struct):
    function: _Function
    id: str | None = None


class _Turn(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_Part] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None

    @property
    def texts(self) -> list[str]:
        return [part.text for part in self.content] if isinstance(self.content, list) else [self.content or ""]

    @property
    def text(self) -> str:
        return "\n".join(self.texts)


def normalize(messages: list[Message], dialect: Dialect, mark_reasoning: Callable[[str], str]) -> list[Message]:
    """Return new messages in the template's dialect. `mark_reasoning` is applied to all that the assistant wrote."""
    if not 1 <= len(messages) <= MAX_MESSAGES:
        raise RequestError(f"There are {len(messages)} messages. Send from 1 to {MAX_MESSAGES}.", param="messages")
    try:
        turns = msgspec.convert(messages, list[_Turn])
    except msgspec.ValidationError as error:
        raise RequestError(f"A message is not valid: {str(error)[-300:]}.", param="messages") from None
    turns = _place_instructions(turns, dialect)
    if dialect.must_alternate:
        turns = _merge_repeats(turns)
    if dialect.call_style and dialect.call_style.null_content:
        turns = [part for turn in turns for part in _text_then_calls(turn)]
    return [_write(turn, dialect, mark_reasoning) for turn in turns]


def _merged(turns: list[_Turn], into: _Turn) -> _Turn:
    if len(turns) == 1 and turns[0] is into:
        return into
    return msgspec.structs.replace(into, content="\n\n".join(filter(None, (turn.text for turn in turns))))


def _place_instructions(turns: list[_Turn], dialect: Dialect) -> list[_Turn]:
    """Merge, rename or move system and developer messages, so that the template prints all of them."""
    leading = list(takewhile(lambda turn: turn.role in _INSTRUCTING, turns))
    rest = turns[len(leading) :]
    if not dialect.takes_developer:
        if len(leading) > 1 and (not dialect.takes_late_system or any(turn.role == "developer" for turn in leading)):
            leading = [_merged(leading, leading[0])]
        for turn in (*leading, *rest):
            if turn.role == "developer":
                turn.role = "system"
    if not dialect.takes_system:
        return _fold_instructions(leading + rest)
    return leading + (rest if dialect.takes_late_system else _fold_instructions(rest))


def _fold_instructions(turns: list[_Turn]) -> list[_Turn]:
    """Merge system and developer messages into other turns, for a template that cannot print them where they are.

    Each goes into the user or tool turn just before it. Failing that, it goes into the one just after it, or else
    becomes a user turn. A turn that the model has already answered never changes, so the next request's prompt still
    starts with this request's prompt.
    """
    groups: list[list[_Turn]] = []
    host_role = "assistant"  # the role of the last group; "system" while it holds only instructions
    for turn in turns:
        if turn.role in _INSTRUCTING:
            joins = host_role != "assistant"
            host_role = host_role if joins else "system"
        else:
            joins = host_role == "system" and turn.role != "assistant"
            host_role = turn.role
        if joins:
            groups[-1].append(turn)
        else:
            groups.append([turn])
    return [
        _merged(group, into=next((turn for turn in group if turn.role not in _INSTRUCTING), _Turn("user")))
        for group in groups
    ]


def _merge_repeats(turns: list[_Turn]) -> list[_Turn]:
    """Merge consecutive turns of the same role, for a template that needs the roles to alternate."""
    merged = []
    for role, group in groupby(turns, lambda turn: turn.role):
        repeats = list(group)
        *earlier, last = repeats
        only_text = not any(turn.tool_calls or turn.reasoning_content or turn.reasoning for turn in earlier)
        merged += [_merged(repeats, last)] if role in ("user", "assistant") and only_text else repeats
    return merged


def _text_then_calls(turn: _Turn) -> list[_Turn]:
    """Split a turn that has both text and tool calls, for a template that prints only one of the two."""
    if not (turn.tool_calls and turn.text):
        return [turn]
    return [msgspec.structs.replace(turn, tool_calls=None), _Turn("assistant", tool_calls=turn.tool_calls)]


def _write(turn: _Turn, dialect: Dialect, mark_reasoning: Callable[[str], str]) -> Message:
    message: Message = {"role": turn.role}
    texts = turn.texts
    if turn.name is not None:
        message["name"] = turn.name
    if turn.role == "assistant":
        texts = [mark_reasoning(text) for text in texts]
        if reasoning := turn.reasoning_content or turn.reasoning:
            reasoning = mark_reasoning(reasoning)
            if turn.tool_calls and dialect.needs_one_thought:
                reasoning, texts = "\n\n".join(filter(None, (reasoning, *texts))), [""]
            message.update(dict.fromkeys(_REASONING_FIELDS, reasoning))
    if turn.role in dialect.takes_parts and len(texts) > 1:
        message["content"] = as_parts(texts)
    else:
        text = "\n".join(texts)
        message["content"] = as_parts([text]) if turn.role in dialect.needs_parts else text
    if turn.role == "assistant" and turn.tool_calls:
        style = dialect.call_style or CallStyle()
        message["tool_calls"] = [_write_call(call, style, dialect) for call in turn.tool_calls]
        if style.null_content:
            message["content"] = None
    if turn.role == "tool" and turn.tool_call_id is not None:
        message["tool_call_id"] = _write_id(turn.tool_call_id, dialect)
    return message


def _write_call(call: _Call, style: CallStyle, dialect: Dialect) -> Message:
    arguments = call.function.arguments
    if style.arguments == "object":
        arguments = _as_object(arguments)
    elif not isinstance(arguments, str) or not arguments.strip():
        arguments = json.dumps(_as_object(arguments), ensure_ascii=False)
    identity = {} if call.id is None else {"id": _write_id(call.id, dialect)}
    return identity | {"type": "function", "function": {"name": call.function.name, "arguments": arguments}}


def _as_object(arguments: Any) -> dict[str, Any]:
    """A tool call's arguments as an object.

    Models do write malformed calls, and clients send them back. Anything that is not an object is therefore kept, under
    the key "arguments".
    """
    if isinstance(arguments, str):
        try:
            arguments = msgspec.json.decode(arguments.strip() or "{}")
        except (msgspec.DecodeError, RecursionError):
            return {"arguments": arguments}
    if arguments is None:
        return {}
    return arguments if isinstance(arguments, dict) else {"arguments": arguments}


def _write_id(call_id: str, dialect: Dialect) -> str:
    if not dialect.needs_short_ids or (len(call_id) == 9 and call_id.isalnum()):
        return call_id
    return hashlib.sha256(call_id.encode()).hexdigest()[:9]
