"""Decides which template controls a request may set, so that a misspelt one is never ignored in silence."""

import difflib
import logging
from collections.abc import Collection
from typing import Any

from baton_shared.errors import GuardError
from baton_shared.rendering.chat import Controls
from baton_shared.rendering.templates.sandbox import SANDBOX
from baton_shared.rendering.templates.template import Template

log = logging.getLogger(__name__)

_PARAM = "chat_template_kwargs"
_SWITCHES = frozenset({"add_generation_prompt", "continue_final_message"})
# Reasoning parsers read the first two, whether or not the template does.
_ALWAYS_ACCEPTED = _SWITCHES | {"enable_thinking", "thinking", "documents"}
_STANDARD_TOKEN_NAMES = frozenset(f"{kind}_token" for kind in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))
# What the renderer itself gives a template, and the options of transformers' `apply_chat_template`.
_RESERVED = frozenset(SANDBOX.globals) | {
    *("messages", "tools", "strftime_now", "chat_template", "self", "conversation", "conversations"),
    *("tokenize", "tokenizer_kwargs", "sanitize_control_tokens", "padding", "truncation", "max_length"),
    *("return_tensors", "return_dict", "return_assistant_tokens_mask"),
}
_MAX_WARNINGS = 1024
_MAX_SHOWN_CHARS = 64  # of a key, in an error or the log


def merge_controls(
    *,
    requested: dict[str, Any],
    injected: dict[str, Any],
    defaults: dict[str, Any],
    template: str | None,
    has_tools: bool,
    allow_unused: bool,
) -> Controls:
    """Merge the three sources of controls.

    The caller's (`requested`) override those that an API's fields imply (`injected`), which override the `defaults`.
    """
    values = defaults | injected | requested
    inner_name = values.pop("chat_template", None)
    if inner_name is not None and not isinstance(inner_name, str):
        raise GuardError("chat_template must be the name of one of the model's templates.", param=_PARAM)
    if template is not None and requested.get("chat_template") not in (None, template):
        raise GuardError(
            "chat_template and chat_template_kwargs name different templates. Give only one.", param="chat_template"
        )
    return Controls(
        template=inner_name if template is None else template,
        has_tools=has_tools,
        values=values,
        injected=frozenset(values.keys() - requested.keys()),
        allow_unused=allow_unused,
    )


class Guard:
    """Refuses controls that are reserved, that have a wrong value, or that the template never reads."""

    def __init__(self, token_names: Collection[str], special_tokens: Collection[str]) -> None:
        self._token_names = _STANDARD_TOKEN_NAMES.union(token_names)
        self._special_tokens = frozenset(special_tokens)
        self._warned: set[tuple[str, str]] = set()

    def readable(self, template: Template) -> list[str]:
        """The controls that this template reads, except the switches and token names that every template accepts."""
        return sorted(template.reads - _RESERVED - _SWITCHES - self._token_names)

    def token_overrides(self, controls: Controls) -> dict[str, str]:
        """The controls that replace a named special token, such as `bos_token`."""
        return {key: value for key, value in controls.values.items() if key in self._token_names}

    def check(self, controls: Controls, template: Template) -> None:
        if controls.has_tools and not template.may_read("tools"):
            raise GuardError(
                "This model's chat template never reads tools. Remove them, or use a model that supports tools.",
                param="tools",
            )
        for key, value in controls.values.items():
            self._check_value(key, value)
            known = key in _ALWAYS_ACCEPTED or key in self._token_names or template.may_read(key)
            if not known and key not in controls.injected:
                self._report_unread(key[:_MAX_SHOWN_CHARS], template, only_warn=controls.allow_unused)
        if all(controls.values.get(switch) for switch in _SWITCHES):
            raise GuardError(
                "continue_final_message and add_generation_prompt cannot both be true. Set only one.",
                param="continue_final_message",
            )

    def _check_value(self, key: str, value: Any) -> None:
        if key in _RESERVED:
            problem = "belongs to the renderer and is not a template control. Remove it"
        elif key in _SWITCHES and not isinstance(value, bool):
            problem = "must be true or false"
        elif key in self._token_names and not (isinstance(value, str) and value in self._special_tokens):
            problem = "must be one of the model's special tokens"
        elif key == "documents" and not (value is None or _is_list_of_objects(value)):
            problem = "must be a list of objects"
        else:
            return
        raise GuardError(f"{key!r} in {_PARAM} {problem}.", param=_PARAM)

    def _report_unread(self, key: str, template: Template, *, only_warn: bool) -> None:
        if only_warn:
            if len(self._warned) < _MAX_WARNINGS and (template.name, key) not in self._warned:
                self._warned.add((template.name, key))
                log.warning("The chat template %r never reads the control %r.", template.name, key)
            return
        readable = self.readable(template)
        nearest = difflib.get_close_matches(key.lower(), {*readable, *_ALWAYS_ACCEPTED, *self._token_names}, n=1)
        suggestion = f" Did you mean {nearest[0]!r}?" if nearest else ""
        raise GuardError(
            f"The model's chat template never reads {key!r} in {_PARAM}.{suggestion} "
            f"It reads {', '.join(readable) or 'no controls'}.",
            param=_PARAM,
        )


def _is_list_of_objects(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)
