import json
import shlex
import subprocess
import sys

import psutil
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from msgspec import structs

from benchmarks.harness.client import BenchmarkError, Reply
from benchmarks.harness.compare import Side, compare
from benchmarks.harness.figures import measure, summarize
from benchmarks.harness.prose import Prose
from benchmarks.harness.workloads import WORKLOADS
from tests.deploy.environments import ROOT
from tests.deploy.launches import BATON, SIMULATED, launched
from tests.fleet import free_port
from tests.templates import model_folder, real_template, small_tokenizer

TOKENIZER = small_tokenizer("")
SMALL = structs.replace(WORKLOADS["agent"], conversations=2, turns=2, system_tokens=40, prompt_tokens=20)


def count(text):
    return len(TOKENIZER.encode(text, add_special_tokens=False))


def fake_server(on_request, *, lost_prompt_tokens=0, lost_output_tokens=0):
    """It tells `on_request` of each body but those that only ask whether it is awake."""

    async def chat(request):
        body = await request.json()
        usage = {"prompt_tokens": sum(count(message["content"]) for message in body["messages"])}
        usage["completion_tokens"] = body["max_tokens"]
        if body["messages"][0]["content"] != "Hello":
            on_request(body)
            usage["prompt_tokens"] -= lost_prompt_tokens
            usage["completion_tokens"] -= lost_output_tokens
        chunks = [{"choices": [{"delta": {"content": "a"}}]}] * body["max_tokens"] + [{"choices": [], "usage": usage}]
        return web.Response(text="".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks) + "data: [DONE]\n\n")

    app = web.Application()
    app.router.add_post("/v1/chat/completions", chat)
    return TestServer(app)


def side(name, server, **more):
    return Side(name=name, url=str(server.make_url("/v1")), **more)


def benchmark(folder, *words):
    command = [sys.executable, "-m", "benchmarks", *map(str, words), "--json", folder / "results.json"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads((folder / "results.json").read_text())["results"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return model_folder(tmp_path_factory.mktemp("model"), real_template("qwen2_5"), eos="<|im_end|>").folder


def test_prose_has_the_length_asked_for_and_follows_its_seed():
    prose = Prose(TOKENIZER, "a")
    for length in (0, 1, 7, 8, 100, 2048):
        assert count(prose.write(length)) == length
    assert Prose(TOKENIZER, "a").write(50) == Prose(TOKENIZER, "a").write(50) != Prose(TOKENIZER, "b").write(50)


async def test_sides_take_turns_on_the_same_text_which_is_new_in_each_round():
    seen = []
    async with (
        fake_server(lambda body: seen.append(("a", body["messages"][0]["content"]))) as first,
        fake_server(lambda body: seen.append(("b", body["messages"][0]["content"]))) as second,
    ):
        rounds = await compare([side("a", first), side("b", second)], SMALL, {}, 3, Prose(TOKENIZER, "seed"))
    names, systems = zip(*dict.fromkeys(seen), strict=True)
    assert "".join(names) == "ab" + "ab" + "ba" + "ab"  # a warm-up, then three rounds
    assert systems[::2] == systems[1::2] and len(set(systems)) == 4
    assert [figures["output_tokens"] for figures in rounds["a"] + rounds["b"]] == [2 * 2 * 48] * 6


async def test_long_prompts_intrude_on_the_mixed_streams():
    bodies = []
    async with fake_server(bodies.append) as server:
        (figures,) = (await compare([side("a", server)], WORKLOADS["mixed"], {}, 1, Prose(TOKENIZER, "")))["a"]
    assert [body["max_tokens"] for body in bodies[-8:]] == [192] * 4 + [1] * 4
    assert figures["prompt_tokens"] == 4 * 128 + 4 * 2000


@pytest.mark.parametrize("fault", ["lost_prompt_tokens", "lost_output_tokens"])
async def test_a_server_that_does_less_than_was_asked_fails_the_run(fault):
    async with fake_server(lambda _: None, **{fault: 1}) as server:
        with pytest.raises(ExceptionGroup) as failures:
            await compare([side("a", server)], SMALL, {}, 1, Prose(TOKENIZER, ""))
    assert failures.group_contains(BenchmarkError, match="but reports")


async def test_a_side_is_frozen_only_while_another_plays():
    with psutil.Popen(["cat"], stdin=subprocess.PIPE) as bystander:
        stopped = {"a": set(), "b": set()}

        def watch(name):
            return lambda _: stopped[name].add(bystander.status() == psutil.STATUS_STOPPED)

        async with fake_server(watch("a")) as first, fake_server(watch("b")) as second:
            sides = [side("a", first, freeze_pids=[bystander.pid]), side("b", second)]
            await compare(sides, SMALL, {}, 1, Prose(TOKENIZER, ""))
        assert stopped["a"] == {False} and True in stopped["b"]
        assert bystander.status() != psutil.STATUS_STOPPED


def test_figures_follow_from_the_replies():
    arrivals = [0.5 + 0.01 * number for number in range(49)] + [2.0]
    reply = Reply(text="", prompt_tokens=100, cached_tokens=64, output_tokens=50, arrivals=arrivals)
    assert measure([reply, reply], seconds=4, cpu_seconds=0.2) == pytest.approx(
        {
            "output_tokens_per_s": 25,
            "prompt_tokens_per_s": 50,
            "first_token_ms": 500,
            "prompt_tokens": 200,
            "cached_tokens": 128,
            "output_tokens": 100,
            "gap_median_ms": 10,
            "gap_p99_ms": 1020,
            "cpu_ms_per_request": 100,
            "cpu_us_per_token": 2000,
        }
    )


def test_a_ratio_is_taken_within_each_round_so_that_drift_cancels():
    speeds = {"ours": [2, 20, 9], "theirs": [1, 10, 100]}
    result = summarize("x", "speed", {name: [{"speed": each} for each in speeds[name]] for name in speeds})
    assert result.medians == {"ours": {"speed": 9}, "theirs": {"speed": 10}}
    assert result.ratios == {"theirs": {"speed": 2}}


@pytest.mark.slow
def test_every_workload_plays_against_a_fleet(model, tmp_path):
    with launched(tmp_path, "up", model, "--port", 0, *SIMULATED, "--kv-cache-tokens", 65536) as fleet:
        flags = ["--side", f"baton={fleet.url}", "--cpu", f"baton={fleet.child(' router').pid}", "--model", model]
        shape = ["--set", "conversations=2", "--set", "turns=2", "--set", "prompt_tokens=100"]
        results = benchmark(tmp_path, "compare", *WORKLOADS, *flags, *shape, "--rounds", 1, "--temperature", 1)
    assert [result["name"] for result in results] == [f"{name} at temperature 1" for name in WORKLOADS]
    assert all(result["headline"] in result["medians"]["baton"] for result in results)
    assert results[0]["medians"]["baton"]["cached_tokens"] > 1500


@pytest.mark.slow
def test_a_launch_is_timed_and_weighed_and_then_stopped(model, tmp_path):
    port = free_port()
    command = shlex.join([*BATON, "up", str(model), "--port", str(port), "--context", "0", *SIMULATED])
    flags = ["--side", f"baton=http://127.0.0.1:{port}", "--command", f"baton={command}", "--model", model]
    (result,) = benchmark(tmp_path, "launch", *flags, "--rounds", 2)  # the second needs the first one's port
    assert len(result["rounds"]["baton"]) == 2
    assert result["medians"]["baton"]["first_answer_s"] > 0 and result["medians"]["baton"]["loaded_mib"] > 50


@pytest.mark.slow
def test_a_soak_keeps_its_streams_generating_and_weighs_the_router(model):
    command = [sys.executable, "-m", "benchmarks.router", "soak", "--model", model, "--streams=20", "--minutes=0.1"]
    _, *samples = subprocess.run(command, cwd=ROOT, check=True, capture_output=True, text=True).stdout.splitlines()
    minute, num_generating, _, mib = map(float, samples[-1].split())
    assert (len(samples), minute, num_generating) == (11, 0.1, 20) and mib > 20
