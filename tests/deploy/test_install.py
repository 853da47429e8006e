import json
import re
import shutil
import subprocess
import sys

import pytest
from packaging.utils import canonicalize_name

from tests.deploy.environments import PROJECT, ROOT, make_environment, required_distributions
from tests.deploy.launches import launched, post, refusal
from tests.fleet import SECRET, eventually, free_port

PACKAGE_PARENTS = ["shared", "router", "worker", "deploy"]


@pytest.fixture(scope="module")
def base_install(tmp_path_factory):
    """The `baton` command of an install without extras."""
    folder = tmp_path_factory.mktemp("base")
    (make_environment(folder) / "baton.pth").write_text("\n".join(str(ROOT / name) for name in PACKAGE_PARENTS))
    return [folder / "bin" / "python", "-m", "baton_deploy"]


@pytest.fixture
def clone(tmp_path):
    """A git repository with the files that an install is built from."""
    folder = tmp_path / "clone"
    for name in PACKAGE_PARENTS:
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", PROJECT["readme"], ".gitignore"):
        shutil.copy(ROOT / name, folder)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for words in (["init", "-q"], ["add", "."], [*author, "commit", "-qm", "Start"]):
        subprocess.run(["git", *words], cwd=folder, check=True)
    return folder


def test_every_requirement_is_pinned():
    pinned = re.findall(r"(?m)^([\w.-]+)==", (ROOT / "constraints.txt").read_text())
    # torch's own requirements differ from one of its builds to the next, and it pins them itself.
    unpinned = required_distributions("dev", leaves={"torch"}) - set(map(canonicalize_name, pinned))
    assert not unpinned


def test_a_router_serves_without_torch(base_install, tiny_model, tmp_path, fleet):
    assert subprocess.run([base_install[0], "-c", "import torch"], capture_output=True).returncode
    fleet.redis.start()
    fleet.add_worker("generation")
    port, variables = free_port(), {"BATON_SECRET": SECRET, "BATON_REDIS": fleet.redis.url}
    messages = [{"role": "user", "content": "Hi"}]
    body = {"model": str(tiny_model), "messages": messages, "max_tokens": 3, "ignore_eos": True}
    with launched(tmp_path, "router", tiny_model, "--port", port, variables=variables, baton=base_install) as router:
        router.wait_for("listens")
        reply = eventually(lambda: json.load(post(f"http://127.0.0.1:{port}/v1/chat/completions", body)))
    assert reply["usage"]["completion_tokens"] == 3


@pytest.mark.parametrize("command", ["worker", "up"])
def test_a_base_install_names_the_extra_that_workers_need(base_install, tiny_model, command):
    assert "pip install '.[worker]'" in refusal(command, tiny_model, baton=base_install)


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_outside_the_checkout_serves_a_chat(source, clone, tiny_model, tmp_path):
    folder, pip = tmp_path / "environment", [sys.executable, "-m", "pip"]
    make_environment(folder, "all")
    if source == "wheel":
        subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, clone], check=True)
        (wheel,) = tmp_path.glob("*.whl")
        requirement = f"{wheel}[all]"
    else:
        requirement = f"{PROJECT['name']}[all] @ git+file://localhost{clone}"  # older pips want a host here
    subprocess.run([*pip, "--python", folder / "bin" / "python", "install", requirement], check=True)
    shutil.rmtree(clone)
    with launched(tmp_path, "up", tiny_model, "--port", 0, baton=[folder / "bin" / "baton"]) as fleet:
        assert fleet.run_curl_line()["usage"]["completion_tokens"]
        assert fleet.child("context-1").cmdline()[0].startswith(str(folder))
