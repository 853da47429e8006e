"""The two phases on two workers, and all that can come between them."""

import asyncio
import json
import random
import shutil
import signal
import time

import pytest

from baton_shared.wire.messages import Accepted, Renew, Resume
from tests import checkpoints
from tests.fleet import Fleet, eventually
from tests.fleets.calls import Call, at_once, complete, completion, prompt, relay

REAL = {"simulate": False, "dtype": "float32"}


def test_the_phases_run_on_two_workers_and_only_missing_blocks_move(fleet):
    context, generation = fleet.start().workers.values()
    reply = complete(fleet.router, prompt(100), 10)
    assert (reply.context, reply.generation) == ("context-1", "generation-1")
    assert context.metric("baton_worker_computed_tokens_total") == 100
    assert generation.metric("baton_worker_computed_tokens_total") == 9
    assert generation.metric("baton_worker_pulled_blocks_total") == 7
    complete(fleet.router, prompt(100)[:96] + prompt(20, 1), 10)
    assert generation.metric("baton_worker_pulled_blocks_total") == 7 + 2


def test_a_long_prompts_blocks_move_while_it_is_still_computed(fleet):
    fleet.start(context=0)
    context, generation = fleet.add_worker("context", step_ms=250, step_tokens=256), fleet.workers["generation-1"]
    fleet.wait()
    with Call(fleet.router, prompt(1500), 3) as call:
        eventually(lambda: generation.metric("baton_worker_pulled_blocks_total"))
        assert context.metric("baton_worker_computed_tokens_total") < 1500
        assert len(call.read()) == 3
    assert generation.metric("baton_worker_computed_tokens_total") == 2
    fleet.wait_until_idle()


def test_the_first_token_does_not_wait_for_the_generation_worker(fleet):
    fleet.start(generation=0)
    fleet.add_worker("generation", max_running=1, step_ms=50)
    fleet.wait()
    with Call(fleet.router, prompt(10), 4000) as blocker:
        blocker.read(3)
        with Call(fleet.router, prompt(10, 1), 5) as call:
            assert len(call.read(1)) == 1


def test_a_full_context_worker_cancels_the_generation_phase(fleet):
    fleet.start(context=0)
    fleet.add_worker("context", name="busy", max_running=1, max_waiting=1, step_ms=10_000)
    fleet.wait()
    with Call(fleet.router, prompt(9, 1), 5), Call(fleet.router, prompt(9, 2), 5):
        eventually(lambda: fleet.status()["busy"]["running"] + fleet.status()["busy"]["waiting"] == 2)
        status, headers, _ = fleet.router.request("/v1/completions", completion(prompt(9, 3), 5))
        assert (status, "Retry-After" in headers) == (429, True)
        eventually(lambda: fleet.status()["generation-1"]["waiting"] == 2)


@pytest.mark.parametrize("role", ["context", "generation"])
def test_losing_one_phases_worker_moves_the_request(fleet, role):
    fleet.start(context=0)
    tokens = complete(fleet.router, prompt(600), 8, cache_salt="apart").tokens
    fleet.add_worker("context", name="context-1", step_ms=100, step_tokens=64)
    fleet.wait()
    with Call(fleet.router, prompt(600), 8) as call:
        eventually(lambda: fleet.status()["context-1"]["running"])
        fleet.workers[f"{role}-1"].kill()
        assert call.read() == tokens
    fleet.wait_until_idle()


def test_with_no_worker_left_the_client_gets_the_real_error(fleet):
    fleet.start(context=0)
    with Call(fleet.router, prompt(9), 4000) as call:
        call.read(3)
        fleet.workers["generation-1"].kill()
        call.read()
        assert "generation-1 was lost" in call.error["message"]
    assert fleet.router.request("/v1/completions", completion(prompt(9), 1))[0] == 503
    assert fleet.router.request("/ready")[0] == 503


def test_hanging_up_at_any_point_releases_every_block(fleet):
    fleet.redis.start()
    fleet.add_router()
    workers = [
        fleet.add_worker(role, max_running=3, step_tokens=256, lease_seconds=3600) for role in ("context", "generation")
    ]
    fleet.wait()

    def hang_up(seed):
        with Call(fleet.router, prompt(1000, seed), 3000, stream=seed % 2 == 0) as call:
            if seed % 4 == 0:
                call.read(1 + seed % 3)  # in the transfer, or just after it
            else:
                time.sleep(random.Random(seed).choice([0, 0.002, 0.01, 0.03, 0.1]))

    for first in range(0, 100, 5):
        at_once(hang_up, range(first, first + 5))
    fleet.wait_until_idle()
    assert workers[0].metric("baton_worker_leases") == 0
    assert 0 < workers[1].metric("baton_worker_computed_tokens_total") < 3000  # none ran on to its end


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=["dies", "freezes"])
def test_a_lost_router_leaves_nothing_behind(fleet, how):
    fleet.start(context=0, generation=0)
    context = fleet.add_worker("context", lease_seconds=3600)
    generation = fleet.add_worker("generation", max_running=1, step_ms=50)
    doomed = fleet.add_router()
    fleet.wait()
    with Call(doomed, prompt(50), 500) as running, Call(doomed, prompt(50, 1), 500) as leased:
        running.read(1), leased.read(1)
        eventually(lambda: all(worker["blocks"]["active"] for worker in fleet.status().values()))
        doomed.signal(how)
        fleet.wait_until_idle()
    assert generation.metric("baton_worker_computed_tokens_total") < 499  # Neither request has run to its end.
    assert context.metric("baton_worker_leases") == 0


def test_a_router_that_was_frozen_finishes_its_streams(fleet):
    fleet.start(generation=0)
    slow = fleet.add_worker("generation", name="slow", step_ms=100)
    fleet.wait()
    with Call(fleet.router, prompt(50), 300) as call:
        call.read(3)
        fleet.add_worker("generation")
        fleet.wait()
        fleet.router.signal(signal.SIGSTOP)
        eventually(lambda: "has been silent" in slow.log)
        fleet.router.signal(signal.SIGCONT)
        assert (call.read(), call.error) == (complete(fleet.router, prompt(50), 300).tokens, None)


async def test_a_pull_after_the_blocks_were_given_away_is_recomputed(fleet, tiny_model):
    fleet.redis.start()
    fleet.add_router()
    fleet.add_worker("context", name="context", kv_cache_tokens=256, lease_seconds=0.2, **REAL)
    puller = fleet.add_worker("generation", name="generation", kv_cache_tokens=256, **REAL)
    fleet.wait()
    async with relay(fleet, "context") as context, relay(fleet, "generation") as generation:
        await generation.send(generation.start("late", prompt(150), 12, "generation"))
        await generation.notice(Accepted)
        await context.send(context.start("late", prompt(150), 12, "context"))
        first = await context.tokens(1)
        await context.send(context.start("other", prompt(200, 1), 1))
        await context.tokens(1)
        await generation.send(Resume("late", {0: first}, context.source))
        assert first + await generation.tokens(11) == checkpoints.greedy(tiny_model, prompt(150), 12)
    assert puller.metric("baton_worker_failed_pulls_total") == 1


async def test_each_lease_expires_by_its_own_clock(fleet):
    fleet.start(context=0, generation=0)
    fleet.add_worker("context", name="context", lease_seconds=2)
    fleet.wait()
    async with relay(fleet, "context") as link:
        for request_id, length in (("renewed", 48), ("abandoned", 160)):
            await link.send(link.start(request_id, prompt(length, length), 5, "context"))
            await link.tokens(1)
        while (active := (await link.frame()).status.blocks.active) == 3 + 10:
            await link.send(Renew("renewed"))
        assert active == 3
        while (await link.frame()).status.blocks.active:
            pass


def test_a_router_renews_the_lease_of_a_request_that_has_to_wait(fleet):
    fleet.start(context=0, generation=0)
    context = fleet.add_worker("context", lease_seconds=1)
    fleet.add_worker("generation", max_running=1, step_ms=20)
    fleet.wait()
    with Call(fleet.router, prompt(10), 4000) as blocker:
        blocker.read(2)
        with Call(fleet.router, prompt(64, 1), 5) as call:
            call.read(1)
            blocker.read(120)
            assert context.metric("baton_worker_leases") == 1


async def test_a_lease_is_revoked_when_nothing_else_makes_room(fleet):
    fleet.start(context=0, generation=0)
    fleet.add_worker("context", name="context", kv_cache_tokens=256, lease_seconds=3600)
    fleet.wait()
    async with relay(fleet, "context") as link, asyncio.timeout(60):
        for seed in range(2):
            await link.send(link.start(str(seed), prompt(200, seed), 5, "context"))
            assert len(await link.tokens(1)) == 1


@pytest.mark.parametrize("field", ["dtype", "block_size", "weights", "template"])
def test_unlike_workers_exchange_no_blocks_and_the_log_names_the_field(fleet, tiny_model, tmp_path, field):
    (tmp_path / "other.jinja").write_text(checkpoints.CHATML + "{# another #}")
    change = {
        "dtype": lambda: {"dtype": "bfloat16"},
        "block_size": lambda: {"block_size": 32},
        "weights": lambda: {"model": checkpoints.build("llama", tmp_path / "other", seed=1)},
        "template": lambda: {"chat_template": tmp_path / "other.jinja"},
    }[field]()
    fleet.start(context=0, generation=0)
    generation = fleet.add_worker("generation", name="generation", kv_cache_tokens=512, **REAL)
    fleet.wait("generation")  # A fleet serves the weights that were ready first.
    fleet.add_worker("context", kv_cache_tokens=512, **REAL | change)
    eventually(lambda: field in fleet.router.log)
    reply = complete(fleet.router, prompt(100), 8)
    assert (reply.context, reply.tokens) == ("generation", checkpoints.greedy(tiny_model, prompt(100), 8))
    assert generation.metric("baton_worker_pulled_blocks_total") == 0


def test_a_router_needs_no_weights(fleet, tiny_model, tmp_path):
    bare = shutil.copytree(tiny_model, tmp_path / "bare", ignore=shutil.ignore_patterns("*.safetensors"))
    fleet.start(model=bare)
    assert len(complete(fleet.router, prompt(20), 3).tokens) == 3


@pytest.fixture(scope="module")
def unsplit_fleet(tiny_model, tmp_path_factory):
    with Fleet(tiny_model, tmp_path_factory.mktemp("unsplit"), dtype="float32", kv_cache_tokens=1024) as fleet:
        yield fleet.start(context=0)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("ending", ["end of text", "stop string", "one token", "two tokens"])
def test_an_answer_that_ends_at_once_is_as_when_unsplit(real_fleet, unsplit_fleet, ending, stream):
    letter = json.loads(real_fleet.router.request("/tokenize", {"prompt": "q"})[2])["tokens"][-1]
    fields, finish_reason, num_tokens = {
        "end of text": ({"logit_bias": {checkpoints.END_OF_TEXT_ID: 100}}, "stop", 1),
        "stop string": ({"logit_bias": {letter: 100}, "stop": "q"}, "stop", 1),
        "one token": ({"max_tokens": 1}, "length", 1),
        "two tokens": ({"max_tokens": 2}, "length", 2),
    }[ending]
    body = completion(prompt(70), 9, ignore_eos=False, cache_salt=f"{ending}{stream}") | fields
    if stream:
        body |= {"stream": True, "stream_options": {"include_usage": True}}

    def outcome(fleet):
        text = fleet.router.request("/v1/completions", body)[2]
        events = [json.loads(line.removeprefix("data: ")) for line in text.splitlines() if line.endswith("}")]
        choices = [choice for event in events for choice in event["choices"]]
        tokens = [token for choice in choices for token in choice.get("token_ids") or ()]
        return "".join(choice["text"] for choice in choices), tokens, choices[-1]["finish_reason"], events[-1]["usage"]

    split = outcome(real_fleet)
    assert split == outcome(unsplit_fleet)
    assert (len(split[1]), split[2], split[3]["completion_tokens"]) == (num_tokens, finish_reason, num_tokens)
    real_fleet.wait_until_idle()


def test_handed_off_blocks_are_no_cache_hit(real_fleet):
    assert [complete(real_fleet.router, prompt(300), 4, cache_salt="new").cached for _ in range(2)] == [0, 299]


def test_two_requests_with_the_same_client_id_are_both_served(simulated_fleet):
    headers = {"x-request-id": "same"}
    one, other = at_once(lambda seed: complete(simulated_fleet.router, prompt(30, seed), 200, headers), range(2))
    assert len(one.tokens) == len(other.tokens) == 200
    assert one.tokens != other.tokens
    assert len({one.id, other.id, "same"}) == 3


def test_a_frozen_context_worker_costs_only_a_recomputation(fleet):
    fleet.start(generation=0)
    generation = fleet.add_worker("generation", max_running=1)
    fleet.wait()
    tokens = complete(fleet.router, prompt(100, 1), 6, cache_salt="apart").tokens
    with Call(fleet.router, prompt(10), 4000) as blocker:
        blocker.read(2)
        with Call(fleet.router, prompt(100, 1), 6) as call:
            call.read(1)
            fleet.workers["context-1"].signal(signal.SIGSTOP)
            blocker.close()
            assert call.read() == tokens
    assert generation.metric("baton_worker_failed_pulls_total") == 1
