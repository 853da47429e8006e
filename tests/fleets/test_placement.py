"""The fleet acts as one cache."""

import json
from collections import Counter

import pytest

from tests import checkpoints
from tests.fleet import Fleet, eventually
from tests.fleets.calls import Call, at_once, complete, prompt


def computed(fleet):
    return sum(worker.metric("baton_worker_computed_tokens_total") for worker in fleet.workers.values())


def test_chats_that_share_a_system_prompt_spread_out_and_compute_it_once(fleet):
    fleet.start(context=0, generation=0)
    for _ in range(4):
        fleet.add_worker("generation", step_ms=30)
    fleet.wait()
    replies = at_once(lambda seed: complete(fleet.router, prompt(1600) + prompt(30, seed + 1), 40), range(64))
    assert sorted(reply.cached for reply in replies) == [0] + [1600] * 63
    assert computed(fleet) == 1600 + 64 * (30 + 39)
    shares = Counter(reply.generation for reply in replies)
    assert len(shares) == 4
    assert max(shares.values()) <= 24


def test_a_conversations_generated_blocks_serve_its_next_turn(real_fleet, tiny_model):
    history = prompt(100, 5)
    history += complete(real_fleet.router, history, 200, cache_salt="turns").tokens + prompt(10, 6)
    reply = complete(real_fleet.router, history, 5, cache_salt="turns")
    assert reply.cached == 299
    assert reply.tokens == checkpoints.greedy(tiny_model, history, 5)


def test_a_new_router_places_a_conversation_where_the_old_one_did(fleet):
    fleet.start(context=3, generation=3)
    prompts = [prompt(1000, seed) for seed in range(6)]
    firsts = [complete(fleet.router, token_ids, 3) for token_ids in prompts]
    assert len({reply.context for reply in firsts}) > 1
    stored = json.loads(
        fleet.router.request("/v1/responses", {"model": "any", "input": "Hi", "max_output_tokens": 16})[2]
    )
    fleet.wait_until_idle()
    newcomer = fleet.add_router()
    fleet.wait()
    for token_ids, first in reversed(list(zip(prompts, firsts, strict=True))):
        second = complete(newcomer, token_ids + first.tokens + prompt(9), 3)
        assert (second.context, second.generation) == (first.context, first.generation)
        assert second.cached >= 1000
    follow_up = {"model": "any", "input": "And?", "max_output_tokens": 16, "previous_response_id": stored["id"]}
    usage = json.loads(newcomer.request("/v1/responses", follow_up)[2])["usage"]
    assert usage["input_tokens"] > stored["usage"]["input_tokens"] + 16


def test_a_router_sees_the_load_that_another_has_placed(fleet):
    fleet.start(context=0, generation=2)
    other = fleet.add_router()
    fleet.wait()
    with Call(fleet.router, prompt(9), 4000, n=8) as call:
        eventually(lambda: fleet.status(other)[call.generation]["running"] == 8)
        assert call.generation not in {complete(other, prompt(9, seed), 1).generation for seed in range(1, 7)}


def test_auto_skips_the_context_worker_when_little_is_left_to_compute(fleet):
    fleet.start(disaggregate="auto")
    short, long, again = (complete(fleet.router, prompt(length, length), 3) for length in (50, 1000, 1000))
    assert [reply.context for reply in (short, long, again)] == ["generation-1", "context-1", "generation-1"]


def test_without_a_context_worker_the_headers_and_a_metric_show_both_phases_on_one(fleet):
    fleet.start()
    fleet.workers["context-1"].kill()
    eventually(lambda: "context-1" not in fleet.status())
    assert complete(fleet.router, prompt(50), 3).context == "generation-1"
    assert fleet.router.metric("baton_placements_total", mode="alone") == 1


def test_fleets_of_different_models_share_a_redis(fleet, tmp_path):
    fleet.start(context=0)
    with Fleet(checkpoints.build("qwen2", tmp_path / "qwen2"), tmp_path, simulate=True) as other:
        other.add_router(redis=fleet.redis.url)
        other.add_worker("generation", name="other", redis=fleet.redis.url)
        other.wait()
        eventually(lambda: "config" in fleet.router.log)
        assert [list(each.status()) for each in (fleet, other)] == [["generation-1"], ["other"]]


def test_a_reset_is_fleet_wide_and_safe_under_load(real_fleet, tiny_model):
    def cached():
        return complete(real_fleet.router, prompt(200), 2, cache_salt="reset").cached

    assert [cached(), cached()] == [0, 199]
    with Call(real_fleet.router, prompt(90, 1), 300) as call:
        call.read(3)
        status, _, text = real_fleet.router.request("/admin/cache/reset", b"")
        assert (status, sorted(json.loads(text)["workers"])) == (200, ["context-1", "generation-1"])
        assert call.read() == checkpoints.greedy(tiny_model, prompt(90, 1), 300)
    real_fleet.wait_until_idle()
    assert [worker["blocks"]["cached"] for worker in real_fleet.status().values()] == [0, 0]
    assert cached() == 0


@pytest.mark.parametrize("short", ["context", "generation"])
def test_a_prompt_is_placed_where_it_fits(fleet, short):
    fleet.start()
    fleet.add_worker(short, name="short", max_model_len=1000)
    fleet.wait()
    replies = [complete(fleet.router, prompt(1200, seed), 2) for seed in range(4)]
    assert {(reply.context, reply.generation) for reply in replies} == {("context-1", "generation-1")}
    replies = [complete(fleet.router, prompt(20, seed), 2) for seed in range(4, 8)]
    assert "short" in {getattr(reply, short) for reply in replies}


@pytest.mark.parametrize("context", [0, 1])
def test_an_answer_that_outgrows_its_worker_goes_on_at_a_larger_one(fleet, context):
    fleet.start(context=context)
    fleet.add_worker("generation", name="short", max_model_len=100)
    fleet.wait()
    replies = [complete(fleet.router, prompt(90), 40, n=2, cache_salt=str(turn)) for turn in range(4)]
    assert fleet.router.metric("baton_moves_total") == 2
    assert all(reply.choices == replies[0].choices for reply in replies)
    assert [len(tokens) for tokens in replies[0].choices] == [40, 40]
    fleet.wait_until_idle()


def test_a_prompt_avoids_the_worker_whose_memory_is_full(fleet):
    fleet.start(generation=0)
    fleet.add_worker("generation", name="full", kv_cache_tokens=4096, step_ms=50)
    fleet.wait()
    with Call(fleet.router, prompt(3000), 1000) as long:
        long.read(2)
        fleet.add_worker("generation", name="busy", step_ms=50)
        fleet.wait()
        with Call(fleet.router, prompt(9, 1), 1000, n=16) as many:
            many.read(2)
            assert many.generation == "busy"
            with Call(fleet.router, prompt(2000, 2), 2) as call:
                assert call.generation == "busy"


@pytest.mark.parametrize("context", [0, 1])
def test_a_request_that_waits_for_room_moves_to_a_worker_that_has_some(fleet, context):
    fleet.start(context=context, generation=0)
    full = fleet.add_worker("generation", name="full", kv_cache_tokens=4096, step_ms=20)
    fleet.wait()
    with Call(fleet.router, prompt(3000), 1000) as long:
        long.read(2)
        with Call(fleet.router, prompt(2000, 1), 5) as waiting:
            assert waiting.generation == "full"
            fleet.add_worker("generation")
            assert len(waiting.read()) == 5
        assert fleet.status()["full"]["running"] == 1
        assert full.metric("baton_worker_preemptions_total") == 0
    assert waiting.choices[0] == complete(fleet.router, prompt(2000, 1), 5).tokens
    assert fleet.router.metric("baton_failovers_total") == 0
    fleet.wait_until_idle()


def test_output_tokens_are_counted_while_the_stream_runs(fleet):
    fleet.start(context=0)
    with Call(fleet.router, prompt(9), 4000) as call:
        num_read = len(call.read(20))
        assert num_read <= fleet.router.metric("baton_output_tokens_total") < 4000
