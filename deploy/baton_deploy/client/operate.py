"""The commands that operate a running fleet, through its router."""

import itertools
import json
import re
import sys
import time
from typing import Any

from prometheus_client.parser import text_string_to_metric_families

from baton_deploy.client.router_client import RouterClient, RouterError
from baton_deploy.settings import ClientSettings, DrainSettings, ScaleSettings, StatusSettings
from baton_shared.errors import StartupError
from baton_shared.wire.network import trusting

_WATCH_SECONDS = 1
_DRAIN_POLL_SECONDS = 0.1
_CLEAR_SCREEN = "\x1b[H\x1b[J"


def scale(settings: ScaleSettings) -> None:
    answer = _client(settings).ask("/admin/scale", {"role": settings.role, "count": settings.count}, timeout=None)
    print(f"{settings.role.capitalize()} workers: {', '.join(json.loads(answer)['workers']) or 'none'}.")


def drain(settings: DrainSettings) -> None:
    router = _client(settings)
    router.ask("/admin/drain", {"name": settings.name})
    print(f"{settings.name} is draining.", flush=True)
    while settings.name in router.names("draining"):
        time.sleep(_DRAIN_POLL_SECONDS)
    print(f"{settings.name} has left the fleet.")


def status(settings: StatusSettings) -> None:
    router = _client(settings)
    for refresh in itertools.count():
        try:
            report = _report(router)
            text = json.dumps(report) if settings.json else _table(report)
        except RouterError as error:
            if refresh == 0:
                raise
            # With --watch, keep going: the router may only be restarting.
            text = json.dumps({"error": str(error)}) if settings.json else str(error)
        redraws = settings.watch and not settings.json and sys.stdout.isatty()
        print(_CLEAR_SCREEN * redraws + text, flush=True)
        if not settings.watch:
            return
        time.sleep(_WATCH_SECONDS)


def _client(settings: ClientSettings) -> RouterClient:
    if not re.match(r"https?://[^/@]+(/|\Z)", settings.url):
        raise StartupError("--url must be http://HOST:PORT or https://HOST:PORT.")
    return RouterClient(settings.url, settings.admin_key, trusting(settings.tls_ca))


def _report(router: RouterClient) -> dict[str, Any]:
    workers = router.workers()
    for worker in workers:
        blocks = worker["blocks"]
        worker["cache_fill"] = (blocks["active"] + blocks["cached"]) / blocks["total"] if blocks["total"] else None
    families = text_string_to_metric_families(router.ask("/metrics").decode())
    samples = [sample for family in families for sample in family.samples]
    tokens = {
        kind: int(sum(sample.value for sample in samples if sample.name == f"baton_{kind}_total"))
        for kind in ("prompt_tokens", "cached_tokens", "output_tokens")
    }
    hit_rate = tokens["cached_tokens"] / tokens["prompt_tokens"] if tokens["prompt_tokens"] else None
    return {"workers": workers, **tokens, "hit_rate": hit_rate}


def _table(report: dict[str, Any]) -> str:
    words, figures = ("name", "role", "state"), ("running", "waiting", "queued_tokens", "cache_fill")
    columns = []
    for field in (*words, *figures, "weights"):
        cells = [field.upper().replace("_", " "), *(_cell(worker.get(field)) for worker in report["workers"])]
        pad = str.ljust if field in words else str.rjust
        columns.append([pad(cell, max(map(len, cells))) for cell in cells])
    rows = "\n".join(map("  ".join, zip(*columns, strict=True))) if report["workers"] else "No worker is in reach."
    notes = "".join(
        f"{worker['name']} gets no traffic. {worker['excluded']}\n"
        for worker in report["workers"]
        if worker.get("excluded")
    )
    return (
        f"{rows}\n\n{notes}Since this router started: {report['prompt_tokens']:,} prompt tokens, "
        f"hit rate {_cell(report['hit_rate'])}, {report['output_tokens']:,} output tokens."
    )


def _cell(value: str | int | float | None) -> str:
    match value:
        case float():
            return f"{value:.1%}"
        case int():
            return f"{value:,}"
    return value or "-"
