"""The fields that several APIs' bodies share.

A field that no body declares is accepted and ignored, on the assumption that it is only a hint. A field that is known
to change the answer, and that Baton does not implement, is declared as `Unsupported` so that it is refused.
"""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from baton_router.intake.body import Unsupported
from baton_router.intake.request import Conversation, RawPrompts, RequestOptions
from baton_shared.errors import RequestError

Name = Annotated[str, Meta(min_length=1, max_length=256)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class _Guided(Unsupported):
    advice = "Use response_format with a JSON schema, or tool_choice"


class Body(RequestOptions, kw_only=True):
    model: Annotated[str, Meta(max_length=1024)] | None = None
    stream: bool | None = None

    structured_outputs: _Guided | None = None
    guided_json: _Guided | None = None
    guided_regex: _Guided | None = None
    guided_choice: _Guided | None = None
    guided_grammar: _Guided | None = None
    allowed_token_ids: Unsupported | None = None
    bad_words: Unsupported | None = None
    include_stop_str_in_output: Unsupported | None = None
    logits_processors: Unsupported | None = None
    moderation: Unsupported | None = None
    prompt_embeds: Unsupported | None = None
    truncate_prompt_tokens: Unsupported | None = None
    use_beam_search: Unsupported | None = None
    skip_special_tokens: bool | None = None

    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        if self.skip_special_tokens is False:
            raise RequestError(
                "Special tokens never appear in a reply's text. Use return_token_ids to see them.",
                param="skip_special_tokens",
            )

    def conversation(
        self, messages: list[dict[str, Any]], tools: list[dict[str, Any]], injected: dict[str, Any]
    ) -> Conversation:
        return Conversation(
            messages=messages,
            tools=tools,
            template=self.chat_template,
            requested=self.chat_template_kwargs or {},
            injected=injected,
        )

    def raw_prompts(self, prompts: Sequence[str | list[int]], add_special_tokens: bool | None) -> RawPrompts:
        if self.chat_template or self.chat_template_kwargs:
            param = "chat_template" if self.chat_template else "chat_template_kwargs"
            raise RequestError(f"A bare prompt goes through no template. Remove {param}.", param=param)
        return RawPrompts(prompts, add_special_tokens is not False)


class SchemaFormat(Struct):
    """The requested format of the answer, in the shape that the Responses and Messages APIs use."""

    type: Literal["text", "json_object", "json_schema"]
    schema: dict[str, Any] | None = None

    def answer_schema(self, param: str) -> dict[str, Any] | None:
        if self.type != "json_schema":
            return {"type": "object"} if self.type == "json_object" else None
        if self.schema is None:
            raise RequestError(f"{param} needs a schema.", param=f"{param}.schema")
        return self.schema


def thinking_controls(enabled: bool) -> dict[str, Any]:
    """The controls that turn reasoning on or off. Templates differ in which of the two names they read."""
    return {"enable_thinking": enabled, "thinking": enabled}


def effort_controls(effort: Effort | None) -> dict[str, Any]:
    return {"reasoning_effort": effort, **thinking_controls(effort != "none")} if effort else {}
