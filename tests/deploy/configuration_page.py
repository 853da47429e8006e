"""The tables of docs/configuration.md, from the real flags. Run this module to update them."""

import re

from baton_deploy.cli.flags import by_group, flags_of
from baton_deploy.settings import ClientSettings, RenderSettings, StatusSettings, UpSettings
from baton_router.settings import RouterSettings
from baton_shared.settings import MemberSettings
from baton_worker.settings import WorkerSettings
from tests.deploy.environments import ROOT

PAGE = ROOT / "docs" / "configuration.md"
_SHARED = flags_of(MemberSettings)
_SECTIONS = {
    "Routers and workers": _SHARED,
    "`baton router`": [flag for flag in flags_of(RouterSettings) if flag not in _SHARED],
    "`baton worker`": [flag for flag in flags_of(WorkerSettings) if flag not in _SHARED],
    "`baton up`": flags_of(UpSettings),
    "`baton status`, `baton scale` and `baton drain`": flags_of(ClientSettings),
    "`baton status` alone": [flag for flag in flags_of(StatusSettings) if flag not in flags_of(ClientSettings)],
    "`baton render`": flags_of(RenderSettings),
}


def with_real_tables(page):
    for heading, flags in _SECTIONS.items():
        rows = ["| Flag | Values | Default | Meaning |", "|---|---|---|---|"]
        for group, members in by_group(flags).items():
            rows += [f"| **{group.value}** | | | |"] if len(flags) > 5 else []
            rows += map(_row, members)
        page = with_table(page, heading, rows)
    return page


def with_table(page, heading, rows):
    """Replaces the first table under this heading."""
    table = re.compile(rf"(?ms)^##+ {heading}$.*?^(\|.*?)(?=\n\n|\n\Z)").search(page)
    return page[: table.start(1)] + "\n".join(rows) + page[table.end(1) :]


def as_markdown(text):
    """Puts flags, routes and field names in backticks."""
    return re.sub(r"--[a-z-]*[a-z]|/[a-z/]+\*|\*|\b\w+_\w+", r"`\g<0>`", text)


def _row(flag):
    values = re.sub(r"\^.*", r"`\g<0>`", flag.expects) + ("; repeatable" if flag.repeatable else "")
    default = flag.default_text and f"`{flag.default_text}`"
    meaning = as_markdown(flag.description)
    return f"| `{flag.name}` | {values} | {default} | {meaning} |"


if __name__ == "__main__":
    PAGE.write_text(with_real_tables(PAGE.read_text()))
