"""A router of several processes is one router to its clients and its operator."""

import signal
import socket
from contextlib import suppress
from http.client import IncompleteRead

import psutil
import pytest

from tests.fleet import eventually
from tests.fleets.calls import Call, complete, prompt


def processes_of(router):
    found = []
    for child in psutil.Process(router.pid).children():
        with suppress(psutil.Error):
            found += [child] if "router" in child.cmdline() else []
    return found


def is_gone(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def refuses_connections(router):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", int(router.url.rpartition(":")[2]))) != 0


def start(fleet):
    router = fleet.start(context=0, processes=2).router
    eventually(lambda: router.log.count("The router listens") == 2)
    return router


def test_each_process_serves_a_dead_one_is_replaced_and_the_metrics_add_up(fleet):
    router = start(fleet)
    first, second = processes_of(router)
    for paused in (first, second):
        paused.suspend()
        eventually(lambda: router.request("/ready")[0] == 200)
        complete(router, prompt(20), 5)
        paused.resume()
    eventually(lambda: router.log.count(" request {") == 2)
    assert {line.split()[0] for line in router.log.splitlines() if " request {" in line} == {
        "[process-1]",
        "[process-2]",
    }

    first.kill()
    eventually(lambda: is_gone(first))
    complete(router, prompt(20), 5)
    eventually(lambda: router.log.count("The router listens") == 3)
    second.suspend()
    complete(router, prompt(20), 5)
    second.resume()
    assert router.metric("baton_output_tokens_total") == 20
    assert router.metric("baton_http_replies_total", status="200") == 4
    assert router.metric("baton_ready_workers", phase="generation") == 1

    survivors = processes_of(router)
    router.kill()
    eventually(lambda: all(map(is_gone, survivors)))


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGINT])
def test_sigterm_lets_a_stream_finish_and_sigint_does_not(fleet, how):
    router = start(fleet)
    processes, worker = processes_of(router), fleet.workers["generation-1"]
    eventually(lambda: router.request("/ready")[0] == 200)
    with Call(router, prompt(20), 400) as call:
        call.read(1)
        worker.signal(signal.SIGSTOP)
        router.signal(how)
        eventually(lambda: refuses_connections(router))
        worker.signal(signal.SIGCONT)
        with suppress(IncompleteRead):
            call.read()
        assert (len(call.choices[0]) == 400) == (how is signal.SIGTERM)
    eventually(lambda: router.exit_code is not None)
    assert router.exit_code == 0
    assert all(map(is_gone, processes))


def test_a_refusal_to_start_is_the_whole_routers_and_is_said_once(fleet):
    router = fleet.add_router(processes=2, api_keys_file=fleet.folder / "missing")
    eventually(lambda: router.exit_code is not None)
    assert router.exit_code == 1
    assert router.log.count("is not readable") == 1
