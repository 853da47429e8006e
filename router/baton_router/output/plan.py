"""Decides how a request's replies are parsed, and whether a grammar constrains them."""

from collections.abc import Sequence, Set
from functools import cached_property, lru_cache
from itertools import takewhile

from msgspec.structs import replace
from tokenizers import Tokenizer

from baton_router.constraints.grammar import reply_grammar
from baton_router.constraints.requested import Constraints
from baton_router.dispatch.interface import RenderedRequest
from baton_router.families.known import GPT_OSS, UNKNOWN, detect_family
from baton_router.families.learning import learn_call_syntax
from baton_router.families.markers import Markers
from baton_router.intake.request import ParsedRequest
from baton_router.output.calls.reader import Tools
from baton_router.output.channel_parser import ChannelParser
from baton_router.output.detokenizer import Detokenizer, TokenTexts
from baton_router.output.parser import ReplyFormat, ReplyParser, ReplyStart
from baton_router.output.request_output import ChoiceReader
from baton_router.output.stops import StopStrings
from baton_shared.errors import RequestError
from baton_shared.rendering.chat import Chat
from baton_shared.sampling import ReasoningBudget

_NUM_TAIL_TOKENS = 40  # enough for any marker, even at one byte a token
_AFTER_MARKERS = ("", "\n", "\n\n", "<")
_NO_IDS = frozenset[int]()


class _TemplateSyntax:
    """What depends only on the chat template and the tokenizer, and so can be shared between requests."""

    def __init__(self, source: str, tokenizer: Tokenizer) -> None:
        self.family = detect_family(source)
        if self.family.calls is UNKNOWN:
            self.family = replace(self.family, calls=learn_call_syntax(source) or UNKNOWN)
        self.markers = Markers(self.family, tokenizer)


_template = lru_cache(maxsize=64)(_TemplateSyntax)


class ReplyPlan:
    """Provides one request's parsers and grammar. It is cheap to create.

    Creating it raises `RequestError` if the constraints cannot be met. `chat` is None for a prompt with no template.
    """

    def __init__(
        self,
        constraints: Constraints,
        tokenizer: Tokenizer,
        template_source: str,
        chat: Chat | None,
        prompt: Sequence[int],
    ) -> None:
        self._constraints = constraints
        self._template = template = _template(template_source, tokenizer)
        self._tokenizer, self._prompt, self._chat = tokenizer, prompt, chat
        self._tools = _callable_tools(chat, constraints)
        self._is_plain = not self._tools and template.family.reasoning is None

        # The special tokens that the detokenizer must keep, because the parser reads them. They never reach the client.
        self.kept_ids = _NO_IDS if self._is_plain else template.markers.special_ids
        limits_calls = bool(self._tools) and (
            constraints.tool_names is not None or any(tool.get("strict") for tool in self._tools.values())
        )
        answer_forms = (constraints.schema, constraints.regex, constraints.choices, constraints.grammar)
        self._limits_answer = answer_forms != (None, None, None, None)
        self.constrained = self._limits_answer or constraints.tool_choice == "required" or limits_calls

        if (
            template.family.calls is UNKNOWN
            and self._tools
            and constraints.tool_choice == "auto"
            and not self._limits_answer
        ):
            raise RequestError(
                "Baton cannot tell from this model's chat template how the model writes a tool call, so it would not "
                "find one. Set tool_choice to required or to a tool's name, or start Baton with a --chat-template "
                "that prints calls.",
                param="tool_choice",
            )
        if self.constrained and self._reply_format.prefilled and self._reply_format.start is not ReplyStart.REASONING:
            raise RequestError(
                "A prefilled answer cannot be combined with a response format, a forced call or strict tools. "
                "Remove the last assistant message.",
                param="messages",
            )

    def reader(
        self, request: ParsedRequest, rendered: RenderedRequest, token_texts: TokenTexts, special_ids: Set[int]
    ) -> ChoiceReader:
        """A reader for one choice."""
        continues = self._chat is None or bool(self._chat.controls.values.get("continue_final_message"))
        stops = [stop for stop in request.stops if stop]
        skipped_ids = special_ids if request.skip_special_tokens else _NO_IDS
        return ChoiceReader(
            Detokenizer(token_texts, skipped_ids, self.kept_ids, continues=continues),
            StopStrings(stops, keeps_stop=request.include_stop_string) if stops else None,
            self.parser(keeps_special=not request.skip_special_tokens),
            rendered.sampling.stop_token_ids if request.include_stop_string else self.kept_ids,
            rendered.sampling.min_tokens,
        )

    def reasoning_budget(self) -> ReasoningBudget | None:
        """What a worker needs to enforce the thinking budget, or None if there is no budget or no reasoning."""
        syntax, max_tokens = self._template.family.reasoning, self._constraints.max_reasoning_tokens
        if max_tokens is None or syntax is None or self._reply_format.start is ReplyStart.ANSWER:
            return None
        # gpt-oss could begin more reasoning in its next message, so that is made the answer unless it may be a call.
        closing = syntax.close + ("" if self._tools else syntax.answer)
        opening = "" if self._reply_format.start is ReplyStart.REASONING else syntax.open
        return ReasoningBudget(max_tokens, self._marker_ids(opening), self._marker_ids(closing))

    def _marker_ids(self, marker: str) -> tuple[int, ...]:
        """The tokens with which a marker begins, whatever follows it.

        A marker that is not a token of its own may end in a token such as ">\\n\\n". That token is left to the model.
        If a worker waited for ">" instead, it would miss the end of the reasoning, and close it again in the answer.
        """
        spellings = (self._tokenizer.encode(marker + text, add_special_tokens=False).ids for text in _AFTER_MARKERS)
        return tuple(ids[0] for ids in takewhile(lambda ids: len(set(ids)) == 1, zip(*spellings, strict=False)))

    def parser(self, *, keeps_special: bool = False) -> ReplyParser | None:
        """A parser for one choice, or None if all of the reply is text."""
        if self._is_plain:
            return None
        kind = ChannelParser if self._template.family.calls is GPT_OSS else ReplyParser
        return kind(self._reply_format, keeps_special=keeps_special)

    def grammar(self) -> str:
        """The checked grammar of a constrained reply. Call it in a thread. Raises `RequestError`."""
        return reply_grammar(self._reply_format, self._constraints)

    @cached_property
    def _reply_format(self) -> ReplyFormat:
        template, constraints, prefill = self._template, self._constraints, _prefill(self._chat)
        is_named = constraints.tool_choice == "required" and len(constraints.tool_names or ()) == 1
        return ReplyFormat(
            family=template.family,
            markers=template.markers,
            start=self._start(prefill),
            prefilled=bool(prefill),
            tools=self._tools,
            one_call=is_named or not constraints.parallel_calls or template.family.calls.between is None,
            is_constrained=self.constrained,
            limits_answer=self._limits_answer,
        )

    def _start(self, prefill: str) -> ReplyStart:
        syntax = self._template.family.reasoning
        if syntax is None or self._chat is None:
            return ReplyStart.ANSWER
        if prefill:
            is_open = prefill.lstrip().startswith(syntax.open) and syntax.close not in prefill
            return ReplyStart.REASONING if is_open else ReplyStart.ANSWER
        tail = self._tokenizer.decode(list(self._prompt[-_NUM_TAIL_TOKENS:]), skip_special_tokens=False).rstrip()
        if tail.endswith(syntax.open):
            return ReplyStart.REASONING
        # Every gpt-oss prompt ends in the text that closes reasoning, so for that family it says nothing.
        is_closed = tail.endswith(syntax.close) and self._template.family.calls is not GPT_OSS
        controls = self._chat.controls.values
        is_off = controls.get("enable_thinking", controls.get("thinking")) is False
        return ReplyStart.ANSWER if is_closed or is_off else ReplyStart.FREE


def _prefill(chat: Chat | None) -> str:
    """The text of the last message if the reply continues it, and otherwise an empty string."""
    if chat is None or not chat.controls.values.get("continue_final_message"):
        return ""
    content = chat.messages[-1].get("content") or ""
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


def _callable_tools(chat: Chat | None, constraints: Constraints) -> Tools:
    if constraints.tool_choice == "none":
        return {}
    tools = {tool["function"]["name"]: tool["function"] for tool in (chat.tools if chat else [])}
    if unknown := (constraints.tool_names or frozenset()) - tools.keys():
        raise RequestError(f"tool_choice names {min(unknown)!r:.100}, which is not in tools.", param="tool_choice")
    if constraints.tool_choice == "required" and (not tools or constraints.tool_names == frozenset()):
        raise RequestError("tool_choice requires a call, but there is no tool to call. Add one.", param="tool_choice")
    return tools
