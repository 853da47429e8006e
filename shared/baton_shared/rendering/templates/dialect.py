"""Finds the shape in which a template wants its messages, by rendering small chats and reading what comes out."""

from collections.abc import Callable
from typing import Any, Literal

from msgspec import Struct

from baton_shared.rendering.templates.tool_dialect import ToolDialect, discover_tools

Message = dict[str, Any]
# Renders messages with a template's other variables. It returns the prompt, or "" if the template raises.
Trial = Callable[..., str]

ROLES = ("system", "developer", "user", "assistant", "tool")
EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")

_SHORT_ID = "a1b2c3d4e"
_OTHER_ID = "f5g6h7i8j"
_PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "Where."}}, "required": []}
_TOOLS = [{"type": "function", "function": {"name": "look", "description": "Looks.", "parameters": _PARAMETERS}}]


class CallStyle(Struct, frozen=True, kw_only=True):
    """How a template wants a past tool call."""

    arguments: Literal["object", "string"] = "object"
    null_content: bool = False  # calls are printed only if the turn's content is None


class Dialect(Struct, frozen=True, kw_only=True):
    """The shapes of message that one template accepts and prints correctly."""

    needs_parts: frozenset[str]  # roles whose content must be a list of parts
    takes_parts: frozenset[str]  # roles whose content may be several parts
    takes_system: bool
    takes_late_system: bool  # a system message may come after the first message, and is printed in place
    takes_developer: bool
    must_alternate: bool
    needs_user: bool  # without a user turn, a chat is refused or its tools are not listed
    needs_user_first: bool  # and it must come before any assistant's or tool's turn
    needs_user_last_for_system: bool  # the system message is printed only if the chat ends with a user turn
    needs_text: frozenset[str]  # roles whose content may not be empty
    takes_tool_results: bool
    takes_lone_results: bool  # a result is printed even if its call is not in the chat
    takes_parallel_calls: bool  # a turn may have several calls
    needs_answer_to_calls: bool  # an assistant's turn must come between a tool result and a user turn
    call_style: CallStyle | None  # None if the template prints no tool calls
    needs_short_ids: bool  # a tool call's id must be nine letters or digits
    needs_names_in_ids: bool  # a call's id is printed in place of its tool's name
    needs_one_thought: bool  # a turn with tool calls may have reasoning or content, not both
    efforts: tuple[str, ...]  # the levels that the template does not raise on
    tools: ToolDialect


def discover(trial: Trial, *, names_developer: bool) -> Dialect:
    """Find a template's dialect. `names_developer` says whether its source mentions the developer role."""
    probe = _Probe(trial)
    call_style = probe.call_style()
    style = call_style or CallStyle()
    takes_results = "Result1" in probe.tool_round(style)
    prints_calls = call_style is not None and takes_results
    ask, answer = probe.say("user", "Ask"), probe.say("assistant", "Answer")
    calling, result = probe.calling(style, "Lisbon"), probe.result("Result1")
    parallel = calling | {"tool_calls": [*calling["tool_calls"], _call(style, "Porto", _OTHER_ID)]}
    unlisted_call = trial([ask, calling, result])  # with no list of tools, only the call can print the name
    takes_system = probe.keeps("system", "user")
    no_user = [probe.say("system", "Rule"), answer] if takes_system else [answer]
    return Dialect(
        needs_parts=probe.needs_parts,
        takes_parts=frozenset(
            role for role in ROLES if probe.prints(role, as_parts(["Part1", "Part2"]), "Part1", "Part2")
        ),
        takes_system=takes_system,
        takes_late_system=probe.keeps("system", "user", "assistant", "system", "user")
        and probe.keeps("user", "system")
        and (not prints_calls or probe.shows([ask, calling, result, probe.say("system", "Note")], "Result1", "Note")),
        takes_developer=names_developer and probe.keeps("system", "developer", "user"),
        must_alternate=not probe.keeps("user", "user", "assistant", "assistant", "user"),
        needs_user=not probe.shows(no_user, "Answer")
        or (probe.shows([ask], "Looks.") and not probe.shows(no_user, "Looks.")),
        needs_user_first=not probe.shows([answer, ask], "Answer", "Ask")
        or (prints_calls and not probe.shows([calling, result, answer, ask], "Lisbon", "Result1", "Answer")),
        needs_user_last_for_system=takes_system and not probe.keeps("system", "user", "assistant"),
        needs_text=frozenset(role for role in ROLES if probe.prints(role, "Sample") and not probe.prints(role, "")),
        takes_tool_results=takes_results,
        takes_lone_results=probe.shows([ask, result], "Result1") and probe.shows([ask, answer, result], "Result1"),
        takes_parallel_calls=not prints_calls
        or probe.shows([ask, parallel, result, probe.result("Result2", _OTHER_ID)], "Lisbon", "Porto", "Result2"),
        needs_answer_to_calls=prints_calls and not probe.shows([ask, calling, result, ask], "Result1"),
        call_style=call_style,
        needs_short_ids=takes_results and not probe.tool_round(style, call_id="call_with_a_long_id"),
        needs_names_in_ids=prints_calls and _SHORT_ID in unlisted_call and "look" not in unlisted_call,
        needs_one_thought=takes_results and not probe.tool_round(style, text="Text", thinking="Thought"),
        efforts=tuple(effort for effort in EFFORTS if probe.accepts_effort(effort)),
        tools=discover_tools(lambda tools: trial([ask], tools=tools)),
    )


def as_parts(texts: list[str]) -> list[dict[str, str]]:
    return [{"type": "text", "text": text} for text in texts]


def _in_order(prompt: str, *texts: str) -> bool:
    positions = [prompt.find(text) for text in texts]
    return -1 not in positions and positions == sorted(positions)


def _call(style: CallStyle, city: str, call_id: str) -> Message:
    arguments = {"city": city} if style.arguments == "object" else f'{{"city": "{city}"}}'
    return {"id": call_id, "type": "function", "function": {"name": "look", "arguments": arguments}}


class _Probe:
    """Renders small test chats with a template, and checks what appears in the prompt."""

    def __init__(self, trial: Trial) -> None:
        self._trial = trial
        self.needs_parts: frozenset[str] = frozenset()
        # The user's role goes first, since the chats that try the others have user turns too.
        for role in ("user", "system", "developer", "assistant", "tool"):
            if not self.prints(role, "Sample", "Sample") and self.prints(role, as_parts(["Sample"]), "Sample"):
                self.needs_parts |= {role}

    def prints(self, role: str, content: Any, *texts: str) -> bool:
        """Whether a message with this role and content puts `texts` in the prompt, other than as a dumped list."""
        message = {"role": role, "content": content}
        if role == "tool":
            prompt = self.tool_round(self.call_style() or CallStyle(), result=content)
        elif role == "assistant":
            prompt = self._trial([self.say("user", "Ask"), message, self.say("user", "Again")])
        else:
            prompt = self._trial([message] if role == "user" else [message, self.say("user", "Ask")])
        is_dump = any(f"text{quote}:" in prompt for quote in "'\"")
        return bool(prompt) and not is_dump and _in_order(prompt, *texts)

    def keeps(self, *roles: str) -> bool:
        """Whether a chat with these roles has the text of every turn printed, in order."""
        texts = [f"Turn{number}" for number in range(len(roles))]
        return _in_order(self._trial(list(map(self.say, roles, texts))), *texts)

    def shows(self, messages: list[Message], *texts: str) -> bool:
        """Whether these messages, in a chat that has tools, put `texts` in the prompt in order."""
        return _in_order(self._trial(messages, tools=_TOOLS), *texts)

    def accepts_effort(self, effort: str) -> bool:
        chat = [self.say("user", "Ask")]
        return bool(self._trial(chat, reasoning_effort=effort, thinking=True, enable_thinking=True))

    def call_style(self) -> CallStyle | None:
        for null_content in (False, True):
            for style in (
                CallStyle(null_content=null_content),
                CallStyle(null_content=null_content, arguments="string"),
            ):
                prompt = self.tool_round(style)
                if "Lisbon" in prompt and "{'city'" not in prompt:
                    return style
        return None

    def tool_round(
        self,
        style: CallStyle,
        *,
        call_id: str = _SHORT_ID,
        text: str = "",
        result: Any = None,
        **fields: str,
    ) -> str:
        """Render a question, a tool call and its result. Return the prompt, or "" if the template raises."""
        calling = self.calling(style, "Lisbon", call_id, text) | fields
        answering = self.result("Result1", call_id) | ({} if result is None else {"content": result})
        return self._trial([self.say("user", "Ask"), calling, answering], tools=_TOOLS)

    def calling(self, style: CallStyle, city: str, call_id: str = _SHORT_ID, text: str = "") -> Message:
        message = self.say("assistant", text) | {"tool_calls": [_call(style, city, call_id)]}
        return message | {"content": None} if style.null_content and not text else message

    def result(self, text: str, call_id: str = _SHORT_ID) -> Message:
        return self.say("tool", text) | {"tool_call_id": call_id}

    def say(self, role: str, text: str) -> Message:
        return {"role": role, "content": as_parts([text]) if role in self.needs_parts else text}
