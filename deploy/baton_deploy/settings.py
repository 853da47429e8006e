"""The settings of the commands that are neither a router nor a worker."""

from typing import Annotated

from msgspec import Meta, Struct

from baton_router.admin.scaling import MAX_WORKERS
from baton_shared.settings import Group, setting
from baton_shared.wire.messages import Role


class FileSettings(Struct, kw_only=True, frozen=True):
    config: Annotated[
        str | None, setting(Group.GENERAL, "A TOML file of settings. Its keys are the names of the flags.")
    ] = None


class ClientSettings(Struct, kw_only=True, frozen=True):
    url: Annotated[str, setting(Group.NETWORK, "The router's address.")] = "http://127.0.0.1:8000"
    admin_key: Annotated[str | None, setting(Group.SECURITY, "The router's admin key, if it has one.")] = None
    tls_ca: Annotated[
        str | None, setting(Group.SECURITY, "A PEM file with the certificates to trust when connecting to the router.")
    ] = None


class StatusSettings(ClientSettings, kw_only=True, frozen=True):
    watch: Annotated[bool, setting(Group.GENERAL, "Refresh the status every second.")] = False
    json: Annotated[bool, setting(Group.GENERAL, "Print a line of JSON instead of a table.")] = False


class ScaleSettings(ClientSettings, kw_only=True, frozen=True):
    role: Annotated[Role, setting(Group.FLEET, "The role to scale: context or generation.")]
    count: Annotated[int, setting(Group.FLEET, "How many workers that role should have.", ge=0, le=MAX_WORKERS)]


class DrainSettings(ClientSettings, kw_only=True, frozen=True):
    name: Annotated[str, setting(Group.FLEET, "The worker's name, as `baton status` shows it.")]


class RenderSettings(Struct, kw_only=True, frozen=True):
    request: Annotated[
        str | None, setting(Group.PROMPTS, "A file with the request's JSON. By default it is read from standard input.")
    ] = None


class UpSettings(Struct, kw_only=True, frozen=True):
    """`baton up` also takes the router's and the workers' settings. A field here overrides theirs of the same name."""

    context: Annotated[
        int,
        setting(
            Group.FLEET,
            "How many context (prefill) workers to run. With 0, the generation workers run both phases.",
            ge=0,
            le=MAX_WORKERS,
        ),
    ] = 1
    generation: Annotated[
        int, setting(Group.FLEET, "How many generation (decode) workers to run.", ge=1, le=MAX_WORKERS)
    ] = 1
    redis: Annotated[
        str | None, setting(Group.FLEET, "The URL of an existing Redis to use. By default a private one is started.")
    ] = None
    name: Annotated[
        Annotated[str, Meta(pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]{0,63}\Z")] | None,
        setting(
            Group.FLEET,
            "A prefix for the workers' names, as in NAME-context-1. By default there is none, or a random one if "
            "--redis is given.",
        ),
    ] = None
    device_sharers: Annotated[
        Annotated[int, Meta(ge=1)] | None,
        setting(
            Group.DEVICE,
            "How many workers each device's memory and cores are divided among. By default it is the number that "
            "start on the device. A higher number leaves room to add workers later.",
        ),
    ] = None
