"""No body makes the router fail: each is answered or refused."""

import json
import random

import pytest

from baton_shared.rendering.chat import Controls
from tests.router.apis.mutations import rich_bodies, spoiled
from tests.router.apis.scripted import events_of, qwen_call
from tests.templates import TEMPLATE_NAMES


def cases(seed, num_rounds, *, with_tools):
    rng = random.Random(seed)
    for _ in range(num_rounds):
        for path, body in rich_bodies(with_tools=with_tools).items():
            yield path, spoiled(body | {"stream": rng.random() < 0.5}, rng)


def check(path, body, status, text):
    context = f"{path} {json.dumps(body)} gave {status} {text[:500]}"
    assert status in (200, 400, 404), context
    if status == 200 and not text.startswith("{"):
        assert not any(event.get("error") for event in events_of(text)), context
    else:
        assert bool(json.loads(text).get("error")) == (status != 200), context


async def check_template(serve, template, num_rounds):
    router = await serve(template, images="placeholder")
    router.fleet.say("<think>é</think>", qwen_call("c", input=1))
    statuses = []
    for path, body in cases(template, num_rounds, with_tools="tools" in router.renderer.template_source(Controls())):
        reply = await router.http.post(router.url + path, content=json.dumps(body))
        check(path, body, reply.status_code, reply.text)
        statuses.append(reply.status_code)
    return statuses


async def test_the_bodies_are_valid_before_they_are_spoiled(router):
    for path, body in rich_bodies(with_tools=True).items():
        await router.accepted(path, **body)


@pytest.mark.parametrize("template", ["qwen3", "gptoss", "gemma4"])
async def test_no_spoiled_body_fails(serve, template):
    statuses = await check_template(serve, template, 50)
    assert min(statuses.count(200), statuses.count(400)) > len(statuses) / 5


@pytest.mark.slow
@pytest.mark.parametrize("template", TEMPLATE_NAMES)
async def test_no_spoiled_body_fails_on_any_real_template(serve, template):
    await check_template(serve, template, 8)


def test_no_spoiled_body_fails_on_real_workers(real_fleet):
    for path, body in cases("fleet", 20, with_tools=False):
        # Without a budget, the tiny model would fill its whole context.
        body |= {"max_tokens": 3, "max_output_tokens": 3}
        status, _, text = real_fleet.router.request(path, body)
        check(path, body, status, text)
    real_fleet.wait_until_idle()
