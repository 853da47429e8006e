"""`baton status`, `baton scale` and `baton drain`, on running fleets."""

import json
import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from baton_deploy.cli.main import parse
from baton_shared.errors import StartupError
from tests.deploy.launches import BATON, SIMULATED, environment, is_running, launched, post, refusal
from tests.fleet import eventually, free_port

CHAT = {"model": "m", "messages": [{"role": "user", "content": "Hi " * 40}], "max_tokens": 30, "ignore_eos": True}


@pytest.fixture
def baton(capsys):
    """Runs a command in this process, and gives its output."""

    def run(url, line):
        capsys.readouterr()
        command, values = parse([*line.split(), "--url", url], {})
        command.run(values)
        return capsys.readouterr().out

    return run


@contextmanager
def load_on(url):
    """Clients that never pause, and none of whose requests may fail. Gives the workers that have generated for them."""
    is_over, workers = threading.Event(), set()

    def keep_asking():
        while not is_over.is_set():
            with post(f"{url}/v1/chat/completions", CHAT) as reply:
                assert json.load(reply)["usage"]["completion_tokens"] == CHAT["max_tokens"]
                workers.add(reply.headers["x-baton-generation-worker"])

    with ThreadPoolExecutor(8) as pool:
        clients = [pool.submit(keep_asking) for _ in range(8)]
        try:
            yield workers
        finally:
            is_over.set()
            for client in clients:
                client.result()


def test_status_shows_workers_load_cache_fill_and_hit_rate(fleet, baton):
    fleet.start(admin_key="root")
    assert "hit rate -," in baton(fleet.url, "status --admin-key root")
    usages = [json.loads(fleet.router.request("/v1/chat/completions", CHAT)[2])["usage"] for _ in range(2)]
    cached = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    fleet.wait_until_idle()

    report = json.loads(baton(fleet.url + "/v1/", "status --json --admin-key root"))
    assert report["hit_rate"] == cached / sum(usage["prompt_tokens"] for usage in usages) > 0
    blocks = fleet.status()["generation-1"]["blocks"]
    assert report["workers"][1]["cache_fill"] == blocks["cached"] / blocks["total"] > 0
    heading, _, row, *_, total = baton(fleet.url, "status --admin-key root").splitlines()
    assert heading.split()[:5] == ["NAME", "ROLE", "STATE", "RUNNING", "WAITING"]
    assert row.split()[:5] == ["generation-1", "generation", "ready", "0", "0"]
    assert f"hit rate {report['hit_rate']:.1%}, 60 output tokens" in total

    for line in ("status", "status --admin-key wrong", "drain context-1", "scale generation 2"):
        with pytest.raises(StartupError, match="--admin-key"):
            baton(fleet.url, line)
    with pytest.raises(StartupError, match="does not answer as a router does"):
        baton(fleet.workers["context-1"].url, "status")

    watch = [*BATON, "status", "--watch", "--json", "--url", fleet.url]
    variables = environment({"BATON_ADMIN_KEY": "root"})
    with subprocess.Popen(watch, env=variables, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as watcher:
        assert json.loads(watcher.stdout.readline())["cached_tokens"] == cached
        fleet.router.kill()
        eventually(lambda: "error" in json.loads(watcher.stdout.readline()))
        watcher.stdout.close()
        assert watcher.stderr.read() == b""


def test_a_missing_router_is_one_line():
    assert "No router answers at" in refusal("status", "--url", f"http://127.0.0.1:{free_port()}")


@pytest.mark.parametrize("url", ["localhost:8000", "redis://localhost", "http://user:hunter2@localhost"])
def test_an_address_that_is_no_routers_is_refused(url, baton):
    with pytest.raises(StartupError, match=r"^--url must be http://HOST:PORT or https://HOST:PORT\.$"):
        baton(url, "status")


def test_any_fleet_drains_under_load_but_only_baton_up_scales(fleet, baton):
    fleet.start(generation=2)
    with load_on(fleet.url) as workers:
        eventually(lambda: len(workers) == 2)
        for name in ("generation-1", "context-1"):
            assert baton(fleet.url, f"drain {name}").endswith(f"{name} has left the fleet.\n")
            assert name not in fleet.status()
        with pytest.raises(StartupError, match="would leave no ready worker"):
            baton(fleet.url, "drain generation-2")
    eventually(lambda: [worker.exit_code for worker in fleet.workers.values()] == [0, 0, None])
    assert fleet.router.metric("baton_failovers_total") == 0

    with pytest.raises(StartupError, match="No worker in reach has this name"):
        baton(fleet.url, "drain generation-1")
    with pytest.raises(StartupError, match="not started by `baton up`"):
        baton(fleet.url, "scale generation 2")
    for path, body in [("drain", {}), ("drain", b"{"), ("scale", {"role": "context", "count": -1})]:
        assert fleet.router.request(f"/admin/{path}", body)[0] == 400
    assert fleet.router.request("/admin/drain", {"name": "x"}, {"Origin": "http://example.com"})[0] == 403


def test_one_to_four_to_one_under_load_fails_no_request(tmp_path, tiny_model, baton):
    (tmp_path / "baton.toml").write_text(f'model = "{tiny_model}"\nserved-model-name = "m"\nport = 0\ncontext = 0')
    with launched(tmp_path, "up", "--config", "baton.toml", *SIMULATED, "--step-ms", 10) as fleet:
        with load_on(fleet.url) as workers:
            assert baton(fleet.url, "scale generation 4").count("generation-") == 4
            eventually(lambda: len(workers) == 4)
            added = [fleet.child(f"generation-{number}") for number in (2, 3, 4)]
            baton(fleet.url, "drain generation-2")
            fleet.wait_for("generation-2 has left")
            assert baton(fleet.url, "scale generation 1") == "Generation workers: generation-1.\n"
            assert not any(map(is_running, added))
            with pytest.raises(StartupError, match="would leave no ready worker"):
                baton(fleet.url, "scale generation 0")
        assert "Restarting" not in fleet.output and "Traceback" not in fleet.output


@pytest.mark.slow
def test_a_fleet_outlives_its_redis_its_router_and_a_refused_worker(tmp_path, tiny_model, baton):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    with launched(tmp_path, "up", model, "--port", 0, "--context", 0, "--served-model-name", "m", *SIMULATED) as fleet:
        url = fleet.url
        for seconds in (1, 2):
            eventually(lambda: any("redis.sock" in " ".join(child.cmdline()) for child in fleet.children()))
            fleet.child("redis.sock").kill()
            fleet.wait_for(f"redis was killed.* Restarting it in {seconds} s")
        fleet.child("baton_deploy router").kill()
        eventually(lambda: post(f"{url}/v1/chat/completions", CHAT))

        (model / "config.json").rename(model / "away")
        with pytest.raises(StartupError, match=r"has no config\.json"):
            baton(url, "scale context 2")
        (model / "away").rename(model / "config.json")
        assert baton(url, "scale context 1") == "Context workers: context-1.\n"
        with post(f"{url}/v1/chat/completions", CHAT) as reply:
            assert reply.headers["x-baton-context-worker"] == "context-1"

        fleet.child("context-1").kill()
        fleet.wait_for("context-1 was killed.* Restarting")
        assert baton(url, "scale context 0") == "Context workers: none.\n"
        assert len(fleet.children()) == 4 and "Traceback" not in fleet.output
