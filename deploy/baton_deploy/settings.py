"""The settings of the commands that are neither a router nor a worker."""

from typing import Annotated

from msgspec import Meta, Struct


class RenderSettings(Struct, kw_only=True, frozen=True):
    request: Annotated[
        str | None, Meta(description="A file with the request's JSON. By default it is read from standard input.")
    ] = None


class UpSettings(Struct, kw_only=True, frozen=True):
    """Besides these, `baton up` takes its router's and its workers' settings. A field here replaces one of theirs."""

    context: Annotated[int, Meta(ge=0, le=64, description="How many context workers to run; 0 serves unsplit.")] = 1
    generation: Annotated[int, Meta(ge=1, le=64, description="How many generation workers to run.")] = 1
    redis: Annotated[
        str | None, Meta(description="The URL of a Redis to use. By default the fleet gets a private one.")
    ] = None
    name: Annotated[
        Annotated[str, Meta(pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]{0,63}\Z")] | None,
        Meta(description="A prefix for the workers' names, as in NAME-context-1. With --redis, by default random."),
    ] = None
    device_sharers: Annotated[
        Annotated[int, Meta(ge=1)] | None,
        Meta(description="How many workers divide the device's memory and cores. By default all that are run here."),
    ] = None
