"""The fields that several APIs' bodies share.

A field that no body declares is accepted and ignored, on the assumption that it is only a hint. A field that is known
to change the answer, and that Baton does not implement, is declared as `Unsupported` so that it is refused.
A misspelling of a declared field is refused too.
"""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from baton_router.apis.answer_forms import Choices, StructuredOutputs
from baton_router.constraints.requested import Constraints
from baton_router.intake.body import Unsupported
from baton_router.intake.request import Conversation, Count, ParsedRequest, RawPrompts, RequestOptions
from baton_shared.errors import RequestError

Name = Annotated[str, Meta(min_length=1, max_length=256)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


MAX_TOOLS = 4096
MAX_DOCUMENTS = 4096

# The controls with which templates keep or drop the reasoning of earlier turns.
KEEP_THINKING = {"clear_thinking": False, "drop_thinking": False}
DROP_THINKING = {"clear_thinking": True, "drop_thinking": True}

_NO_GUIDED_FORM = StructuredOutputs()
_UNCONSTRAINED = Constraints()


class Thinking(Struct):
    """Anthropic's `thinking`. Several other vendors take it in Chat Completions."""

    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: Count | None = None


class Body(RequestOptions, kw_only=True):
    model: Annotated[str, Meta(max_length=1024)] | None = None
    stream: bool | None = None

    thinking: Thinking | None = None
    enable_thinking: bool | None = None
    thinking_token_budget: Count | None = None
    include_reasoning: bool | None = None

    structured_outputs: StructuredOutputs | None = None
    guided_json: dict[str, Any] | str | None = None
    guided_regex: str | None = None
    guided_choice: Choices | None = None
    guided_grammar: str | None = None
    skip_special_tokens: bool | None = None
    include_stop_str_in_output: bool | None = None

    guided_whitespace_pattern: Unsupported | None = None
    structural_tag: Unsupported | None = None
    allowed_token_ids: Unsupported | None = None
    bad_words: Unsupported | None = None
    logits_processors: Unsupported | None = None
    moderation: Unsupported | None = None
    prompt_embeds: Unsupported | None = None
    truncate_prompt_tokens: Unsupported | None = None
    repetition_detection: Unsupported | None = None
    use_beam_search: Unsupported | None = None

    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    def request(
        self, source: Conversation | RawPrompts, max_tokens: int | None, answer_form: Constraints | None
    ) -> ParsedRequest:
        """A request with the fields that every API takes. `answer_form` is from the API's own field for that."""
        if self.include_reasoning is False:
            raise RequestError("Reasoning is always returned. Remove include_reasoning.", param="include_reasoning")
        constraints = self._answer_form(answer_form)
        budget = self.thinking_token_budget
        if budget is None and self.thinking:
            budget = self.thinking.budget_tokens
        return ParsedRequest(
            source=source,
            options=self,
            max_tokens=max_tokens,
            constraints=constraints if budget is None else replace(constraints, max_reasoning_tokens=budget),
            is_streamed=bool(self.stream),
            skip_special_tokens=self.skip_special_tokens is not False,
            include_stop_string=bool(self.include_stop_str_in_output),
        )

    def conversation(
        self, messages: list[dict[str, Any]], tools: list[dict[str, Any]], injected: dict[str, Any]
    ) -> Conversation:
        if len(tools) > MAX_TOOLS:
            raise RequestError(f"There are more than {MAX_TOOLS} tools. Send fewer.", param="tools")
        documents = (self.chat_template_kwargs or {}).get("documents")
        if isinstance(documents, list) and len(documents) > MAX_DOCUMENTS:
            raise RequestError(f"There are more than {MAX_DOCUMENTS} documents. Send fewer.", param="documents")
        if self.thinking:
            injected = injected | thinking_controls(self.thinking.type != "disabled")
        if self.enable_thinking is not None:
            injected = injected | thinking_controls(self.enable_thinking)
        return Conversation(
            messages=messages,
            tools=tools,
            template=self.chat_template,
            requested=self.chat_template_kwargs or {},
            injected=injected,
        )

    def raw_prompts(self, prompts: Sequence[str | list[int]], add_special_tokens: bool | None) -> RawPrompts:
        for param in ("chat_template", "chat_template_kwargs", "thinking", "enable_thinking", "thinking_token_budget"):
            if getattr(self, param) not in (None, "", {}):
                raise RequestError(f"A bare prompt goes through no template. Remove {param}.", param=param)
        return RawPrompts(prompts, add_special_tokens is not False)

    def _answer_form(self, own_form: Constraints | None) -> Constraints:
        guided = StructuredOutputs(self.guided_json, None, self.guided_regex, self.guided_choice, self.guided_grammar)
        forms = {} if guided == _NO_GUIDED_FORM else guided.forms("guided_")
        if self.structured_outputs:
            forms |= self.structured_outputs.forms("structured_outputs.")
        if len(forms) + (own_form is not None) > 1:
            param = next(iter(forms))
            raise RequestError(f"The answer can have only one format. Remove {param}, or the other.", param=param)
        return own_form or next(iter(forms.values()), _UNCONSTRAINED)


def thinking_controls(enabled: bool) -> dict[str, Any]:
    """The controls that turn reasoning on or off. Templates differ in which of the two names they read."""
    return {"enable_thinking": enabled, "thinking": enabled}


def effort_controls(effort: Effort | None) -> dict[str, Any]:
    return {"reasoning_effort": effort, **thinking_controls(effort != "none")} if effort else {}
