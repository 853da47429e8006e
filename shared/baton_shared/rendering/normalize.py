"""Turns Chat Completions' messages into the shape that one template expects, without dropping any text."""

import hashlib
import json
from collections.abc import Callable
from itertools import groupby, pairwise, takewhile

import msgspec

from baton_shared.rendering.templates.dialect import CallStyle, Dialect, Message, as_parts
from baton_shared.rendering.tool_rounds import arrange_rounds
from baton_shared.rendering.turns import Call, Turn, arguments_object, read_turns

_INSTRUCTING = ("system", "developer")
_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")  # each is read by some template
# The text of a turn that a template insists on, where the chat has none.
_USER_FILLER = "Continue."
_BLANK = " "


def normalize(
    messages: list[Message], dialect: Dialect, mark_reasoning: Callable[[str], str], *, is_prefill: bool = False
) -> list[Message]:
    """Return new messages in the template's dialect. `mark_reasoning` is applied to all that the assistant wrote.

    `is_prefill` says that the model will continue the last message.
    """
    turns = arrange_rounds(read_turns(messages), dialect)
    turns = _place_instructions(turns, dialect)
    if dialect.needs_user or dialect.needs_user_first:
        turns = _add_missing_user(turns, dialect)
    if dialect.needs_answer_to_calls:
        turns = _answer_calls(turns)
    if dialect.must_alternate:
        turns = _merge_repeats(turns)
    if dialect.needs_user_last_for_system:
        turns = _system_into_last_user(turns)
    if dialect.call_style and dialect.call_style.null_content:
        turns = [part for turn in turns for part in _text_then_calls(turn)]
    if dialect.needs_text:
        for turn in turns[:-1] if is_prefill else turns:
            if turn.role in dialect.needs_text and not turn.tool_calls and not any(turn.texts):
                turn.content = _BLANK
    return [_write(turn, dialect, mark_reasoning) for turn in turns]


def _merged(turns: list[Turn], into: Turn) -> Turn:
    if len(turns) == 1 and turns[0] is into:
        return into
    return msgspec.structs.replace(into, content="\n\n".join(filter(None, (turn.text for turn in turns))))


def _place_instructions(turns: list[Turn], dialect: Dialect) -> list[Turn]:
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


def _fold_instructions(turns: list[Turn]) -> list[Turn]:
    """Merge system and developer messages into other turns, for a template that cannot print them where they are.

    Each goes into the user or tool turn just before it. Failing that, it goes into the one just after it, or else
    becomes a user turn. A turn that the model has already answered never changes, so the next request's prompt still
    starts with this request's prompt.
    """
    groups: list[list[Turn]] = []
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
        _merged(group, into=next((turn for turn in group if turn.role not in _INSTRUCTING), Turn("user")))
        for group in groups
    ]


def _add_missing_user(turns: list[Turn], dialect: Dialect) -> list[Turn]:
    """Add the user turn that a template insists on, if a compacted chat lacks it."""
    start = next((index for index, turn in enumerate(turns) if turn.role not in _INSTRUCTING), len(turns))
    candidates = turns[start : start + 1] if dialect.needs_user_first else turns
    if any(turn.role == "user" for turn in candidates):
        return turns
    return [*turns[:start], Turn("user", _USER_FILLER), *turns[start:]]


def _answer_calls(turns: list[Turn]) -> list[Turn]:
    """Add the assistant's turn that a template insists on between tool use and a user turn."""
    completed = turns[:1]
    for previous, turn in pairwise(turns):
        if turn.role == "user" and (previous.role == "tool" or previous.tool_calls):
            completed.append(Turn("assistant"))
        completed.append(turn)
    return completed


def _merge_repeats(turns: list[Turn]) -> list[Turn]:
    """Merge consecutive turns of the same role, for a template that needs the roles to alternate."""
    merged = []
    for role, group in groupby(turns, lambda turn: turn.role):
        repeats = list(group)
        if len(repeats) > 1 and role in ("user", "assistant") and not any(turn.tool_calls for turn in repeats[:-1]):
            reasoning = "\n\n".join(filter(None, (turn.reasoning for turn in repeats)))
            repeats = [msgspec.structs.replace(_merged(repeats, repeats[-1]), reasoning=reasoning)]
        merged += repeats
    return merged


def _system_into_last_user(turns: list[Turn]) -> list[Turn]:
    """Keep the system message of a chat that goes on past its last user turn, where the template would print it."""
    users = [index for index, turn in enumerate(turns) if turn.role == "user"]
    if turns[0].role != "system" or not users or turns[-1].role == "user":
        return turns
    last = users[-1]
    return [*turns[1:last], _merged([turns[0], turns[last]], turns[last]), *turns[last + 1 :]]


def _text_then_calls(turn: Turn) -> list[Turn]:
    """Split a turn that has both text and tool calls, for a template that prints only one of the two."""
    if not (turn.tool_calls and turn.text):
        return [turn]
    return [msgspec.structs.replace(turn, tool_calls=None), Turn("assistant", tool_calls=turn.tool_calls)]


def _write(turn: Turn, dialect: Dialect, mark_reasoning: Callable[[str], str]) -> Message:
    message: Message = {"role": turn.role}
    texts = turn.texts
    if turn.name is not None:
        message["name"] = turn.name
    if turn.role == "assistant":
        texts = [mark_reasoning(text) for text in texts]
        if turn.reasoning:
            reasoning = mark_reasoning(turn.reasoning)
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


def _write_call(call: Call, style: CallStyle, dialect: Dialect) -> Message:
    arguments = call.function.arguments
    if style.arguments == "object":
        arguments = arguments_object(arguments)
    elif not isinstance(arguments, str) or not arguments.strip():
        arguments = json.dumps(arguments_object(arguments), ensure_ascii=False)
    identity = {} if call.id is None else {"id": _write_id(call.id, dialect)}
    return identity | {"type": "function", "function": {"name": call.function.name, "arguments": arguments}}


def _write_id(call_id: str, dialect: Dialect) -> str:
    if not dialect.needs_short_ids or (len(call_id) == 9 and call_id.isalnum()):
        return call_id
    return hashlib.sha256(call_id.encode()).hexdigest()[:9]
