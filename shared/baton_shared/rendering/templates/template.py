"""One chat template: compiled once, and then run on chats."""

import logging
import re
import time
from collections.abc import Collection, Iterator, Mapping
from datetime import UTC, datetime
from itertools import islice
from typing import Any

import jinja2
from jinja2 import nodes

from baton_shared.errors import RequestError, StartupError
from baton_shared.rendering.budget import UNLIMITED, Budget
from baton_shared.rendering.chat import Chat, Controls
from baton_shared.rendering.normalize import normalize
from baton_shared.rendering.templates import analysis
from baton_shared.rendering.templates.dialect import EFFORTS, Message, discover
from baton_shared.rendering.templates.sandbox import SANDBOX
from baton_shared.rendering.templates.written_calls import write_calls_as_text
from baton_shared.rendering.tokens.marks import MARK, ControlTokens, any_of, prefixes, unmark
from baton_shared.rendering.tool_schemas import fit_tools

log = logging.getLogger(__name__)

# Some templates scan the whole chat for each message. This bounds what a chat with very many messages can cost.
MAX_CPU_SECONDS = 10.0
_BATCH = 128  # how many strings a template may write between two checks of the clock
# This is appended to a last message that the model is to continue, to find where that message ends in the prompt. It is
# the same text that transformers appends, and some templates look for it.
_PREFILL_END = "CONTINUE_FINAL_MESSAGE_TAG "


def parse(name: str, source: str) -> nodes.Template:
    try:
        SANDBOX.compile(source, raw=True)  # an unknown filter shows only here
    except jinja2.TemplateSyntaxError as error:
        raise StartupError(
            f"Line {error.lineno} of the chat template {name!r} is not valid: {error.message} "
            "Give a working one with --chat-template FILE."
        ) from error
    return SANDBOX.parse(source)


class Template:
    def __init__(self, name: str, source: str, control_tokens: ControlTokens, named_tokens: Mapping[str, str]) -> None:
        tree = parse(name, source)
        self.name = name
        self.source = source
        self.is_opaque = analysis.is_opaque(tree)
        names_developer = "developer" in analysis.literals(tree)
        self.reads = analysis.variables_read(tree)
        if self.is_opaque:
            log.warning("The chat template %r includes or imports another, so it accepts any control.", name)
        self._control_tokens = control_tokens
        self._named_tokens = self._fused(named_tokens)
        self._compiled = self._compile(assembled=())

        assembled: set[str] = set()

        def trial(messages: list[Message], **variables: Any) -> str:
            try:
                prompt = self._run(messages, 0.0, variables, UNLIMITED)
            except RequestError:
                return ""
            assembled.update(control_tokens.find_unmarked(prompt))
            return prompt

        self.dialect = discover(trial, names_developer=names_developer)
        if assembled:
            self._compiled = self._compile(assembled)

    def may_read(self, variable: str) -> bool:
        return self.is_opaque or variable in self.reads

    def render(self, chat: Chat, token_overrides: Mapping[str, str], budget: Budget) -> str:
        """Return the prompt of a guarded chat, with a mark before each control token."""
        tools = fit_tools(chat.tools, self.dialect.tools) or None
        variables = self._fit_effort(chat.controls) | self._fused(token_overrides) | {"tools": tools}
        is_prefill = bool(variables.pop("continue_final_message", False))
        mark_reasoning = self._control_tokens.fuse_reasoning_markers
        messages = normalize(chat.messages, self.dialect, mark_reasoning, is_prefill=is_prefill)
        if tool_use := [message for message in messages if "tool_calls" in message or message["role"] == "tool"]:
            self._refuse_dropped_tool_use(tool_use)
            if self.dialect.call_style is None:
                for message in messages[:-1] if is_prefill else messages:
                    if "tool_calls" in message:
                        write_calls_as_text(message, self.source, self._as_control_token)
        if is_prefill:
            return self._run_prefill(messages, chat.now, variables, budget)
        return self._run(messages, chat.now, variables, budget)

    def _fused(self, named_tokens: Mapping[str, str]) -> dict[str, str]:
        return {name: self._as_control_token(token) for name, token in named_tokens.items()}

    def _as_control_token(self, token: str) -> str:
        return self._control_tokens.fuse(self._control_tokens.mark(token))

    def _compile(self, assembled: Collection[str]) -> jinja2.Template:
        """Compile the template with a mark before each control token in its strings.

        `assembled` are the tokens that the template builds from parts, as `'<|' + role + '|>'` does.
        """
        tokens = self._control_tokens
        open_end = re.compile(f"(?:{any_of(prefixes(assembled)).pattern})\\Z")

        def mark(literal: str) -> str:
            return tokens.fuse(open_end.sub(MARK + r"\g<0>", tokens.mark(literal)))

        tree = SANDBOX.parse(self.source)
        for data in tree.find_all(nodes.TemplateData):
            data.data = mark(data.data)
        for constant in tree.find_all(nodes.Const):
            if isinstance(constant.value, str):
                constant.value = mark(constant.value)
        return SANDBOX.from_string(tree)

    def _refuse_dropped_tool_use(self, messages: list[Message]) -> None:
        drops_calls = self.dialect.call_style is None and not self.may_read("tools")
        drops_results = not self.dialect.takes_tool_results and not self.may_read("tools")
        if (drops_calls and any("tool_calls" in message for message in messages)) or (
            drops_results and any(message["role"] == "tool" for message in messages)
        ):
            raise RequestError(
                "This model's chat template cannot show tool calls and their results. "
                "Remove them from the messages, or use a model that supports tools.",
                param="messages",
            )

    def _fit_effort(self, controls: Controls) -> dict[str, Any]:
        """Replace an injected reasoning effort by the nearest level that the template accepts; in a tie, the higher."""
        effort, accepted = controls.values.get("reasoning_effort"), self.dialect.efforts
        if "reasoning_effort" not in controls.injected or effort not in EFFORTS or effort in accepted:
            return controls.values
        if not accepted:
            return {key: value for key, value in controls.values.items() if key != "reasoning_effort"}
        nearest = min(reversed(accepted), key=lambda level: abs(EFFORTS.index(level) - EFFORTS.index(effort)))
        return controls.values | {"reasoning_effort": nearest}

    def _run_prefill(self, messages: list[Message], now: float, variables: dict[str, Any], budget: Budget) -> str:
        """Render a chat whose last message the model will continue. The prompt ends where that message's text ends."""
        last = messages[-1]
        if isinstance(last["content"], list):
            last["content"][-1]["text"] += _PREFILL_END
        else:
            last["content"] = (last["content"] or "") + _PREFILL_END
        rendered = self._run(messages, now, variables | {"add_generation_prompt": False}, budget)
        prompt, end, after = rendered.rpartition(_PREFILL_END.rstrip())
        if not end or "tool_calls" in last:
            raise RequestError(
                "The last message cannot be continued: it has tool calls, or the chat template does not print it.",
                param="continue_final_message",
            )
        # If the tag has lost its trailing space, the template trims messages, so trim this message's end as well.
        return prompt if after.startswith(" ") else prompt.rstrip()

    def _run(self, messages: list[Message], now: float, variables: dict[str, Any], budget: Budget) -> str:
        defaults = {"tools": None, "documents": None, "add_generation_prompt": True, **self._named_tokens}
        clock = {"strftime_now": lambda pattern: datetime.fromtimestamp(now, UTC).strftime(pattern)}
        try:
            prompt = _join_in_time(self._compiled.generate(defaults | variables | clock, messages=messages), budget)
        except RequestError:
            raise
        except Exception as error:  # a template is a program, and odd input can make it raise anything
            reason = unmark(self._control_tokens.unfuse(str(error)[:500]))
            raise RequestError(f"The model's chat template refused the request: {reason}", param="messages") from error
        return self._control_tokens.unfuse(prompt)


def _join_in_time(output: Iterator[str], budget: Budget) -> str:
    """Join a template's output, but raise `TimeoutError` once it has used `MAX_CPU_SECONDS`."""
    written = list(islice(output, _BATCH))
    if len(written) == _BATCH:  # a short chat does not pay for reading the CPU clock
        deadline = time.thread_time() + MAX_CPU_SECONDS
        while batch := list(islice(output, _BATCH)):
            budget.check()
            if time.thread_time() > deadline:
                raise TimeoutError(f"it ran for more than {MAX_CPU_SECONDS:g} seconds. Send fewer messages.")
            written += batch
    return "".join(written)
