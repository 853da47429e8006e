"""The constraints that a request puts on its reply, whichever API it came through."""

from typing import Any, Literal

from msgspec import Struct


class Constraints(Struct, kw_only=True, frozen=True):
    """Which tools may be called, and the answer's schema. The tools and their `strict` flags are in the `Chat`."""

    tool_choice: Literal["auto", "none", "required"] = "auto"
    tool_names: frozenset[str] | None = None  # the only tools that may be called
    parallel_calls: bool = True
    schema: dict[str, Any] | None = None  # the answer's JSON schema; {"type": "object"} allows any object
    is_schema_strict: bool = False  # the caller was promised that every keyword of the schema is enforced
    # At most one of `schema` and these three is set. They constrain the answer as plain text.
    regex: str | None = None
    choices: tuple[str, ...] | None = None
    grammar: str | None = None  # in Lark or GBNF
    max_reasoning_tokens: int | None = None  # the thinking budget
