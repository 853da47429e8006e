"""The kinds of event that a reply's text is parsed into."""

from msgspec import Struct


class Text(Struct, frozen=True, gc=False):
    """The next piece of the answer. Never empty."""

    text: str


class Reasoning(Struct, frozen=True, gc=False):
    """The next piece of the reasoning. Never empty."""

    text: str


class CallStart(Struct, frozen=True, gc=False):
    """A tool call begins. It lasts while `Arguments` follow. Each API mints its own kind of id for it."""

    name: str


class Arguments(Struct, frozen=True, gc=False):
    """The next piece of a call's arguments. Never empty.

    The pieces join to a JSON object, unless the call is cut off or the model goes wrong in the middle of it.
    """

    text: str


Event = Text | Reasoning | CallStart | Arguments
