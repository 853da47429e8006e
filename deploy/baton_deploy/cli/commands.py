"""What each `baton` command does.

A command imports its code only when it runs, so that a router, for example, never loads a worker's libraries.
"""

import asyncio
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

from msgspec import Struct

from baton_deploy.cli.flags import Flag, flags_of, make_settings
from baton_deploy.client.saved_keys import with_saved_admin_key
from baton_deploy.settings import DrainSettings, FileSettings, RenderSettings, ScaleSettings, StatusSettings, UpSettings
from baton_router.settings import RouterSettings
from baton_shared.errors import StartupError
from baton_shared.wire.signing import Keyring
from baton_worker.settings import WorkerSettings

# The router's settings that affect a prompt. `baton render` takes these too.
_PROMPT_FIELDS = {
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
    example: str

    @property
    def operands(self) -> list[str]:
        return [flag.name for flag in self.flags if flag.required]


def up(values: dict[str, Any]) -> None:
    """Serve a model on this host: start a Redis, a router and workers."""
    _require_worker_extra(make_settings(WorkerSettings, values))
    from baton_deploy.up.launch import run

    run(values)


def router(values: dict[str, Any]) -> None:
    """Run a router, which serves the APIs and sends each request to workers."""
    settings, keyring = make_settings(RouterSettings, values), Keyring.from_environment()
    if settings.processes > 1:
        from baton_deploy.processes.router_processes import run

        asyncio.run(run(settings))
    else:
        from baton_router.main import serve

        serve(settings, keyring)


def worker(values: dict[str, Any]) -> None:
    """Run a worker, which loads the model and computes tokens."""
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
    """Show a fleet's workers, their load, how full their caches are, and the cache hit rate."""
    from baton_deploy.client import operate

    operate.status(make_settings(StatusSettings, with_saved_admin_key(values)))


def scale(values: dict[str, Any]) -> None:
    """Change how many context or generation workers a running `baton up` has."""
    from baton_deploy.client import operate

    operate.scale(make_settings(ScaleSettings, with_saved_admin_key(values)))


def drain(values: dict[str, Any]) -> None:
    """Have a worker finish its requests and exit."""
    from baton_deploy.client import operate

    operate.drain(make_settings(DrainSettings, with_saved_admin_key(values)))


def _require_worker_extra(settings: WorkerSettings) -> None:
    for module in ["psutil", "sortedcontainers", *([] if settings.simulate else ["numba", "torch"])]:
        if not find_spec(module):
            raise StartupError(
                f"A worker needs the [worker] extra, and {module} is missing. "
                "In Baton's checkout, run: pip install '.[worker]'"
            )


FILE_FLAGS = flags_of(FileSettings)  # every command takes these
COMMANDS = {
    # --context and --generation stand in for --role.
    "up": Command(
        up,
        [flag for flag in flags_of(UpSettings, RouterSettings, WorkerSettings) if flag.field != "role"],
        example="baton up HuggingFaceTB/SmolLM2-135M-Instruct --port 8000 --max-model-len 4096",
    ),
    "router": Command(
        router,
        flags_of(RouterSettings),
        example="BATON_SECRET=... baton router Qwen/Qwen3-8B --redis redis://10.0.0.1:6379",
    ),
    "worker": Command(
        worker,
        flags_of(WorkerSettings),
        example="BATON_SECRET=... baton worker Qwen/Qwen3-8B --role context "
        "--redis redis://10.0.0.1:6379 --host 10.0.0.2",
    ),
    "status": Command(status, flags_of(StatusSettings), example="baton status --url http://127.0.0.1:8000 --watch"),
    "scale": Command(scale, flags_of(ScaleSettings), example="baton scale generation 3"),
    "drain": Command(drain, flags_of(DrainSettings), example="baton drain generation-2"),
    "render": Command(
        render,
        [flag for flag in flags_of(RouterSettings) if flag.field in _PROMPT_FIELDS] + flags_of(RenderSettings),
        example="baton render Qwen/Qwen3-8B --request request.json",
    ),
}
