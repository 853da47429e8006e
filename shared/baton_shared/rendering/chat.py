"""A chat as the renderer takes it, whichever API it came through."""

from typing import Any

from msgspec import Struct


class Controls(Struct, kw_only=True, frozen=True, omit_defaults=True):
    """A request's template controls (its chat_template_kwargs), with everything else that the guard checks.

    They travel in every envelope, so that the worker's guard reaches the same verdict as the router's.
    """

    template: str | None = None  # the name of one of the model's templates
    has_tools: bool = False
    values: dict[str, Any] = {}
    injected: frozenset[str] = frozenset()  # the keys of `values` that the router added itself
    allow_unused: bool = False  # warn about a control that the template never reads, instead of refusing it


class Chat(Struct, kw_only=True, frozen=True, omit_defaults=True):
    messages: list[dict[str, Any]]  # in the shape of OpenAI's Chat Completions, with text only
    tools: list[dict[str, Any]] = []  # also in the shape of Chat Completions
    controls: Controls = Controls()
    now: float = 0.0  # the router's clock, in seconds since the epoch, for templates that print the date
