"""The renderer that routers and workers share."""

import hashlib
from array import array
from collections.abc import Callable, Sequence
from typing import Any, Self

import msgspec
from tokenizers import Tokenizer

from baton_shared.checkpoint import Checkpoint
from baton_shared.errors import RequestError, StartupError
from baton_shared.rendering.budget import UNLIMITED, Budget
from baton_shared.rendering.chat import Chat, Controls
from baton_shared.rendering.guard import Guard, merge_controls
from baton_shared.rendering.templates.analysis import literals
from baton_shared.rendering.templates.files import given_templates, processor_templates
from baton_shared.rendering.templates.template import Template, parse
from baton_shared.rendering.tokens.marks import ControlTokens, require_unicode, unmark
from baton_shared.rendering.tokens.prompt_encoder import PromptEncoder
from baton_shared.rendering.tokens.vocabulary import Vocabulary


class Renderer:
    """Turns a chat into token ids, which it returns as an array of type "I". It is safe to use from several threads."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        sources = {name: _clean(source) for name, source in sorted(vocabulary.templates.items())}
        vocabulary = msgspec.structs.replace(vocabulary, templates=sources)
        self.fingerprint = hashlib.sha256(msgspec.msgpack.encode(vocabulary, order="sorted")).hexdigest()[:16]
        self.tokenizer: Tokenizer = Tokenizer.from_str(vocabulary.tokenizer_json)
        self.vocab_size: int = self.tokenizer.get_vocab_size()
        added = self.tokenizer.get_added_tokens_decoder()
        self.special_ids = frozenset(token_id for token_id, token in added.items() if token.special)

        special_tokens = {added[token_id].content for token_id in self.special_ids}
        special_tokens.update(vocabulary.named_tokens.values())
        # An added token is a control token if it is special or declared as one, or if a template writes it, since
        # tokens such as <tool_call> are often not special. Whitespace tokens stay text even if a template writes them.
        written = "\0".join(text for name, source in sources.items() for text in literals(parse(name, source)))
        structural = special_tokens.union(vocabulary.declared_controls)
        contents = (token.content for token in added.values())
        control_tokens = ControlTokens(
            [text for text in contents if text in structural or (text in written and text.strip())]
        )

        self._templates = {
            name: Template(name, source, control_tokens, vocabulary.named_tokens) for name, source in sources.items()
        }
        self._guard = Guard(vocabulary.named_tokens, special_tokens)
        self._encoder = PromptEncoder(self.tokenizer, control_tokens)
        self.has_fast_tokenizer = self._encoder.is_fast

    @classmethod
    def load(cls, checkpoint: Checkpoint, template_file: str | None = None) -> Self:
        """`template_file` replaces all of the model's templates."""
        given = None if template_file is None else given_templates(template_file)
        vocabulary = Vocabulary.load(checkpoint.folder)
        templates = given or vocabulary.templates or processor_templates(checkpoint.folder)
        renderer = cls(msgspec.structs.replace(vocabulary, templates=templates))
        if given and not all(template.may_read("messages") for template in renderer._templates.values()):
            raise StartupError(f"--chat-template names {template_file}, which never reads messages. Give a template.")
        return renderer

    def template(self, controls: Controls) -> Template:
        """The template that a request with these controls gets."""
        if not self._templates:
            raise RequestError(
                "This model has no chat template. Use /v1/completions, or start Baton with --chat-template FILE.",
                param="messages",
            )
        name = controls.template
        if name is None:
            name = "tool_use" if controls.has_tools and "tool_use" in self._templates else "default"
        if name not in self._templates:
            raise RequestError(
                f"chat_template must name one of the model's templates: {', '.join(self._templates)}. "
                "Jinja source is taken only from --chat-template FILE.",
                param="chat_template",
            )
        return self._templates[name]

    def template_source(self, controls: Controls) -> str:
        return self.template(controls).source

    def readable_controls(self) -> list[str]:
        """The controls that any of the model's templates reads."""
        return sorted({key for template in self._templates.values() for key in self._guard.readable(template)})

    def guard(self, controls: Controls) -> None:
        self._guard.check(controls, self.template(controls))

    def check_defaults(self, defaults: dict[str, Any]) -> None:
        """Raise `StartupError` unless some template would take each of the operator's default controls."""
        if not defaults:
            return
        try:
            controls = merge_controls(
                requested={}, injected={}, defaults=defaults, template=None, has_tools=False, allow_unused=False
            )
            read = (key for key in controls.values if any(each.may_read(key) for each in self._templates.values()))
            controls = msgspec.structs.replace(controls, injected=frozenset(read))
            self.render_text(Chat(messages=[{"role": "user", "content": "Hello"}], controls=controls))
        except RequestError as error:
            raise StartupError(f"--default-chat-template-kwargs cannot be used. {error.message}") from error

    def render(
        self,
        chat: Chat,
        cache_key: str = "",
        *,
        max_tokens: int | None = None,
        is_cancelled: Callable[[], bool] | None = None,
    ) -> "array[int]":
        """Check, normalize, render and tokenize a chat. Cached token ids are reused only under the same `cache_key`.

        Raises `PromptTooLongError` as soon as the prompt is known to have more than `max_tokens`, so the error's count
        may be a lower bound. Raises a `RequestError` with status 499 soon after `is_cancelled` returns true.
        """
        budget = Budget(max_tokens, is_cancelled)
        ids = self._encoder.encode(self._render_marked(chat, budget), cache_key, budget)
        budget.check(len(ids))
        return ids

    def render_text(self, chat: Chat) -> str:
        return unmark(self._render_marked(chat, UNLIMITED))

    def encode(
        self,
        text: str,
        add_special_tokens: bool = True,
        *,
        max_tokens: int | None = None,
        is_cancelled: Callable[[], bool] | None = None,
    ) -> "array[int]":
        """Tokenize a raw prompt, in which the caller writes the control tokens. It stops early as `render` does."""
        require_unicode(text, "prompt")
        budget = Budget(max_tokens, is_cancelled)
        ids = self._encoder.encode_raw(text, add_special_tokens, budget)
        budget.check(len(ids))
        return ids

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        return str(self.tokenizer.decode(list(ids), skip_special_tokens=skip_special_tokens))

    def _render_marked(self, chat: Chat, budget: Budget) -> str:
        require_unicode(chat.messages, "messages")
        require_unicode(chat.tools, "tools")
        require_unicode(chat.controls, "chat_template_kwargs")
        controls = msgspec.structs.replace(chat.controls, has_tools=True) if chat.tools else chat.controls
        template = self.template(controls)
        self._guard.check(controls, template)
        return template.render(chat, self._guard.token_overrides(controls), budget)


def _clean(source: str) -> str:
    return source.removeprefix("\ufeff").replace("\r\n", "\n")
