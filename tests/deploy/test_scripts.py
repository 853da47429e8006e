"""The scripts' own logic, with a Python that records what it is asked to install."""

import shutil
import subprocess
import sys

import pytest

from tests.deploy.environments import ROOT

RECORDING_PYTHON = f"""#!/bin/sh
case "$1 $2" in
  "-m venv") mkdir -p "$4/bin"; cp "$0" "$4/bin/python"; cp "$0" "$4/bin/baton" ;;
  "-m pip") echo "$*" >>"$INSTALLS"; sleep 0.2; exit "${{PIP_STATUS:-0}}" ;;
  -c*) exec '{sys.executable}' "$@" ;;
  *) printf '<%s>' "$@" ;;
esac
"""


class Clone:
    def __init__(self, folder):
        self.root, self._bin, self._installs = folder / "a fresh clone", folder / "bin", folder / "installs"
        for name in ("deploy/up", "deploy/router", "deploy/worker", "deploy/environment.sh", "tests/run"):
            (self.root / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, self.root / name)
        for name in ("pyproject.toml", "constraints.txt"):
            shutil.copy(ROOT / name, self.root)
        self._bin.mkdir()
        (self._bin / "python3").write_text(RECORDING_PYTHON)
        (self._bin / "python3").chmod(0o755)
        self._installs.touch()

    def start(self, script, *words, **variables):
        variables |= {"PATH": f"{self._bin}:/usr/bin:/bin", "INSTALLS": self._installs}
        return subprocess.Popen([self.root / script, *words], env=variables, stdout=subprocess.PIPE, text=True)

    def run(self, script, *words, **variables):
        return self.start(script, *words, **variables).communicate()[0]

    @property
    def installed(self):
        return [line.partition("-c constraints.txt ")[2] for line in self._installs.read_text().splitlines()]


@pytest.fixture
def clone(tmp_path):
    return Clone(tmp_path)


@pytest.mark.parametrize(("command", "wanted"), [("up", ".[all]"), ("router", "."), ("worker", ".[worker]")])
def test_a_script_installs_once_and_passes_its_arguments_on(clone, command, wanted):
    for _ in range(2):
        assert clone.run(f"deploy/{command}", "my model", "--port", "1") == f"<{command}><my model><--port><1>"
    assert clone.installed == [f"--editable {wanted}"]


def test_changed_requirements_and_a_failed_install_are_installed_again(clone):
    assert clone.run("deploy/router", PIP_STATUS="1") == ""
    assert clone.run("deploy/router") == "<router>"
    (clone.root / "constraints.txt").write_text("aiohttp==4\n")
    assert clone.run("deploy/router") == "<router>"
    assert len(clone.installed) == 3


def test_members_that_start_together_share_one_install(clone):
    workers = [clone.start("deploy/worker") for _ in range(3)]
    assert [worker.communicate()[0] for worker in workers] == ["<worker>"] * 3
    assert len(clone.installed) == 1


def test_slow_tests_run_only_with_full(clone):
    assert clone.run("tests/run") == "<-m><pytest><-m><not slow>"
    assert clone.run("tests/run", "-k", "a or b", "--full") == "<-m><pytest><-m><><-k><a or b>"
    assert clone.installed == ["--editable .[dev]", "--no-deps trl"]
