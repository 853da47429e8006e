"""A heavy request is refused before the work is done, or is served without holding up the event loop or a neighbour."""

import asyncio
import json
import threading

import pytest

from baton_router.apis import logprobs
from baton_router.intake import limits
from tests.router.apis.scripted import CHAT, COMPLETIONS, COUNT, GENERATING, HELLO, MESSAGES, RESPONSES, TOKENIZE

LARGE = "words " * 10_000  # enough to be rendered in a thread


def with_text(path, text):
    if path in (COMPLETIONS, RESPONSES):
        return {"prompt" if path == COMPLETIONS else "input": text}
    return {"messages": [{"role": "user", "content": text}]}


@pytest.mark.parametrize("path", GENERATING)
async def test_a_prompt_far_past_the_context_is_refused_before_most_of_it_is_tokenized(router, path):
    message = (await router.refused(path, **with_text(path, "1" * 2_000_000 + "\u017f")))["message"]
    assert 8192 <= max(int(word) for word in message.replace(".", " ").split() if word.isdigit()) < 500_000


@pytest.mark.parametrize("path", [COUNT, TOKENIZE, f"{RESPONSES}/input_tokens"])
async def test_counting_goes_past_the_context_but_has_a_limit(router, monkeypatch, path):
    monkeypatch.setattr(limits, "MAX_COUNTED_TOKENS", 20_000)
    kind = RESPONSES if path.startswith(RESPONSES) else CHAT
    await router.accepted(path, **with_text(kind, "1" * 10_000))
    assert "more than 20000 tokens" in (await router.refused(path, **with_text(kind, "1" * 100_000)))["message"]


@pytest.mark.parametrize(
    ("path", "fields", "status", "named"),
    [
        (CHAT, {"documents": [{}] * 250_000}, 413, "arrays and objects"),
        (CHAT, {"documents": [{}] * 4097}, 400, "documents"),
        (MESSAGES, {"chat_template_kwargs": {"documents": [{}] * 4097}}, 400, "documents"),
        (MESSAGES, {"tools": [{"name": "f", "input_schema": {}}] * 4097}, 400, "4096 tools"),
        ("/detokenize", {"tokens": [5] * 1_000_001}, 400, "1000000 tokens"),
        (COMPLETIONS, {"prompt": [5] * 8000, "echo": True, "logprobs": 20, "n": 128, "stream": True}, 400, "logprobs"),
        (CHAT, {"logprobs": True, "top_logprobs": 20, "n": 128, "max_tokens": 8000}, 400, "Stream it"),
        (COMPLETIONS, {"prompt": ["a"] * 128, "logit_bias": dict.fromkeys(range(2400), 1)}, 400, "Prompts times"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_counts_over_a_limit_are_refused(router, path, fields, status, named):
    assert named in (await router.refused(path, status, **fields))["message"]


async def test_choices_may_repeat_only_so_much_of_a_prompt(router):
    router.fleet.max_model_len = 10**5
    await router.accepted(COMPLETIONS, prompt=[5] * 40_000, n=128, max_tokens=1)
    assert (await router.refused(COMPLETIONS, prompt=[5] * 40_000, n=128, max_tokens=1, echo=True))["param"] == "n"


async def test_logprobs_lower_the_default_length_only_of_a_reply_that_is_held_whole(router):
    many = {"logprobs": True, "top_logprobs": 20, "n": 128}
    router.fleet.say("")
    await router.accepted(CHAT, **many)
    assert router.rendered.sampling.max_tokens == 1_000_000 // (128 * 21)
    await router.accepted(CHAT, **many, stream=True)
    assert router.rendered.sampling.max_tokens == 8192 - len(router.rendered.prompt)


@pytest.mark.parametrize("stream", [False, True])
async def test_a_prompts_logprobs_are_listed_once_and_off_the_event_loop(router, monkeypatch, stream):
    on_the_loop, label = [], logprobs.TokenTexts.label

    def recording(self, token_id):
        if token_id == 200:
            on_the_loop.append(threading.current_thread() is threading.main_thread())
        return label(self, token_id)

    monkeypatch.setattr(logprobs.TokenTexts, "label", recording)
    reply = await router.accepted(COMPLETIONS, prompt=[200, 70], echo=True, logprobs=1, n=4, stream=stream)
    assert on_the_loop == [False]
    choices = [chunk["choices"][0] for chunk in reply[:4]] if stream else reply["choices"]
    assert len({json.dumps(choice["logprobs"]) for choice in choices}) == 1
    assert choices[3]["logprobs"]["token_logprobs"][:2] == [None, -70 / 8]


async def test_keep_alives_during_a_slow_listing_lose_nothing(serve, monkeypatch):
    router = await serve(keep_alive_seconds=0.01)
    fields = {"prompt": [200, 70], "echo": True, "logprobs": 1, "stream": True}
    expected = [chunk["choices"] for chunk in await router.accepted(COMPLETIONS, **fields)]
    heard, label, lines = threading.Event(), logprobs.TokenTexts.label, []
    monkeypatch.setattr(logprobs.TokenTexts, "label", lambda *args: heard.wait(5) and label(*args))
    async with router.http.stream("POST", router.url + COMPLETIONS, json=fields | {"max_tokens": 500}) as reply:
        async for line in reply.aiter_lines():
            lines.append(line)
            if lines.count(": keep-alive") == 2:
                heard.set()
    assert [json.loads(line[6:])["choices"] for line in lines if line.startswith("data: {")] == expected


class HeldRenders:
    """Makes each render of a chat that begins with "held" wait until it is released or cancelled."""

    def __init__(self, router, monkeypatch):
        self.began, self.released, self.cancelled = threading.Event(), threading.Event(), threading.Event()
        self._render = router.renderer.render
        monkeypatch.setattr(router.renderer, "render", self)
        router.fleet.max_model_len = 10**6

    def __call__(self, chat, *args, **options):
        while chat.messages[0]["content"].startswith("held") and not self.released.wait(0.005):
            self.began.set()
            if options.get("is_cancelled", bool)():
                self.cancelled.set()
                break
        return self._render(chat, *args, **options)


async def test_rendering_stops_at_a_hang_up(router, monkeypatch):
    held = HeldRenders(router, monkeypatch)
    request = asyncio.create_task(router.post(CHAT, **with_text(CHAT, "held" + LARGE)))
    try:
        await asyncio.to_thread(held.began.wait, 10)
        request.cancel()
        assert await asyncio.to_thread(held.cancelled.wait, 10)
    finally:
        held.released.set()


async def test_one_tenants_backlog_of_work_does_not_hold_up_another(serve, monkeypatch):
    router = await serve(api_key=("alice", "bob"))
    held, many = HeldRenders(router, monkeypatch), HELLO * 101
    body = {"messages": [{"role": "user", "content": "held"}, *many], "headers": {"x-api-key": "alice"}}
    backlog = [asyncio.create_task(router.post(TOKENIZE, **body)) for _ in range(40)]
    try:
        while not held.began.is_set():
            await asyncio.sleep(0.01)
        for _ in range(5):
            await asyncio.wait_for(router.accepted(TOKENIZE, messages=many, headers={"x-api-key": "bob"}), 10)
    finally:
        held.released.set()
    assert {reply.status_code for reply in await asyncio.gather(*backlog)} == {200}
