"""Virtual environments that hold what one of Baton's installs requires and nothing else.

They link to the packages of the environment that runs the tests, so making one takes no download.
"""

import sysconfig
import tomllib
import venv
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def required_distributions(extra="", leaves=()):
    """The canonical names of all that installing Baton with this extra brings in, less what `leaves` require."""
    seen, pending = set(), [(PROJECT["name"], ""), (PROJECT["name"], extra)]
    while pending:
        name, extra = wanted = pending.pop()
        if wanted in seen:
            continue
        seen.add(wanted)
        if name == PROJECT["name"]:
            lines = PROJECT["optional-dependencies"][extra] if extra else PROJECT["dependencies"]
        else:
            lines = [] if name in leaves else metadata.requires(name) or []
        for requirement in map(Requirement, lines):
            if not requirement.marker or requirement.marker.evaluate({"extra": extra}):
                pending += [(canonicalize_name(requirement.name), each) for each in ("", *requirement.extras)]
    return {name for name, _ in seen} - {PROJECT["name"]}


def make_environment(folder, extra=""):
    """Returns its site-packages. Baton itself is not in it yet."""
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    for distribution in map(metadata.distribution, required_distributions(extra)):
        for entry in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (packages / entry).exists():
                (packages / entry).symlink_to(distribution.locate_file(entry))
    return packages
