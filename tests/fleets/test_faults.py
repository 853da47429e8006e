"""No request is lost when members die, freeze, leave or come back."""

import json
import signal
import time
from collections import Counter
from contextlib import ExitStack

import pytest
import redis

from tests import checkpoints
from tests.fleet import Fleet, eventually
from tests.fleets.calls import Call, at_once, complete, completion, prompt

SCHEMA = {"type": "array", "items": {"type": "integer", "minimum": 0, "maximum": 99}, "minItems": 150, "maxItems": 150}


def busy_worker(fleet):
    return eventually(lambda: [name for name, worker in fleet.status().items() if worker["running"]])[0]


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 1, "seed": 5, "n": 3, "presence_penalty": 0.5, "repetition_penalty": 1.2},
        {
            "temperature": 1,
            "seed": 5,
            "ignore_eos": False,
            "response_format": {"type": "json_schema", "json_schema": {"name": "numbers", "schema": SCHEMA}},
        },
    ],
    ids=["sampled choices", "schema"],
)
def test_a_stream_survives_two_deaths_with_the_very_tokens_it_would_have_had(tiny_model, tmp_path, fields):
    with Fleet(tiny_model, tmp_path, dtype="float32", kv_cache_tokens=4096) as fleet:
        fleet.start(generation=3)
        undisturbed = complete(fleet.router, prompt(80), 500, **fields).choices
        with Call(fleet.router, prompt(80), 500, **fields) as call:
            call.read(10)
            fleet.workers[call.generation].kill()
            call.read(100)
            fleet.workers[busy_worker(fleet)].kill()
            call.read()
        assert (call.error, list(call.choices.values())) == (None, undisturbed)
        assert fleet.router.metric("baton_failovers_total") == 2
        fleet.wait_until_idle()


def test_a_request_is_not_retried_past_its_third_death(fleet):
    fleet.start(context=0, generation=4)
    with Call(fleet.router, prompt(9), 4000) as call:
        for _ in range(3):
            call.read(len(call.read(1)) + 20)
            fleet.workers[name := busy_worker(fleet)].kill()
            eventually(lambda name=name: name not in fleet.status())
        call.read()
    assert "was lost" in call.error["message"]
    assert len(complete(fleet.router, prompt(9), 3).tokens) == 3


def test_a_frozen_workers_stream_moves_and_the_worker_comes_back(fleet):
    fleet.start(context=0, generation=2)
    tokens = complete(fleet.router, prompt(9), 300).tokens
    with Call(fleet.router, prompt(9), 300) as call:
        call.read(3)
        frozen = fleet.workers[call.generation]
        frozen.signal(signal.SIGSTOP)
        assert call.read() == tokens
    frozen.signal(signal.SIGCONT)
    fleet.wait()
    fleet.wait_until_idle()


def test_a_worker_whose_step_hangs_is_unhealthy_and_its_streams_move(fleet, tmp_path):
    fleet.start(context=0, generation=0)
    stuck = fleet.add_worker("generation", hang_while=tmp_path / "hang")
    fleet.wait()
    tokens = complete(fleet.router, prompt(9), 600).tokens
    with Call(fleet.router, prompt(9), 600) as call:
        call.read(3)
        (tmp_path / "hang").touch()
        fleet.add_worker("generation")
        assert call.read() == tokens
    assert stuck.request("/health")[0] == 503
    (tmp_path / "hang").unlink()
    fleet.wait()
    assert stuck.request("/health")[0] == 200


def test_a_worker_that_waits_for_a_hung_peers_prefix_computes_it_itself(fleet, tmp_path):
    fleet.start(context=0, generation=0)
    fleet.add_worker("generation", name="stuck", hang_while=tmp_path / "hang")
    fleet.wait()
    complete(fleet.router, prompt(500, 1), 2)
    (tmp_path / "hang").touch()
    with Call(fleet.router, prompt(400), 3) as leader:
        eventually(lambda: fleet.status()["stuck"]["running"])
        fleet.add_worker("generation", name="sound")
        fleet.wait("sound")
        assert complete(fleet.router, prompt(400), 3).tokens == leader.read()


def test_a_stream_moves_to_a_worker_that_holds_less_and_ends_at_its_length(fleet):
    fleet.start(context=0)
    with Call(fleet.router, prompt(9), 4000) as call:
        call.read(1)
        fleet.add_worker("generation", max_model_len=2000)
        fleet.wait()
        fleet.workers["generation-1"].kill()
        assert (len(call.read()), call.error) == (2000 - 9, None)


def test_a_restarted_workers_entries_die_with_its_boot(fleet):
    fleet.start(context=0, generation=0)
    old = fleet.add_worker("context", name="old")
    fleet.add_worker("generation")
    fleet.wait()
    tokens = complete(fleet.router, prompt(200), 1).tokens
    old.kill()
    fleet.add_worker("context", name="new", port=old.url.rpartition(":")[2])
    fleet.wait("new")
    reply = complete(fleet.router, prompt(200), 1)
    assert (reply.context, reply.cached, reply.tokens) == ("new", 0, tokens)
    assert fleet.router.metric("baton_failovers_total") == 0


def test_members_wait_for_each_other_in_any_order(fleet):
    worker = fleet.add_worker("generation")
    eventually(lambda: "Waiting for Redis" in worker.log)
    router = fleet.add_router()
    eventually(lambda: router.request("/health")[0] == 200)
    assert router.request("/ready")[0] == router.request("/v1/completions", completion(prompt(9), 1))[0] == 503
    fleet.redis.start()
    fleet.wait()
    assert router.request("/ready")[0] == 200


def test_routers_serve_without_redis_and_workers_refill_it(fleet):
    fleet.start(context=2)
    first = complete(fleet.router, prompt(320), 2)
    fleet.redis.kill()
    eventually(lambda: "Waiting for Redis" in fleet.router.log)
    assert complete(fleet.router, prompt(320), 2).cached == 319
    meanwhile = complete(fleet.router, prompt(320, 1), 2)
    fleet.redis.start()
    with redis.Redis.from_url(fleet.redis.url) as client:
        for _ in range(2):
            eventually(lambda: sum(map(client.scard, client.keys("baton:1:hints:*"))) == 4 * 20)
            client.flushall()
    newcomer = fleet.add_router()
    fleet.wait()
    assert [complete(newcomer, prompt(320, seed), 2).context for seed in (0, 1)] == [first.context, meanwhile.context]


def test_the_table_holds_no_more_than_the_workers_do(fleet):
    fleet.start(context=0, generation=0)
    worker = fleet.add_worker("generation", kv_cache_tokens=256)
    fleet.wait()
    for seed in range(20):
        complete(fleet.router, prompt(64, seed), 1)
    with redis.Redis.from_url(fleet.redis.url) as client:
        eventually(lambda: list(map(client.scard, client.keys("baton:1:hints:*"))) == [17])
        worker.signal(signal.SIGTERM)
        eventually(lambda: worker.exit_code == 0)
        assert client.keys("baton:1:hints:*") == []


def test_ten_times_the_capacity_is_refused_and_what_is_admitted_finishes(fleet):
    fleet.start(generation=0)
    fleet.add_worker("generation", max_running=4, max_waiting=4, step_ms=20)
    fleet.wait()
    replies = at_once(lambda seed: fleet.router.request("/v1/completions", completion(prompt(20, seed), 60)), range(80))
    statuses = Counter(status for status, _, _ in replies)
    assert statuses.keys() == {200, 429}
    assert 8 <= statuses[200] < 40
    for status, headers, text in replies:
        assert json.loads(text)["usage"]["completion_tokens"] == 60 if status == 200 else headers["Retry-After"]
    fleet.wait_until_idle()


def test_a_client_that_does_not_read_delays_nobody(fleet):
    fleet.start(context=0, generation=0, keep_alive_seconds=0.05)
    fleet.add_worker("generation", step_ms=0)
    fleet.wait()
    with Call(fleet.router, prompt(9), 3000, n=8, logprobs=5) as slow:
        assert len(complete(fleet.router, prompt(9, 1), 3000).tokens) == 3000
        fleet.wait_until_idle()
        assert len(slow.read()) == 3000


def test_a_draining_worker_leaves_placement_finishes_its_work_and_exits(fleet):
    fleet.start(generation=0)
    generation = fleet.add_worker("generation", max_running=1, step_ms=10)
    fleet.wait()
    leaving = [fleet.workers["context-1"], generation]
    with Call(fleet.router, prompt(9), 400) as running:
        running.read(2)
        with Call(fleet.router, prompt(100, 1), 5) as leased:
            leased.read(1)
            for worker in leaving:
                worker.signal(signal.SIGTERM)
            eventually(lambda: [worker["state"] for worker in fleet.status().values()] == ["draining"] * 2)
            fleet.add_worker("generation", name="successor")
            fleet.wait("successor")
            assert complete(fleet.router, prompt(9, 2), 2).context == "successor"
            assert (len(running.read()), len(leased.read())) == (400, 5)
    eventually(lambda: [worker.exit_code for worker in leaving] == [0, 0])
    assert fleet.router.metric("baton_failovers_total") == 0
    assert "WARNING" not in generation.log + fleet.router.log


def test_what_outlasts_a_drain_moves(fleet):
    fleet.start(context=0, generation=0)
    leaving = fleet.add_worker("generation", drain_seconds=0.1, step_ms=100)
    fleet.wait()
    with Call(fleet.router, prompt(9), 300) as call:
        call.read(1)
        fleet.add_worker("generation")
        fleet.wait()
        leaving.signal(signal.SIGTERM)
        assert (len(call.read()), call.error) == (300, None)
    eventually(lambda: leaving.exit_code == 0)


def test_a_draining_router_finishes_its_requests_and_exits(fleet):
    fleet.start()
    with Call(fleet.router, prompt(9), 500) as streamed, Call(fleet.router, prompt(9), 500, stream=False) as whole:
        streamed.read(20)
        fleet.router.signal(signal.SIGTERM)
        assert streamed.read() == json.load(whole.response)["choices"][0]["token_ids"]
        assert len(streamed.choices[0]) == 500
        eventually(lambda: fleet.router.exit_code == 0)


def test_new_weights_roll_out_and_each_answer_stays_on_those_it_began_on(tiny_model, tmp_path):
    new_model = checkpoints.build("llama", tmp_path / "new", seed=1)
    with Fleet(tiny_model, tmp_path, dtype="float32", kv_cache_tokens=2048) as fleet:
        fleet.start(context=0, generation=2)
        fleet.add_worker(
            "generation", name="new", model=new_model, version_of=fleet.status()["generation-1"]["weights"]
        )
        fleet.wait()
        with ExitStack() as stack:
            calls = (stack.enter_context(Call(fleet.router, prompt(30, seed), 600)) for seed in range(6))
            seed, call = next((seed, call) for seed, call in enumerate(calls) if call.generation != "new")
            call.read(3)
            fleet.workers[call.generation].kill()
            assert call.read() == checkpoints.greedy(tiny_model, prompt(30, seed), 600)
        for name in ("generation-1", "generation-2"):
            fleet.workers[name].signal(signal.SIGTERM)
        eventually(lambda: list(fleet.status()) == ["new"])
        assert complete(fleet.router, prompt(30), 9).tokens == checkpoints.greedy(new_model, prompt(30), 9)


@pytest.mark.parametrize("seconds", [12, pytest.param(130, marks=pytest.mark.slow)])
def test_a_fleet_that_was_suspended_goes_on_where_it_was(fleet, seconds):
    fleet.start()
    members = [fleet.router, *fleet.workers.values(), fleet.redis]
    with Call(fleet.router, prompt(100), 300) as call:
        call.read(3)
        for member in members:
            member.signal(signal.SIGSTOP)
        time.sleep(seconds)  # past every limit of silence, and the table's expiry
        for member in members:
            member.signal(signal.SIGCONT)
        reply = complete(fleet.router, prompt(100), 300)
        assert (reply.context, reply.cached, reply.tokens) == ("context-1", 99, call.read())
    assert fleet.router.metric("baton_failovers_total") == 0
    fleet.add_router()
    fleet.wait()
