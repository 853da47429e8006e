"""What every route does alike: limits, headers, errors, keep-alives and hang-ups."""

import asyncio
import codecs
import json
import threading

import anthropic
import openai
import pytest
from prometheus_client import REGISTRY

from baton_shared.errors import RequestError
from tests.router.apis.scripted import (
    BODIES,
    CHAT,
    COMPLETIONS,
    GENERATING,
    HELLO,
    MESSAGES,
    RENDERING,
    RESPONSES,
    events_of,
)

every_api = pytest.mark.parametrize("path", GENERATING)
both_ways = pytest.mark.parametrize("stream", [False, True])


async def client_stream(router, path):
    create = {
        CHAT: router.openai.chat.completions.create,
        COMPLETIONS: router.openai.with_options(
            _extra_kwargs={"_strict_response_validation": False}
        ).completions.create,
        MESSAGES: router.anthropic.messages.create,
        RESPONSES: router.openai.responses.create,
    }[path]
    return await create(model="tiny", stream=True, **BODIES[path])


@every_api
@both_ways
async def test_a_reply_names_its_request_and_its_workers(router, path, stream):
    headers = (await router.post(path, headers={"x-request-id": "mine"}, stream=stream)).headers
    assert headers["x-request-id"] == router.rendered.id != "mine"
    assert (headers["x-baton-context-worker"], headers["x-baton-generation-worker"]) == ("context-1", "generation-1")
    assert headers["content-type"] == ("text/event-stream" if stream else "application/json")


@every_api
async def test_the_budget_is_cut_to_what_the_prompt_leaves(router, path):
    await router.accepted(path, max_tokens=32000, max_output_tokens=32000)
    assert len(router.rendered.prompt) + router.rendered.sampling.max_tokens == 8192
    router.fleet.max_model_len = len(router.rendered.prompt) + 1
    await router.accepted(path)
    assert router.rendered.sampling.max_tokens == 1
    router.fleet.max_model_len -= 1
    await router.refused(path, stream=True)


@every_api
@pytest.mark.parametrize("status", [429, 503])
async def test_a_full_or_absent_fleet_says_when_to_retry(router, path, status):
    router.fleet.refusals[0] = RequestError("Not now.", status=status)
    reply = await router.post(path, stream=True)
    assert (reply.status_code, reply.headers["retry-after"], reply.json()["error"]["message"]) == (
        status,
        "1",
        "Not now.",
    )


@every_api
async def test_a_failure_before_the_first_token_is_an_http_error(router, path):
    router.fleet.interruptions[0] = RequestError("Lost.", status=502)
    assert (await router.post(path, stream=True)).status_code == 502


@every_api
async def test_a_failure_after_three_tokens_is_raised_by_the_client(router, path):
    router.fleet.interruptions[3] = RequestError("Lost.", status=502)
    events = []
    with pytest.raises(anthropic.APIError if path == MESSAGES else openai.APIError, match="Lost"):
        async for event in await client_stream(router, path):
            events.append(event)
    assert len(events) >= 3


async def test_a_failed_response_ends_with_its_own_event(router):
    router.fleet.interruptions[3] = RequestError("Lost.", status=502)
    last = (await router.accepted(RESPONSES, stream=True))[-1]
    assert (last["type"], last["response"]["error"]) == (
        "response.failed",
        {"code": "server_error", "message": "Lost."},
    )


@both_ways
async def test_a_fault_of_the_router_is_logged_without_its_message(router, stream, caplog):
    router.fleet.interruptions[3] = ValueError(" ".join(["private", "words"]))
    reply = await router.post(CHAT, stream=stream)
    error = (events_of(reply.text)[-1] if stream else reply.json())["error"]
    assert error["type"] == "server_error" and router.rendered.id in error["message"]
    assert router.rendered.id in caplog.text and "private words" not in caplog.text + reply.text


@pytest.mark.parametrize(
    ("path", "sign"),
    [(CHAT, ": keep-alive"), (MESSAGES, "event: ping"), (RESPONSES, "event: response.in_progress")],
)
@pytest.mark.parametrize("place", [0, 2])
async def test_a_silent_stream_is_kept_alive_and_loses_nothing(serve, path, sign, place):
    router = await serve(keep_alive_seconds=0.005)
    router.fleet.interruptions[place] = go_on = asyncio.Event()
    lines = []
    async with router.http.stream("POST", router.url + path, json=BODIES[path] | {"stream": True}) as reply:
        async for line in reply.aiter_lines():
            lines.append(line)
            if lines.count(sign) == 4:
                go_on.set()
    deltas = [event.get("delta") or event.get("choices", [{}])[0].get("delta") for event in events_of("\n".join(lines))]
    texts = [
        each if isinstance(each, str) else each.get("text") or each.get("content") for each in filter(None, deltas)
    ]
    assert "".join(filter(None, texts)) == "Hi there."


@every_api
async def test_the_official_clients_read_past_keep_alives(serve, path):
    router = await serve(keep_alive_seconds=0.005)
    router.fleet.interruptions[0] = go_on = asyncio.Event()
    events = await client_stream(router, path)  # only a keep-alive can have brought the headers
    go_on.set()
    assert len([event async for event in events]) > 3


@every_api
@both_ways
async def test_a_hang_up_closes_the_request(router, path, stream):
    router.fleet.interruptions[2] = asyncio.Event()
    request = asyncio.create_task(router.post(path, stream=stream))
    while not router.fleet.dispatched_requests:
        await asyncio.sleep(0.001)
    request.cancel()
    await router.fleet.dispatched_requests[0].closed.wait()


@every_api
async def test_a_step_is_one_write(router, path):
    router.fleet.say("Z" * 11)
    router.fleet.tokens_per_step = 4
    reader, writer = await asyncio.open_connection(*router.url.removeprefix("http://").split(":"))
    body = json.dumps(BODIES[path] | {"stream": True})
    writer.write(f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
    await reader.readuntil(b"\r\n\r\n")
    num_chunks = 0
    while size := int(await reader.readline(), 16):
        await reader.readexactly(size + 2)
        num_chunks += 1
    writer.close()
    assert num_chunks == 3


@pytest.mark.parametrize(("logprobs", "sizes"), [(False, [4, 4, 4]), (True, [1] * 12)])
async def test_tokens_that_wait_together_are_one_chunk_unless_they_have_logprobs(router, logprobs, sizes):
    router.fleet.say("Z" * 11)
    router.fleet.tokens_per_step = 4
    _, *events = await router.accepted(CHAT, stream=True, logprobs=logprobs, return_token_ids=True)
    chunks = [event["choices"][0] for event in events]
    assert "".join(chunk["delta"]["content"] for chunk in chunks) == "Z" * 11
    assert [len(chunk["token_ids"]) for chunk in chunks] == sizes


@pytest.fixture
def on_the_loop(router, monkeypatch):
    """For each chat so far, whether it was rendered on the event loop."""
    record, render = [], router.renderer.render

    def recording(*args, **limits):
        record.append(threading.current_thread() is threading.main_thread())
        return render(*args, **limits)

    monkeypatch.setattr(router.renderer, "render", recording)
    router.fleet.max_model_len = 10**6
    return record


async def test_a_large_prompt_is_rendered_off_the_event_loop(router, on_the_loop):
    await router.accepted(CHAT)
    large = await router.accepted(RESPONSES, input="words " * 10_000)
    await router.accepted(RESPONSES, previous_response_id=large["id"])
    assert on_the_loop == [True, False, False]


@pytest.mark.parametrize("path", RENDERING)
async def test_many_small_messages_are_rendered_off_the_event_loop(router, on_the_loop, path):
    for count in (100, 101):
        await router.accepted(path, **{"input" if path == RESPONSES else "messages": HELLO * count})
    assert on_the_loop == [True, False]


async def test_a_slow_tokenizer_leaves_the_event_loop_sooner(router, on_the_loop, monkeypatch):
    await router.accepted(RESPONSES, input="words " * 2000)
    monkeypatch.setattr(router.renderer, "has_fast_tokenizer", False)
    await router.accepted(RESPONSES, input="words " * 2000)
    await router.accepted(RESPONSES)
    assert on_the_loop == [True, False, True]


@pytest.mark.parametrize(
    "data", [b"", b"{", b"[]", b"null", b'{"model": "\xff"}', b'{"model": "\\ud800"}', b"[" * 10**5]
)
async def test_a_body_that_is_no_json_object_is_refused(router, data):
    reply = await router.http.post(router.url + CHAT, content=data)
    assert (reply.status_code, reply.json()["error"]["type"]) == (400, "invalid_request_error")


async def test_a_body_that_is_not_encoded_as_it_claims_is_refused(router):
    reply = await router.http.post(router.url + CHAT, content=b"not gzip", headers={"content-encoding": "gzip"})
    assert reply.status_code == 400


async def test_a_byte_order_mark_and_crlf_change_nothing(router):
    await router.accepted(CHAT)
    data = codecs.BOM_UTF8 + json.dumps(BODIES[CHAT], indent=1).replace("\n", "\r\n").encode()
    assert (await router.http.post(router.url + CHAT, content=data)).status_code == 200
    assert router.rendered.prompt == router.fleet.rendered_requests[0].prompt


async def test_a_body_past_the_limit_is_refused_whether_or_not_it_states_its_length(serve):
    async def pieces():
        for _ in range(3):
            yield b" " * 1000

    router = await serve(max_body_bytes=2048)
    assert "--max-body-bytes" in (await router.refused(CHAT, 413, user="x" * 3000))["message"]
    reply = await router.http.post(router.url + MESSAGES, content=pieces())
    assert (reply.status_code, reply.json()["error"]["type"]) == (413, "request_too_large")


async def test_a_name_that_is_not_served_gets_those_that_are(serve):
    router = await serve(served_model_name=("one", "org/two"))
    for path in BODIES:
        assert "'one' or 'org/two'" in (await router.refused(path, 404, model="tiny"))["message"]
    assert (await router.accepted(CHAT, model="org/two"))["model"] == "org/two"
    assert (await router.accepted(CHAT))["model"] == "one"
    assert [model.id async for model in router.openai.models.list()] == ["one", "org/two"]
    assert [model.id async for model in router.anthropic.models.list()] == ["one", "org/two"]
    model = await router.openai.models.retrieve("org/two")
    assert (model.id, model.max_model_len, model.chat_template_kwargs) == ("org/two", 8192, ["enable_thinking"])


async def test_every_route_takes_a_key_once_there_is_one(serve):
    router = await serve(api_key=("secret",))
    for path in [*BODIES, "/detokenize"]:
        assert (await router.refused(path, 401))["type"] == "authentication_error"
    for path in ("/v1/models", "/v1/responses/resp_1"):
        assert (await router.http.get(router.url + path)).status_code == 401
    await router.accepted(CHAT, headers={"authorization": "Bearer secret"})
    assert router.rendered.tenant


async def test_unknown_paths_and_methods_get_json_and_one_label(router):
    def count(route, status):
        return REGISTRY.get_sample_value("baton_http_replies_total", {"route": route, "status": status}) or 0

    before = count("unknown", "404"), count(CHAT, "200")
    assert "/v1" in (await router.refused("/chat/completions", 404))["message"]
    reply = await router.http.get(router.url + CHAT)
    assert (reply.status_code, reply.headers["allow"]) == (405, "POST")
    assert "POST" in reply.json()["error"]["message"]
    await router.accepted(CHAT)
    assert (count("unknown", "404"), count(CHAT, "200")) == (before[0] + 1, before[1] + 1)
