"""Fleets of real processes around a real Redis, for tests.

Members run the `baton` command in a fork of a process that has already done the imports, which saves seconds each.
"""

import json
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from contextlib import suppress
from itertools import count

import psutil
from prometheus_client.parser import text_string_to_metric_families

from baton_deploy.cli import main as cli
from baton_deploy.up.private_redis import find_server
from baton_worker.runner.simulator import Simulator

SECRET = "a secret for tests only"
PATIENCE_SECONDS = 120

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(
    [
        __name__,
        "baton_router.main",
        "baton_worker.main",
        "baton_worker.runner.loading.load",
        "transformers.models.auto.tokenization_auto",
        "transformers.models.llama.modeling_llama",
    ]
)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def eventually(condition, seconds=PATIENCE_SECONDS):
    """The first true value of `condition()`. The limit only keeps a broken test from hanging."""
    deadline = time.monotonic() + seconds
    while True:
        with suppress(ConnectionError, urllib.error.URLError):
            if value := condition():
                return value
        assert time.monotonic() < deadline, f"line {condition.__code__.co_firstlineno} never came true"
        time.sleep(0.02)


def _hang_steps_while(path):
    run = Simulator.run

    def run_later(self, step):
        while path.exists():
            time.sleep(0.05)
        return run(self, step)

    Simulator.run = run_later


def _run_baton(words, variables, log_path, hang_while):
    if hang_while:
        _hang_steps_while(hang_while)
    log = os.open(log_path, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.environ.update(variables)
    time.tzset()  # the fork has already read TZ
    sys.argv = ["baton", *words]
    cli.main()


class Member:
    """A router or a worker. `prefix` is a command to run it under, in a process of its own from the start.
    A simulated worker's steps hang while the file `hang_while` exists.
    """

    def __init__(self, name, words, variables, folder, url, tls, prefix, hang_while):
        self.name, self.url = name, url
        self._http = urllib.request.build_opener(
            urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=tls)
        )
        self._log_path = folder / f"{name}.log"
        self._log_path.touch()
        if prefix:
            with self._log_path.open("a") as log:
                command = [*prefix, sys.executable, "-m", "baton_deploy", *words]
                self._process = subprocess.Popen(command, env=os.environ | variables, stdout=log, stderr=log)
        else:
            self._process = _FORKS.Process(target=_run_baton, args=(words, variables, self._log_path, hang_while))
            self._process.start()
        self.pid = self._process.pid

    @property
    def log(self):
        return self._log_path.read_text()

    @property
    def exit_code(self):
        return self._process.poll() if isinstance(self._process, subprocess.Popen) else self._process.exitcode

    def signal(self, number):
        if self.exit_code is None:
            with suppress(psutil.NoSuchProcess):
                psutil.Process(self.pid).send_signal(number)

    def kill(self):
        self.signal(signal.SIGKILL)
        eventually(lambda: self.exit_code is not None)

    def request(self, path, body=None, headers=None):
        """The status, the headers and the text of the reply."""
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, {"content-type": "application/json"} | (headers or {}))
        try:
            reply = self._http.open(request, timeout=PATIENCE_SECONDS)
        except urllib.error.HTTPError as error:
            reply = error
        with reply:
            return reply.status, reply.headers, reply.read().decode()

    def metric(self, name, headers=None, **labels):
        """The sum of a metric's samples that have these labels."""
        families = text_string_to_metric_families(self.request("/metrics", headers=headers)[2])
        samples = (sample for family in families for sample in family.samples if sample.name == name)
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


class RedisServer:
    def __init__(self, folder, host="127.0.0.1", prefix=()):
        self.port = free_port()
        self.url = f"redis://{host}:{self.port}"
        options = ["--port", str(self.port), "--bind", host, "--protected-mode", "no", "--save", "", "--dir", folder]
        self.command = [*prefix, find_server(), *options]
        self._process = None

    def start(self):
        self._process = subprocess.Popen(self.command, stdout=subprocess.PIPE, text=True)
        assert any("ready to accept connections" in line.lower() for line in self._process.stdout)

    def signal(self, number):
        self._process.send_signal(number)

    def kill(self):
        if self._process:
            self._process.kill()
            self._process.communicate()
            self._process = None


class Fleet:
    """Keyword arguments are flags: `step_ms=0`, `simulate=True`, `api_key=["a", "b"]`."""

    def __init__(self, model, folder, **worker_flags):
        self.model, self.folder = str(model), folder
        self.redis = RedisServer(folder)
        self.routers, self.workers = [], {}
        self.tls = None  # what the test trusts, for members that listen with TLS
        self._worker_flags = worker_flags
        self._admin_headers = {}
        self._members = []
        self._numbers = count(1)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for member in self._members:
            member.signal(signal.SIGKILL)
        for member in self._members:
            member.kill()
            print(f"--- {member.name}\n{member.log[-4000:]}")
        self.redis.kill()

    @property
    def router(self):
        return self.routers[0]

    @property
    def url(self):
        return self.router.url

    def start(self, context=1, generation=1, **router_flags):
        """Redis, a router that takes any model name, and workers named context-1, generation-1 and so on."""
        self.redis.start()
        self.add_router(**router_flags)
        for role, number in (("context", context), ("generation", generation)):
            for index in range(1, number + 1):
                self.add_worker(role, name=f"{role}-{index}")
        self.wait()
        return self

    def add_router(self, **flags):
        if key := flags.get("admin_key"):
            self._admin_headers = {"x-api-key": key}
        self.routers.append(self._add("router", f"router-{next(self._numbers)}", {"served_model_name": "*"} | flags))
        return self.routers[-1]

    def add_worker(self, role, name=None, **flags):
        name = name or f"{role}-extra-{next(self._numbers)}"
        flags = {"role": role, "name": name, "threads": 1, **self._worker_flags, **flags}
        self.workers[name] = self._add("worker", name, flags)
        return self.workers[name]

    def status(self, router=None):
        """What /admin/fleet says, by worker name."""
        status, _, text = (router or self.router).request("/admin/fleet", headers=self._admin_headers)
        assert status == 200, text
        return {worker["name"]: worker for worker in json.loads(text)["workers"]}

    def wait(self, *names):
        """Until every router has these workers ready; by default, all that were added."""
        for member in [*self.routers, *(self.workers[name] for name in names or self.workers)]:
            for router in self.routers:

                def is_ready(member=member, router=router):
                    assert member.exit_code is None, member.log
                    status = self.status(router)
                    return member in self.routers or status.get(member.name, {}).get("state") == "ready"

                eventually(is_ready)

    def wait_until_idle(self):
        """Until no worker holds a request or an active block."""

        def is_idle():
            workers = self.status().values()
            for blocks in (worker["blocks"] for worker in workers):
                assert blocks["free"] + blocks["cached"] + blocks["active"] == blocks["total"]
            return not any(worker["running"] or worker["waiting"] or worker["blocks"]["active"] for worker in workers)

        eventually(is_idle)

    def _add(self, command, name, flags):
        model, prefix, hang_while = (
            flags.pop("model", self.model),
            flags.pop("prefix", ()),
            flags.pop("hang_while", None),
        )
        variables = {"BATON_SECRET": SECRET} | flags.pop("variables", {})
        flags = {"redis": self.redis.url, "host": "127.0.0.1", "port": free_port()} | flags
        words = [command, str(model)]
        for key, values in flags.items():
            for value in values if isinstance(values, list) else [values]:
                flag = "--" + key.replace("_", "-")
                words += [flag] if value is True else [] if value is False else [flag, str(value)]
        url = f"{'https' if 'tls_cert' in flags else 'http'}://{flags['host']}:{flags['port']}"
        self._members.append(Member(name, words, variables, self.folder, url, self.tls, prefix, hang_while))
        return self._members[-1]
