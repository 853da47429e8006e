"""Learns the call syntax of a template of no known family, from how the template prints calls.

The template prints made-up calls, and the syntax is what stands between their names, keys and values. It is used only
if it then reads back other calls, whose values are hard to quote.
"""

import json
import re
from contextlib import suppress
from itertools import takewhile
from typing import Any

from msgspec.structs import replace

from baton_router.families.known import KEYWORD_ARGUMENTS, TAG_KEY, UNKNOWN, detect_family
from baton_router.families.syntax import CallSyntax, PairSyntax
from baton_router.output.calls.reader import CallReader
from baton_router.output.events import Arguments, CallStart
from baton_shared.rendering.templates.sandbox import SANDBOX

_Call = tuple[str, dict[str, Any]]

_NAME, _ANSWER, _ID = "probe_tool", "probe answer", "probe000"
_KEY, _STRING, _OTHER_KEY, _NUMBER = "probe_a", "probe_text", "probe_b", 7319
_HARD_STRING = 'probe "it\'s" <b> & \\d\né, end'
_SIMPLE_CALL = (_NAME, {_KEY: _STRING, _OTHER_KEY: _NUMBER})
_HARD_CALLS: list[_Call] = [(_NAME, {_KEY: _HARD_STRING, "probe_c": [1.5, True, None, {"k": "v"}]}), ("probe_idle", {})]
_TYPES = {_KEY: "string", _OTHER_KEY: "integer", "probe_c": "array"}
_PROPERTIES = {key: {"type": kind, "description": "A value."} for key, kind in _TYPES.items()}
_TOOLS = {
    name: {"name": name, "description": "A tool.", "parameters": {"type": "object", "properties": _PROPERTIES}}
    for name, _ in _HARD_CALLS
}

_TAG = r"<[^<>\s]+>|\[/?[A-Z_]+\]"
_UNIT = re.compile(rf"{_TAG}|\w+|.", re.DOTALL)  # texts are compared in these units, so that no tag is cut in two
_PRINTED_ID = re.compile(rf"{_ID}\d")
_MIN_MARKER_LENGTH = 4  # anything shorter would be too common in an answer


def learn_call_syntax(template_source: str) -> CallSyntax | None:
    """The syntax in which the template prints calls, or None if it prints none or they cannot be read back."""
    if "tool_calls" not in template_source:
        return None
    for takes_json_text in (False, True):
        with suppress(ValueError):
            printer = _Printer(template_source, takes_json_text=takes_json_text)
            syntax = _syntax(printer)
            calls = _HARD_CALLS[:1] if syntax.between is None else _HARD_CALLS
            if _read(syntax, printer.reply(calls)) == calls:
                return syntax
    return None


class _Printer:
    """Has a template print an assistant's turn. It raises `ValueError` where the template fails."""

    def __init__(self, source: str, *, takes_json_text: bool) -> None:
        self._template = SANDBOX.from_string(source)
        self._reasoning = detect_family(source).reasoning
        self._takes_json_text = takes_json_text
        self._before, self._after = self._print({"content": _ANSWER}).split(_ANSWER)

    def reply(self, calls: list[_Call]) -> str:
        """What a model would write to make these calls: the turn, less what it shares with a plain answer."""
        tool_calls = [
            {"id": f"{_ID}{index}", "type": "function", "function": {"name": name, "arguments": self._spelled(values)}}
            for index, (name, values) in enumerate(calls)
        ]
        text = self._print({"content": "", "tool_calls": tool_calls})
        text = text.removeprefix(_common_start(text, self._before))
        text = (text.rpartition(self._reasoning.close)[2] if self._reasoning else text).strip()
        turn_end = _common_end(text, self._after.strip())
        if self._after.strip() and not turn_end:
            turn_end = "".join(_UNIT.findall(text)[-1:])  # a turn with calls has its own end-of-turn token
        return text.removesuffix(turn_end).strip()

    def _spelled(self, arguments: dict[str, Any]) -> object:
        return json.dumps(arguments) if self._takes_json_text else arguments

    def _print(self, turn: dict[str, Any]) -> str:
        try:
            return self._template.render(
                messages=[{"role": "user", "content": "Go."}, {"role": "assistant", **turn}],
                tools=[{"type": "function", "function": tool} for tool in _TOOLS.values()],
                add_generation_prompt=False,
                bos_token="<s>",
                eos_token="</s>",
                strftime_now=lambda _: "",
            )
        except Exception as error:  # a template is a program, and can fail in any way
            raise ValueError("the template fails") from error


def _syntax(printer: _Printer) -> CallSyntax:
    def simple_calls(count: int) -> str:
        return _PRINTED_ID.sub("ANY_ID", printer.reply([_SIMPLE_CALL] * count))

    begin, rest = simple_calls(1).split(_NAME)
    start, stop, pairs = _find_arguments(rest, printer)
    middle, end = rest[:start], rest[stop:]
    if begin.startswith("{"):
        key = "parameters" if '"parameters"' in middle else "arguments"
        return replace(UNKNOWN, name="learnt", bare=key)

    between = None
    with suppress(ValueError):  # some templates refuse a second call, or leave it out
        _, first, _ = simple_calls(2).split(_NAME)
        between = first[stop:]

    marker = re.match(rf"{_TAG}|\S*", begin)
    if marker is None or len(marker[0]) < _MIN_MARKER_LENGTH:
        raise ValueError("no marker opens the calls")
    head, is_tag = _as_head(f"{begin}NAME{middle}"), bool(re.fullmatch(_TAG, marker[0]))
    tails = tuple(unit for unit in _UNIT.findall(end) if not unit.isspace())
    if "ANY_ID" in end:
        raise ValueError("an id follows the arguments")
    close = tails[-1] if tails and re.fullmatch(_TAG, tails[-1]) else None
    is_python = pairs is KEYWORD_ARGUMENTS
    return CallSyntax(
        name="learnt",
        signs=(),
        opens=(marker[0],),
        close=close,
        # A marker that is not a tag may well be ordinary text, so then only an offered tool's name makes a call.
        heads=(head,) if is_tag else (),
        slips=() if is_tag else (head,),
        next_heads=() if between is None else (_as_head(f"{between}NAME{middle}"),),
        closers=tails[:-1] if close else tails,
        begin=begin,
        forms=(f"NAME{middle}{'(ARGUMENTS)' if is_python else 'ARGUMENTS'}",),
        between=between,
        end=end,
        pairs=pairs,
    )


def _as_head(text: str) -> str:
    """Allow any whitespace around tags and JSON's punctuation."""
    return re.sub(rf"{_TAG}|[{{:,]", r" \g<0> ", text)


def _find_arguments(text: str, printer: _Printer) -> tuple[int, int, PairSyntax | None]:
    """Where the simple call's arguments start and stop in the text that follows its name, and their syntax."""
    if found := re.search(rf'\{{\s*"{_KEY}":\s*"{_STRING}",\s*"{_OTHER_KEY}":\s*{_NUMBER}\s*\}}', text):
        return *found.span(), None
    if found := re.search(rf"""\({_KEY}=["']{_STRING}["'], ?{_OTHER_KEY}={_NUMBER}\)""", text):
        return *found.span(), KEYWORD_ARGUMENTS

    # In tags, the text between the first value and the second key ends one argument and starts the next.
    found = re.fullmatch(rf"(.*){_KEY}(.+){_STRING}(.+){_OTHER_KEY}(?:\2){_NUMBER}(.*)", text, re.DOTALL)
    if found is None:
        raise ValueError("the arguments are in no known notation")
    lead, key_end, joint, rest = found.groups()
    key_start = _common_end(lead, joint).lstrip()
    value_end = _common_start(joint.removesuffix(key_start), rest)
    if not key_start or not value_end.strip() or value_end + key_start != joint:
        raise ValueError("the arguments are not in tags")

    hard = printer.reply([(_NAME, {_KEY: _HARD_STRING})]).partition(_KEY + key_end)[2].partition(value_end)[0]
    opening, closing = hard.split(_HARD_STRING)
    pairs = PairSyntax(
        key=f"{key_start}KEY{key_end}",
        key_pattern=TAG_KEY,
        value=f"VALUE{value_end}",
        string=f"VALUE{value_end}",
        verbatim=(opening, closing) if opening and closing else None,
    )
    return len(lead) - len(key_start), found.start(4) + len(value_end), pairs


def _read(syntax: CallSyntax, reply: str) -> list[_Call] | None:
    reader = CallReader(syntax, _TOOLS)
    calls: list[tuple[str, list[str]]] = []
    for event in reader.feed(reply) + ([] if reader.is_done else reader.end()):
        if isinstance(event, CallStart):
            calls.append((event.name, []))
        elif isinstance(event, Arguments):
            calls[-1][1].append(event.text)
    return None if reader.scanner.unread else [(name, json.loads("".join(pieces))) for name, pieces in calls]


def _common_start(left: str, right: str) -> str:
    return "".join(_shared(_UNIT.findall(left), _UNIT.findall(right)))


def _common_end(left: str, right: str) -> str:
    return "".join(reversed(_shared(_UNIT.findall(left)[::-1], _UNIT.findall(right)[::-1])))


def _shared(left: list[str], right: list[str]) -> list[str]:
    return [unit for unit, _ in takewhile(lambda pair: pair[0] == pair[1], zip(left, right, strict=False))]
