"""Clients that stop sending or reading, and a router that stops before they are done."""

import json
import signal
import socket
from contextlib import ExitStack

import psutil
import pytest

from tests.fleet import Fleet, eventually
from tests.fleets.calls import Call, complete, completion, prompt

PATIENCE_SECONDS = 40
# Each token of this request takes about a kilobyte, so that its reply soon fills the kernel's buffers.
WORDY = {"n": 16, "logprobs": 20}


def head(length, key="alice"):
    return f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nx-api-key: {key}\r\nContent-Length: {length}\r\n\r\n"


def wordy_request(key="alice", stream=True):
    body = json.dumps(completion(prompt(9), 1200, stream=stream, **WORDY))
    return head(len(body), key) + body


def send(router, text):
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.settimeout(PATIENCE_SECONDS)
    connection.connect(("127.0.0.1", int(router.url.rpartition(":")[2])))
    connection.sendall(text.encode())
    return connection


def is_open_at(router, connection):
    return any(each.raddr == connection.getsockname() for each in psutil.Process(router.pid).net_connections())


def statuses(router):
    lines = (line.partition(" INFO request ")[2] for line in router.log.splitlines())
    return [json.loads(line)["status"] for line in lines if line]


@pytest.fixture
def fleet(tiny_model, tmp_path):
    with Fleet(tiny_model, tmp_path, simulate=True, step_ms=0, kv_cache_tokens=2**17) as fleet:
        yield fleet


def test_a_client_that_stops_sending_is_dropped(fleet):
    router = fleet.start(0, 0, client_timeout_seconds=0.5).router
    idle, half_body = "GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n", head(100) + "{"
    for text, answer in (("", b""), (head(100)[:50], b""), (idle, b"HTTP/1.1 200")):
        with send(router, text) as connection:
            assert connection.makefile("rb").read()[:12] == answer
    for text in (half_body, half_body.replace("/v1/completions", "/admin/drain")):
        with send(router, text) as connection:
            reply = connection.recv(4096)
            assert reply.startswith(b"HTTP/1.1 408") and b"Connection: close" in reply


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_never_reads_is_dropped(fleet, stream):
    router = fleet.start(0, 1, client_timeout_seconds=0.5).router
    with send(router, wordy_request(stream=stream)) as connection:
        connection.recv(1)
        eventually(lambda: not is_open_at(router, connection), PATIENCE_SECONDS)
    assert eventually(lambda: statuses(router)) == [499]
    fleet.wait_until_idle()


def test_an_answer_may_take_longer_than_a_client_may(fleet, tmp_path):
    fleet.redis.start()
    router = fleet.add_router(client_timeout_seconds=0.5)
    fleet.add_worker("generation", step_ms=10)
    fleet.wait()
    assert len(complete(router, prompt(9), 120, **WORDY).tokens) == 120


def test_unfinished_uploads_count_against_their_own_tenant(fleet):
    router = fleet.start(0, 0, api_key=["alice", "bob"], admin_key="admin", tenant_buffer_bytes=250_000).router
    with ExitStack() as stack:
        keys = ["alice"] * 5 + ["bob"] * 2
        uploads = [stack.enter_context(send(router, head(100_001, key) + " " * 100_000)) for key in keys]
        eventually(lambda: statuses(router) == [429] * 3, PATIENCE_SECONDS)
        for upload in uploads:
            upload.sendall(b" ")
        answers = [int(upload.recv(12)[9:]) for upload in uploads]
    assert (sorted(answers[:5]), answers[5:]) == ([400, 400, 429, 429, 429], [400, 400])


@pytest.mark.slow
@pytest.mark.parametrize("stream", [False, True])
def test_unread_replies_count_against_their_own_tenant(fleet, stream):
    router = fleet.start(0, 1, api_key=["alice", "bob"], admin_key="admin", tenant_buffer_bytes=1024).router
    with ExitStack() as stack:
        readers = [stack.enter_context(send(router, wordy_request(key, stream))) for key in ("bob", "alice", "alice")]
        eventually(lambda: statuses(router) == [429], PATIENCE_SECONDS)
        eventually(lambda: sorted(is_open_at(router, reader) for reader in readers[1:]) == [False, True])
        assert is_open_at(router, readers[0])


def test_a_router_exits_whatever_its_clients_do(fleet):
    router = fleet.start(0, 1, drain_seconds=0.2).router
    with ExitStack() as stack:
        for text in ("", head(100)[:50], head(100) + "{"):
            stack.enter_context(send(router, text))
        for stream in (True, False):
            stack.enter_context(send(router, wordy_request(stream=stream))).recv(1)
        fleet.wait_until_idle()
        router.signal(signal.SIGTERM)
        eventually(lambda: router.exit_code == 0, PATIENCE_SECONDS)


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGINT], ids=lambda how: how.name)
def test_a_request_that_outlasts_the_router_gets_the_apis_error(fleet, how):
    fleet.redis.start()
    router = fleet.add_router(drain_seconds=0.2)
    fleet.add_worker("generation", step_ms=20)
    fleet.wait()
    with Call(router, prompt(9), 3000, stream=False) as whole, Call(router, prompt(9), 3000) as streamed:
        streamed.read(3)
        router.signal(how)
        streamed.read()
        assert streamed.error["type"] == "server_error" and whole.response.status == 503
    eventually(lambda: router.exit_code == 0)
    assert statuses(router) == [503, 503] and "Traceback" not in router.log
