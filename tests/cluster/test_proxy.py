"""Streams through nginx, configured as the manual says."""

import json
from types import SimpleNamespace
from urllib.error import HTTPError

import pytest

from tests.cluster.tools import fetch, manual_example, needs, running
from tests.fleet import eventually, free_port
from tests.fleets.calls import Call, completion, prompt

pytestmark = [pytest.mark.slow, needs("nginx")]

_CONFIGURATION = """
daemon off; master_process off; pid {folder}/pid;
user root root;  # only looked up: the default names a group that not every system has
events {{}}
http {{
    access_log off; proxy_read_timeout 1s;
    {temporary}
    {server}
}}
"""


@pytest.fixture
def proxy(fleet, tmp_path):
    """In front of one worker, whose steps hang while the file `proxy.hang` exists."""
    fleet.redis.start()
    fleet.add_router(keep_alive_seconds=0.1, allow_keyless=True, admin_key="admin-key")
    fleet.add_worker("generation", hang_while=tmp_path / "hang")
    fleet.wait()
    address = f"127.0.0.1:{free_port()}"
    server = manual_example("baton.conf").replace("listen 80;", f"listen {address};")
    server = server.replace("10.0.0.1:8000", fleet.url.removeprefix("http://")).replace("server 10.0.0.2:8000;", "")
    assert address in server and "10.0.0." not in server
    modules = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    temporary = " ".join(f"{module}_temp_path {tmp_path};" for module in modules)
    (tmp_path / "nginx.conf").write_text(_CONFIGURATION.format(folder=tmp_path, temporary=temporary, server=server))
    with running(tmp_path / "nginx.log", "nginx", "-e", "stderr", "-p", tmp_path, "-c", tmp_path / "nginx.conf"):
        eventually(lambda: fetch(f"http://{address}/v1/models"))
        yield SimpleNamespace(url=f"http://{address}", hang=tmp_path / "hang")


def test_events_pass_at_once_and_keep_alives_outlast_the_idle_limit(proxy, fleet):
    proxy.hang.touch()
    with Call(proxy, prompt(40), 20) as call:
        # These few bytes would never fill a buffer, and they take longer than proxy_read_timeout.
        comments = (line for line in call.response if line.startswith(b":"))
        assert len(list(zip(range(15), comments, strict=False))) == 15
        proxy.hang.unlink()
        assert len(call.read()) == 20 and not call.error


def test_a_hang_up_reaches_the_worker(proxy, fleet):
    with Call(proxy, prompt(40), 4000) as call:
        call.read(3)
    fleet.wait_until_idle()
    (worker,) = fleet.workers.values()
    assert worker.metric("baton_worker_computed_tokens_total") < 4000


def test_large_bodies_pass_and_operators_routes_do_not(proxy):
    body = json.dumps(completion(prompt(40), 2)).encode() + b" " * 2**21
    assert json.load(fetch(f"{proxy.url}/v1/completions", body))["usage"]["completion_tokens"] == 2
    for path in ("/", "/metrics", "/admin/fleet"):
        with pytest.raises(HTTPError, match="404"):
            fetch(proxy.url + path)
