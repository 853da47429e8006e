"""What each `baton` command does. Each imports what it runs only once chosen, so none loads another's libraries."""

import asyncio
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

from msgspec import Struct

from baton_deploy.cli.flags import Flag, flags_of, make_settings
from baton_deploy.settings import DrainSettings, RenderSettings, ScaleSettings, StatusSettings, UpSettings
from baton_router.settings import RouterSettings
from baton_shared.errors import StartupError
from baton_shared.signing import Keyring
from baton_worker.settings import WorkerSettings

_SHAPE_PROMPTS = {
    "model",
    "revision",
    "chat_template",
    "default_chat_template_kwargs",
    "allow_unused_chat_template_kwargs",
    "images",
}


class Command(Struct, frozen=True):
    run: Callable[[dict[str, Any]], None]  # takes the values that were given; its docstring is the command's help
    flags: list[Flag]

    @property
    def operands(self) -> list[str]:
        return [flag.name for flag in self.flags if flag.required]


def up(values: dict[str, Any]) -> None:
    """Run a Redis, a router and workers on this host."""
    _require_worker_extra(make_settings(WorkerSettings, values))
    from baton_deploy.up.launch import run

    run(values)


def router(values: dict[str, Any]) -> None:
    """Run one router of a fleet."""
    settings, keyring = make_settings(RouterSettings, values), Keyring.from_environment()
    if settings.processes > 1:
        from baton_deploy.processes.router_processes import run

        asyncio.run(run(settings))
    else:
        from baton_router.main import serve

        serve(settings, keyring)


def worker(values: dict[str, Any]) -> None:
    """Run one worker of a fleet."""
    settings = make_settings(WorkerSettings, values)
    _require_worker_extra(settings)
    keyring = Keyring.from_environment()
    from baton_worker.main import serve

    serve(settings, keyring)


def render(values: dict[str, Any]) -> None:
    """Show the prompt that a Chat Completions request becomes, and whether the next turn could reuse its cache."""
    from baton_deploy.cli.render import run

    run(make_settings(RenderSettings, values), make_settings(RouterSettings, values))


def status(values: dict[str, Any]) -> None:
    """Show a fleet's workers, their load and cache fill, and the hit rate."""
    from baton_deploy.client import operate

    operate.status(make_settings(StatusSettings, values))


def scale(values: dict[str, Any]) -> None:
    """Start or drain workers of a running `baton up`, until a role has so many."""
    from baton_deploy.client import operate

    operate.scale(make_settings(ScaleSettings, values))


def drain(values: dict[str, Any]) -> None:
    """Have a worker finish its requests and exit."""
    from baton_deploy.client import operate

    operate.drain(make_settings(DrainSettings, values))


def _require_worker_extra(settings: WorkerSettings) -> None:
    for module in ["psutil", "sortedcontainers", *([] if settings.simulate else ["numba", "torch"])]:
        if not find_spec(module):
            raise StartupError(
                f"A worker needs the [worker] extra, and {module} is missing. "
                "In Baton's checkout, run: pip install '.[worker]'"
            )


COMMANDS = {
    # --context and --generation stand in for --role.
    "up": Command(up, [flag for flag in flags_of(UpSettings, RouterSettings, WorkerSettings) if flag.field != "role"]),
    "router": Command(router, flags_of(RouterSettings)),
    "worker": Command(worker, flags_of(WorkerSettings)),
    "status": Command(status, flags_of(StatusSettings)),
    "scale": Command(scale, flags_of(ScaleSettings)),
    "drain": Command(drain, flags_of(DrainSettings)),
    "render": Command(
        render, [flag for flag in flags_of(RouterSettings) if flag.field in _SHAPE_PROMPTS] + flags_of(RenderSettings)
    ),
}
