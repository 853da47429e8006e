"""The three kinds of event that a reply's text is parsed into."""

from msgspec import Struct


class Text(Struct, frozen=True, gc=False):
    """The next piece of the answer. Never empty."""

    text: str


class Reasoning(Struct, frozen=True, gc=False):
    """The next piece of the reasoning. Never empty."""

    text: str


class ToolCall(Struct, frozen=True, gc=False):
    """A whole, well-formed call. Each API mints its own kind of id for it."""

    name: str
    arguments: str  # a JSON object


Event = Text | Reasoning | ToolCall
