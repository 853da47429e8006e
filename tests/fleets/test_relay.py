"""A worker takes only envelopes that its own fleet has signed for it."""

import time
from unittest import mock

import aiohttp
import msgspec
import pytest

from baton_shared.rendering.chat import Chat, Controls
from baton_shared.sampling import Sampling
from baton_shared.wire.capabilities import CAPABILITIES
from baton_shared.wire.messages import Accepted, Failed, PromptScores
from baton_shared.wire.signing import Keyring, seal_envelope
from baton_worker.relay.outbox import SCORES_PER_FRAME
from tests.fleet import SECRET, eventually
from tests.fleets.calls import KEYRING, complete, prompt, relay


def sealed_at(offset):
    def seal(link, start):
        with mock.patch("time.time", return_value=time.time() + offset):
            return link.seal(start)

    return seal


def altered(link, start):
    envelope = link.seal(start)
    assert start.prompt in envelope
    return envelope.replace(start.prompt, start.prompt[::-1])


@pytest.mark.parametrize(
    ("make_envelope", "reason"),
    [
        (lambda link, start: msgspec.msgpack.encode(start), "unknown format"),
        (lambda link, start: link.seal(start)[:-32], "altered"),
        (lambda link, start: b"", "unsigned"),
        (altered, "altered"),
        (sealed_at(-61), "expired"),
        (sealed_at(3600), "expired"),
        (lambda link, start: seal_envelope(KEYRING, bytes(16), msgspec.msgpack.encode(start)), "misaddressed"),
        (
            lambda link, start: seal_envelope(Keyring("x" * 16), link.source.boot_id, msgspec.msgpack.encode(start)),
            "another secret",
        ),
    ],
)
async def test_a_bad_envelope_is_refused(simulated_fleet, make_envelope, reason):
    worker = simulated_fleet.workers["context-1"]
    computed = worker.metric("baton_worker_computed_tokens_total")
    refused = worker.metric("baton_worker_signature_refusals_total", reason=reason)
    async with relay(simulated_fleet, "context-1") as link:
        await link.socket.send_bytes(make_envelope(link, link.start("bad", prompt(20), 2)))
        assert await link.refusal() == reason
    assert worker.metric("baton_worker_signature_refusals_total", reason=reason) == refused + 1
    assert worker.metric("baton_worker_computed_tokens_total") == computed


async def test_an_envelope_is_good_once(simulated_fleet):
    async with relay(simulated_fleet, "context-1") as link, relay(simulated_fleet, "context-1") as other:
        envelope = link.seal(link.start("once", prompt(20), 3))
        await link.socket.send_bytes(envelope)
        assert len(await link.tokens(3)) == 3
        for connection in (other, link):
            await connection.socket.send_bytes(envelope)
            assert await connection.refusal() == "replayed"


async def test_without_an_envelope_a_worker_says_and_gives_nothing(simulated_fleet):
    worker = simulated_fleet.workers["context-1"]
    assert worker.request("/blocks", b"blocks, please")[0] == 403
    async with aiohttp.ClientSession() as session, session.ws_connect(f"{worker.url}/relay") as socket:
        await socket.send_str("hello")
        assert (await socket.receive()).extra == "unsigned"


async def test_the_worker_runs_the_guard_with_the_signed_key_set(simulated_fleet):
    controls = Controls(values={"typo": True})
    async with relay(simulated_fleet, "context-1") as link:
        await link.send(link.start("strict", prompt(9), 1, controls=msgspec.json.encode(controls)))
        assert "typo" in (await link.notice(Failed)).message
        injected = msgspec.structs.replace(controls, injected=frozenset({"typo"}))
        await link.send(link.start("injected", prompt(9), 1, controls=msgspec.json.encode(injected)))
        assert await link.notice(Accepted | Failed) == Accepted("injected")


async def test_the_worker_refuses_another_renderer_and_ids_that_it_would_not_render(simulated_fleet):
    worker = simulated_fleet.workers["context-1"]
    mismatches = worker.metric("baton_worker_render_mismatches_total")
    chat = msgspec.json.encode(Chat(messages=[{"role": "user", "content": "Hello"}]))
    async with relay(simulated_fleet, "context-1") as first_release:
        await first_release.send(first_release.start("older", prompt(9), 1, chat=chat))
        assert await first_release.notice(Accepted | Failed) == Accepted("older")
    async with relay(simulated_fleet, "context-1", CAPABILITIES) as link:
        await link.send(link.start("renderer", prompt(9), 1, renderer="another"))
        assert "renderer" in (await link.notice(Failed)).message
        await link.send(link.start("ids", prompt(9), 1, chat=chat))
        assert "other tokens" in (await link.notice(Failed)).message
    assert worker.metric("baton_worker_render_mismatches_total") == mismatches + 1


def test_a_worker_with_another_secret_gets_no_traffic(fleet):
    fleet.start(context=0)
    stranger = fleet.add_worker("context", variables={"BATON_SECRET": "not this fleet's secret"})
    eventually(lambda: "another secret" in fleet.router.log and "is ready" in stranger.log)
    assert {complete(fleet.router, prompt(20, seed), 2).context for seed in range(10)} == {"generation-1"}
    assert list(fleet.status()) == ["generation-1"]
    assert stranger.metric("baton_worker_computed_tokens_total") == 0


def test_members_on_either_side_of_a_rotation_work_together(fleet):
    new = "the secret that comes next"
    fleet.redis.start()
    fleet.add_router(variables={"BATON_SECRET": SECRET, "BATON_ACCEPTED_SECRET": new})
    fleet.add_router(variables={"BATON_SECRET": new, "BATON_ACCEPTED_SECRET": SECRET})
    fleet.add_worker("context", variables={"BATON_SECRET": SECRET, "BATON_ACCEPTED_SECRET": new})
    puller = fleet.add_worker("generation", variables={"BATON_SECRET": new, "BATON_ACCEPTED_SECRET": SECRET})
    fleet.wait()
    one, other = (complete(router, prompt(64), 5) for router in fleet.routers)
    assert one.tokens == other.tokens
    assert puller.metric("baton_worker_pulled_blocks_total") == 8


@pytest.mark.parametrize("place", [lambda start: start, lambda start: start["sampling"]], ids=["outer", "nested"])
async def test_a_request_with_an_unknown_field_is_refused_and_the_link_stays(simulated_fleet, place):
    async with relay(simulated_fleet, "context-1") as link:
        start = msgspec.msgpack.decode(msgspec.msgpack.encode(link.start("newer", prompt(9), 1)))
        place(start)["adapter"] = "french"
        await link.send(start)
        refusal = await link.notice(Accepted | Failed)
        assert isinstance(refusal, Failed)
        assert (refusal.request_id, refusal.status, "adapter" in refusal.message) == ("newer", 501, True)
        await link.send({"type": "Teleport", "request_id": "newest"})
        assert (await link.notice(Failed)).request_id == "newest"
        await link.send(link.start("plain", prompt(9), 3))
        assert len(await link.tokens(3)) == 3


async def test_a_long_prompts_scores_come_in_small_frames_before_its_first_token(simulated_fleet):
    sampling = Sampling(max_tokens=1, score_prompt=True, num_logprobs=2)
    async with relay(simulated_fleet, "context-1", CAPABILITIES) as link:
        await link.send(msgspec.structs.replace(link.start("scored", prompt(2000), 1), sampling=sampling))
        sizes = []
        while True:
            frame = await link.frame()
            sizes.append(sum(len(notice.scores) for notice in frame.notices if isinstance(notice, PromptScores)))
            if frame.outputs:
                break
    assert (sum(sizes), max(sizes)) == (1999, SCORES_PER_FRAME)
    logprobs = complete(simulated_fleet.router, prompt(2000), 1, echo=True, logprobs=2).body["choices"][0]["logprobs"]
    assert len(logprobs["token_logprobs"]) == 2001
