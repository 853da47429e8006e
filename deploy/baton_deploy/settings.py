"""The settings of the commands that are neither a router nor a worker."""

from typing import Annotated

from msgspec import Meta, Struct

from baton_router.admin.scaling import MAX_WORKERS
from baton_shared.messages import Role


class FileSettings(Struct, kw_only=True, frozen=True):
    config: Annotated[str | None, Meta(description="A TOML file of settings, whose keys are the flags' names.")] = None


class ClientSettings(Struct, kw_only=True, frozen=True):
    url: Annotated[str, Meta(description="The router's address.")] = "http://127.0.0.1:8000"
    admin_key: Annotated[str | None, Meta(description="The router's admin key, if it has one.")] = None
    tls_ca: Annotated[str | None, Meta(description="PEM certificates to trust when dialling the router.")] = None


class StatusSettings(ClientSettings, kw_only=True, frozen=True):
    watch: Annotated[bool, Meta(description="Show it again every second.")] = False
    json: Annotated[bool, Meta(description="Print a line of JSON instead of a table.")] = False


class ScaleSettings(ClientSettings, kw_only=True, frozen=True):
    role: Annotated[Role, Meta(description="The role to scale.")]
    count: Annotated[int, Meta(ge=0, le=MAX_WORKERS, description="How many workers it is to have.")]


class DrainSettings(ClientSettings, kw_only=True, frozen=True):
    name: Annotated[str, Meta(description="The worker, as `baton status` names it.")]


class RenderSettings(Struct, kw_only=True, frozen=True):
    request: Annotated[
        str | None, Meta(description="A file with the request's JSON. By default it is read from standard input.")
    ] = None


class UpSettings(Struct, kw_only=True, frozen=True):
    """Besides these, `baton up` takes its router's and its workers' settings. A field here replaces one of theirs."""

    context: Annotated[
        int, Meta(ge=0, le=MAX_WORKERS, description="How many context workers to run; 0 serves unsplit.")
    ] = 1
    generation: Annotated[int, Meta(ge=1, le=MAX_WORKERS, description="How many generation workers to run.")] = 1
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
