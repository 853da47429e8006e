"""What a request asks of its reply, whichever API it came through."""

from typing import Any, Literal

from msgspec import Struct


class Constraints(Struct, kw_only=True, frozen=True):
    """The tools themselves, with their `strict` flags, are the chat's."""

    tool_choice: Literal["auto", "none", "required"] = "auto"
    tool_names: frozenset[str] | None = None  # the only tools that may be called
    parallel_calls: bool = True
    schema: dict[str, Any] | None = None  # of the answer; any JSON object is {"type": "object"}
