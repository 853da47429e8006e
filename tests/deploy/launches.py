"""Runs the `baton` command as a user would, and watches what it prints and which processes it starts."""

import contextlib
import json
import os
import re
import subprocess
import sys
import time
import urllib.request

import psutil

from tests.fleet import eventually

BATON = [sys.executable, "-m", "baton_deploy"]
SIMULATED = ["--simulate", "--step-ms", "0", "--kv-cache-tokens", "4096"]


def environment(variables=None):
    return {name: value for name, value in os.environ.items() if not name.startswith("BATON_")} | (variables or {})


def refusal(*words, variables=None, baton=BATON):
    """The one line with which the command refuses."""
    done = subprocess.run(
        [*baton, *map(str, words)], env=environment(variables), capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 1, done.stderr
    assert "Traceback" not in done.stderr
    (line,) = (line for line in done.stderr.splitlines() if "error" in line.lower())
    assert line.startswith("baton: error: ") and done.stderr.endswith(line + "\n")
    return line


def is_running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def post(url, body):
    request = urllib.request.Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
    return urllib.request.urlopen(request, timeout=120)


class Launch:
    def __init__(self, process, log):
        self.process = process
        self._log = log

    @property
    def output(self):
        return self._log.read_text()

    @property
    def url(self):
        return self.wait_for(r"Serving \S+ at (\S+)")[1]

    def wait_for(self, pattern):
        eventually(lambda: re.search(pattern, self.output) or self.process.poll() is not None)
        found = re.search(pattern, self.output)
        assert found, self.output
        return found

    def children(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def child(self, text):
        (found,) = (child for child in self.children() if text in " ".join(child.cmdline()))
        return found

    def run_curl_line(self, variables=None):
        line = self.wait_for(r"  (curl .*)\n")[1]
        return json.loads(subprocess.check_output(f"{line} -sSf", shell=True, env=environment(variables)))


@contextlib.contextmanager
def launched(folder, *words, variables=None, baton=BATON):
    log = folder / f"{words[0]}-{time.monotonic_ns()}.log"
    with (
        log.open("w") as output,
        subprocess.Popen(
            [*baton, *map(str, words)], env=environment(variables), cwd=folder, stdout=output, stderr=output
        ) as process,
    ):
        try:
            yield Launch(process, log)
        finally:
            process.kill()
            print(log.read_text())
