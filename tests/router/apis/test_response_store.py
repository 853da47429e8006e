import asyncio
import base64
import json
from pathlib import Path

import openai
import pytest

from baton_shared.wire.signing import Keyring
from tests.fleet import RedisServer, free_port
from tests.router.apis.scripted import HELLO, RESPONSES, WEATHER, qwen_call, scripted_router, tools_for

ALICE, BOB = {"x-api-key": "alice"}, {"x-api-key": "bob"}


@pytest.fixture(autouse=True)
async def empty_redis(router):
    await router.redis.flushall()


async def status_of(router, response, headers=None):
    return (await router.http.get(f"{router.url}{RESPONSES}/{response['id']}", headers=headers)).status_code


async def stored(router, **fields):
    """A new response, and the name of its record."""
    before = set(await router.redis.keys())
    response = await router.accepted(RESPONSES, **fields)
    new = [name for name in await router.redis.keys() if name not in before and b":items:" not in name]
    (name,) = [name for name in new if name[-6:] not in b":queue:bytes"]
    return response, name


async def test_another_router_retrieves_continues_and_deletes(serve, router):
    first, other = await router.openai.responses.create(model="tiny", input="Hello"), await serve()
    assert await other.openai.responses.retrieve(first.id) == first
    second = await other.openai.responses.create(model="tiny", input="More", previous_response_id=first.id)
    await other.openai.responses.delete(first.id)
    for attempt in (router.openai.responses.retrieve, router.openai.responses.delete):
        with pytest.raises(openai.NotFoundError):
            await attempt(first.id)
    await router.accepted(RESPONSES, input="Again", previous_response_id=second.id)
    assert [message["content"] for message in router.rendered.chat.messages][::2] == ["Hello", "More", "Again"]


async def test_nothing_is_stored_when_the_request_says_so(router):
    response = await router.accepted(RESPONSES, store=False)
    assert await router.redis.keys() == []
    error = await router.refused(RESPONSES, 404, previous_response_id=response["id"])
    assert (error["param"], error["code"]) == ("previous_response_id", "previous_response_not_found")


async def test_redis_holds_no_text_and_all_of_it_expires(serve):
    router = await serve(response_store_seconds=500)
    _, name = await stored(router, input="A private question")
    record = await router.redis.get(name)
    assert b"private" not in record and b"Hi there" not in record
    assert all([0 < await router.redis.ttl(each) <= 500 for each in await router.redis.keys()])


async def test_a_response_belongs_to_its_tenant(serve):
    router = await serve(api_key=("alice", "bob"))
    response = await router.accepted(RESPONSES, headers=ALICE)
    await router.refused(RESPONSES, 404, headers=BOB, previous_response_id=response["id"])
    assert (await router.http.delete(f"{router.url}{RESPONSES}/{response['id']}", headers=BOB)).status_code == 404
    assert [await status_of(router, response, key) for key in (BOB, ALICE)] == [404, 200]


async def test_a_record_that_was_moved_altered_or_cut_is_not_found(router):
    (_, other_name), (response, name) = await stored(router), await stored(router)
    record = await router.redis.get(name)
    flipped = [record[:at] + bytes([record[at] ^ 1]) + record[at + 1 :] for at in (0, 2, 8, 40)]
    for damaged in (await router.redis.get(other_name), *flipped, record[:20], record[:3], b""):
        await router.redis.set(name, damaged)
        assert await status_of(router, response) == 404
    await router.redis.set(name, record)
    assert await status_of(router, response) == 200


async def test_responses_outlive_a_secret_for_as_long_as_it_is_accepted(serve):
    response = await (await serve(keyring=Keyring("old"))).accepted(RESPONSES)
    assert await status_of(await serve(keyring=Keyring("new", "old")), response) == 200
    assert await status_of(await serve(keyring=Keyring("new")), response) == 404


async def test_a_tenant_over_its_bound_loses_its_own_oldest(serve):
    router = await serve(api_key=("alice", "bob"), response_store_bytes=5000)
    bobs = await router.accepted(RESPONSES, headers=BOB)
    alices = [await router.accepted(RESPONSES, headers=ALICE, input="x" * 1000) for _ in range(5)]
    assert [await status_of(router, each, ALICE) for each in alices] == [404, 404, 404, 200, 200]
    assert await status_of(router, bobs, BOB) == 200
    too_large = await router.accepted(RESPONSES, headers=ALICE, input="x" * 5000)
    assert (too_large["status"], too_large["store"]) == ("completed", False)
    assert await status_of(router, alices[-1], ALICE) == 200


async def test_a_deleted_response_gives_its_room_back(serve):
    router = await serve(response_store_bytes=5000)
    kept = await router.accepted(RESPONSES, input="x" * 1000)
    for _ in range(3):
        await router.openai.responses.delete((await router.accepted(RESPONSES, input="x" * 1000))["id"])
    assert all([await router.redis.ttl(each) > 0 for each in await router.redis.keys()])
    for status in (200, 404):
        await router.accepted(RESPONSES, input="x" * 1000)
        assert await status_of(router, kept) == status


async def test_the_fleet_of_another_model_evicts_nothing(serve, router):
    kept = await router.accepted(RESPONSES)
    other = await serve(config={"hidden_size": 8}, response_store_bytes=5000)
    theirs = [await other.accepted(RESPONSES, input="x" * 1000) for _ in range(3)]
    assert [await status_of(other, theirs[0]), await status_of(router, kept)] == [404, 200]


async def test_without_redis_answers_still_come_and_say_that_they_are_not_stored():
    async with scripted_router(f"redis://127.0.0.1:{free_port()}") as router:
        response = await router.accepted(RESPONSES)
        assert (response["status"], response["store"]) == ("completed", False)
        await router.refused(RESPONSES, 503, previous_response_id=response["id"])


async def test_a_record_of_the_first_release_still_opens(router):
    """The file holds what Redis held after the first release had answered one request."""
    old = json.loads((Path(__file__).parent / "stored_response_v1.json").read_text())
    await router.redis.mset({name: base64.b64decode(value) for name, value in old["strings"].items()})
    for name, entries in old["lists"].items():
        await router.redis.rpush(name, *entries)
    assert (await router.openai.responses.retrieve(old["id"])).output_text == "Hi there."
    await router.accepted(RESPONSES, input="More", previous_response_id=old["id"])
    assert [each["content"] for each in router.rendered.chat.messages] == ["An old question", "Hi there.", "More"]
    await router.openai.responses.delete(old["id"])
    assert await status_of(router, old) == 404


def references(response):
    return [{"type": "item_reference", "id": item["id"]} for item in response["output"]]


async def test_references_stand_for_the_items_that_they_name(serve, router):
    router.fleet.say(f"<think>Hm.</think>One moment.{qwen_call('get_weather', city='Oslo')}")
    tools, other = tools_for(RESPONSES, WEATHER), await serve()
    first = await router.accepted(RESPONSES, tools=tools, top_logprobs=1)
    result = {"type": "function_call_output", "call_id": first["output"][-1]["call_id"], "output": "21"}
    bare = [{"id": item["id"]} for item in first["output"]]
    for items in (first["output"], references(first), bare):
        await other.accepted(RESPONSES, tools=tools, input=[*HELLO, *items, result])
    assert len({rendered.prompt.tobytes() for rendered in other.fleet.rendered_requests}) == 1
    assert all(each in other.prompt for each in ("Hm.", "One moment.", "Oslo"))


async def test_an_item_belongs_to_its_tenant_and_is_deleted_with_its_response(serve):
    router = await serve(api_key=("alice", "bob"))
    response = await router.accepted(RESPONSES, headers=ALICE)
    items = [*HELLO, *references(response), *HELLO]
    assert (await router.refused(RESPONSES, 404, headers=BOB, input=items))["param"] == "input[1].id"
    await router.accepted(RESPONSES, headers=ALICE, input=items)
    await router.http.delete(f"{router.url}{RESPONSES}/{response['id']}", headers=ALICE)
    await router.refused(RESPONSES, 404, headers=ALICE, input=items)


async def test_items_outlast_their_response_and_count_toward_the_size_of_a_body(serve):
    router = await serve(response_store_bytes=8000, max_body_bytes=8000)
    first, *_ = [await router.accepted(RESPONSES, input="x" * 2000) for _ in range(4)]
    assert await status_of(router, first) == 404
    await router.accepted(RESPONSES, input=[*references(first), *HELLO])
    await router.refused(RESPONSES, 413, input=references(first) * 80)


async def test_more_requests_at_once_than_redis_has_connections_are_all_stored_and_continued(router):
    router.redis.connection_pool.max_connections = 20
    finish = router.fleet.interruptions[0] = asyncio.Event()
    requests = asyncio.gather(*(router.accepted(RESPONSES) for _ in range(90)))
    while len(router.fleet.rendered_requests) < 90:
        await asyncio.sleep(0.01)
    await router.redis.client_pause(300)  # so that all of them need a connection at the same time
    finish.set()
    responses = await requests
    assert all(response["store"] for response in responses)
    await router.redis.client_pause(300)
    await asyncio.gather(*(router.accepted(RESPONSES, previous_response_id=each["id"]) for each in responses))


@pytest.mark.parametrize("policy", ["noeviction", "allkeys-lru"])
async def test_responses_leave_room_in_a_small_redis_and_the_log_says_why(tmp_path, caplog, policy):
    server, keys = RedisServer(tmp_path), tuple("abcdef")
    server.start()
    try:
        async with scripted_router(server.url, api_key=keys) as router:
            await router.redis.config_set("maxmemory", 4 * 2**20, "maxmemory-policy", policy)
            await router.redis.set("heartbeat", 1)
            stored = {}
            for key in keys:
                fields = {"headers": {"x-api-key": key}, "metadata": {"padding": "x" * 100_000}}
                stored[key] = [(await router.accepted(RESPONSES, **fields))["store"] for _ in range(15)]
            assert all(stored["a"]) and stored["b"][0] and not any(stored["f"])
            assert await router.redis.get("heartbeat") and await router.redis.set("hints", b"x" * 100_000)
            assert (await router.redis.info("stats"))["evicted_keys"] == 0
    finally:
        server.kill()
    assert caplog.text.count("maxmemory") == 1
