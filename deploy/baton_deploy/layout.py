"""Decides which members a one-host fleet has, and with which settings. No I/O."""

import secrets
import sys
from collections.abc import Mapping
from typing import Any

from msgspec import Struct

from baton_deploy.flags import as_variables, make_settings
from baton_deploy.settings import UpSettings
from baton_deploy.supervisor import Program
from baton_router.settings import RouterSettings
from baton_worker.settings import WorkerSettings

# -P keeps the current folder, and whatever modules lie in it, off the import path.
_BATON = [sys.executable, "-P", "-m", "baton_deploy"]


class Layout(Struct, frozen=True):
    router: RouterSettings
    workers: dict[str, WorkerSettings]  # by name

    def programs(self, secret: str) -> list[Program]:
        """The router, then the workers. Settings travel as variables; a worker's name is repeated for `ps`."""
        shared = {"BATON_SECRET": secret, "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
        router = Program(name="router", command=[*_BATON, "router"], variables=shared | as_variables(self.router))
        return [router] + [
            Program(
                name=name,
                command=[*_BATON, "worker", "--role", settings.role, "--name", name],
                variables=shared | as_variables(settings),
                may_leave=True,
            )
            for name, settings in self.workers.items()
        ]


def lay_out(up: UpSettings, values: Mapping[str, Any]) -> Layout:
    """`values` are the settings that were given, for the router and the workers alike."""
    router = dict(values)
    if "api_key" in values or "api_keys_file" in values:
        # The supervisor watches /admin/fleet, which any key closes to all but the admin key.
        router.setdefault("admin_key", secrets.token_urlsafe())
    worker = {**values, "port": 0, "device_sharers": up.device_sharers or up.context + up.generation}
    if "advertise" not in values:
        # No other host dials these workers, so their relay stays on loopback, which a public certificate does not name.
        worker = {field: value for field, value in worker.items() if field not in ("host", "tls_cert", "tls_key")}
    prefix = up.name or (up.redis and secrets.token_hex(3))
    workers = {}
    for role, count in (("context", up.context), ("generation", up.generation)):
        for number in range(1, count + 1):
            name = f"{prefix}-{role}-{number}" if prefix else f"{role}-{number}"
            workers[name] = make_settings(WorkerSettings, worker | {"role": role, "name": name})
    return Layout(make_settings(RouterSettings, router), workers)
