"""How one request's replies are read and constrained."""

from collections.abc import Sequence
from typing import Protocol

from tokenizers import Tokenizer

from baton_router.parsing.events import Event
from baton_router.parsing.wishes import Wishes
from baton_shared.errors import RequestError
from baton_shared.rendering.chat import Chat


class ReplyParser(Protocol):
    done: bool

    def feed(self, text: str) -> list[Event]: ...

    def finish(self) -> list[Event]: ...


class ReplyPlan:
    """Cheap to make. Raises `RequestError` for wishes that cannot be met. `chat` is None for a bare completion."""

    def __init__(
        self, wishes: Wishes, tokenizer: Tokenizer, template_source: str, chat: Chat | None, prompt: Sequence[int]
    ) -> None:
        self.kept_ids: frozenset[int] = frozenset()
        self.constrained = wishes.schema is not None or wishes.tool_choice == "required"

    def parser(self) -> ReplyParser | None:
        """A parser for one choice, or None if all of the reply is text."""
        return None

    def grammar(self) -> str:
        """The checked grammar of a constrained reply. Call it in a thread."""
        raise RequestError("Constrained output is not available yet.")
