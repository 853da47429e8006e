"""Other projects' programs, as the tests of deployments run them. Each listens on loopback or in a namespace."""

import os
import shutil
import subprocess
import urllib.request
from contextlib import contextmanager

import pytest

from tests.deploy.environments import ROOT

DEPLOY = ROOT / "deploy"
# No setting of the developer's reaches a program, least of all the address of their own cluster.
CLEAN = {"PATH": os.environ["PATH"], "KUBECONFIG": os.devnull}


def needs(*programs):
    missing = [program for program in programs if not shutil.which(program)]
    return pytest.mark.skipif(bool(missing), reason=f"needs {' and '.join(missing)} on PATH")


def run(*words, variables=None):
    """What the command prints. If it fails, a `RuntimeError` has its complaint."""
    done = subprocess.run(list(map(str, words)), env=CLEAN | (variables or {}), capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stdout + done.stderr)
    return done.stdout


@contextmanager
def running(log, *words, variables=None):
    with (
        log.open("w") as output,
        subprocess.Popen(list(map(str, words)), env=CLEAN | (variables or {}), stdout=output, stderr=output) as process,
    ):
        try:
            yield process
        finally:
            process.kill()
            print(f"--- {log.name}\n{log.read_text()[-3000:]}")


def fetch(url, data=None, headers=None, tls=None, method=None):
    """The open reply. A status other than 2xx raises `HTTPError`."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=tls))
    headers = {"content-type": "application/json"} | (headers or {})
    return opener.open(urllib.request.Request(url, data, headers, method=method), timeout=120)


def manual_example(file_name):
    """The manual's example that starts with a comment which names this file."""
    _, example = (ROOT / "docs" / "deployment.md").read_text().split(f"\n# {file_name}\n")
    return example.partition("```")[0]
