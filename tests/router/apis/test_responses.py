import threading

import openai
import pytest

from baton_router.apis.responses import reply
from tests.router.apis.scripted import CLOCK, HELLO, RESPONSES, WEATHER, qwen_call, tools_for

TOOLS = tools_for(RESPONSES, WEATHER, CLOCK)
TWO_CALLS = f"<think>\nHm.\n</think>\n\nOne moment.\n{qwen_call('get_weather', city='Paris')}\n{qwen_call('get_time')}"

both_ways = pytest.mark.parametrize("stream", [False, True])


async def create(router, stream, **fields):
    fields = {"model": "tiny", "input": "Hello"} | fields
    if not stream:
        return await router.openai.responses.create(**fields)
    async with router.openai.responses.stream(**fields) as events:
        return [event async for event in events][-1].response


def replayed(response):
    """The output as a client sends it back that keeps neither ids nor statuses."""
    ignored = {"id", "status", "parsed_arguments"}
    return [item.model_dump(exclude=ignored, exclude_none=True, warnings=False) for item in response.output]


@both_ways
async def test_an_answer_has_its_text_and_usage(router, stream):
    router.fleet.num_cached_tokens = 2
    response = await create(router, stream, metadata={"k": "v"})
    assert (response.output_text, response.status, response.metadata) == ("Hi there.", "completed", {"k": "v"})
    usage = response.usage
    assert (usage.input_tokens, usage.input_tokens_details.cached_tokens) == (len(router.rendered.prompt), 2)
    assert usage.total_tokens == usage.input_tokens + usage.output_tokens


@both_ways
async def test_a_tool_round_trip_is_the_same_replayed_or_continued(router, stream):
    router.fleet.say(TWO_CALLS)
    first = await create(router, stream, tools=TOOLS)
    assert [item.type for item in first.output] == ["reasoning", "message", "function_call", "function_call"]
    assert (first.output[0].content[0].text, first.output_text) == ("Hm.", "One moment.")
    results = [{"type": "function_call_output", "call_id": call.call_id, "output": "Done"} for call in first.output[2:]]

    await create(router, stream, tools=TOOLS, input=[*HELLO, *replayed(first), *results], store=False)
    assert TWO_CALLS in router.prompt and router.prompt.count("<tool_response>\nDone") == 2
    await create(router, stream, tools=TOOLS, input=results, previous_response_id=first.id)
    assert router.rendered.prompt == router.fleet.rendered_requests[-2].prompt


async def test_every_item_is_added_grows_and_is_done(router):
    router.fleet.say(TWO_CALLS)
    events = await router.accepted(RESPONSES, tools=TOOLS, stream=True)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert [event["type"] for event in events[:2]] == ["response.created", "response.in_progress"]
    assert events[0]["response"]["output"] == []
    output = events[-1]["response"]["output"]
    assert len(output) == 4
    for index, item in enumerate(output):
        added, *inner, done = [event for event in events if event.get("output_index") == index]
        assert (added["type"], added["item"]["status"]) == ("response.output_item.added", "in_progress")
        assert (done["type"], done["item"]) == ("response.output_item.done", item)
        assert {event["item_id"] for event in inner} == {item["id"]}
        grown = "".join(event["delta"] for event in inner if event["type"].endswith(".delta"))
        assert grown == (item.get("arguments") or item["content"][0]["text"])


@both_ways
async def test_a_budget_that_ends_inside_a_call_is_incomplete(router, stream):
    router.fleet.say(qwen_call("get_weather", city="Paris" * 100))
    response = await create(router, stream, tools=TOOLS, max_output_tokens=60)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert [(item.type, item.status) for item in response.output] == [("function_call", "incomplete")]


async def test_instructions_merge_with_a_developer_message_and_are_not_inherited(router):
    developer = {"role": "developer", "content": [{"type": "input_text", "text": "Use French."}]}
    first = await create(router, False, instructions="Be brief.", input=[developer, *HELLO])
    assert router.prompt.startswith("<|im_start|>system\nBe brief.\n\nUse French.<|im_end|>\n<|im_start|>user")
    await create(router, False, previous_response_id=first.id)
    assert "Use French." in router.prompt and "Hi there." in router.prompt and "Be brief." not in router.prompt


@both_ways
async def test_namespaces_and_custom_tools_work_and_hosted_ones_are_left_out(router, stream):
    grammar = {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"}
    namespace = {"type": "namespace", "name": "town", "description": "About towns.", "tools": TOOLS[:1]}
    tools = [namespace, {"type": "custom", "name": "patch", "format": grammar}, {"type": "web_search"}]
    calls = qwen_call("town__get_weather", city="Paris") + "\n" + qwen_call("patch", input='+ "a"\n')
    router.fleet.say(calls)
    response = await create(router, stream, tools=tools)
    assert all(text in router.prompt for text in ("town__get_weather", "About towns.", "start: /.+/"))
    assert "web_search" not in router.prompt
    assert [tool.type for tool in response.tools] == ["namespace", "custom"]
    function, custom = response.output
    assert (function.type, function.namespace, function.name) == ("function_call", "town", "get_weather")
    assert (custom.type, custom.name, custom.input) == ("custom_tool_call", "patch", '+ "a"\n')

    results = [{"type": f"{call.type}_output", "call_id": call.call_id, "output": "Done"} for call in response.output]
    await create(
        router, stream, tools=tools, input=[*HELLO, {"type": "web_search_call"}, *replayed(response), *results]
    )
    assert calls in router.prompt


@both_ways
async def test_logprobs_come_with_the_text(router, stream):
    response = await create(router, stream, include=["message.output_text.logprobs"], top_logprobs=1)
    logprobs = response.output[0].content[0].logprobs
    assert "".join(entry.token for entry in logprobs) == "Hi there.<|im_end|>"
    assert all(len(entry.top_logprobs) == 1 for entry in logprobs)


@both_ways
@pytest.mark.parametrize(
    ("said", "spelled"),
    [
        (TWO_CALLS, ["One moment."]),
        ("<think>\nOK\n</think>\n\nOK", ["OK<|im_end|>"]),
        ("<think>\n\n</think>\n\nthink", ["think<|im_end|>"]),
        ("<think>\nHm.\n</think>\n\n\U0001f642 <b>", ["\U0001f642 <b><|im_end|>"]),
        (f"Now.\n{qwen_call('get_time')}\nDone.", ["Now.", "Done.<|im_end|>"]),
    ],
)
async def test_logprobs_leave_out_reasoning_and_calls(router, stream, said, spelled):
    router.fleet.say(said)
    response = await create(router, stream, tools=TOOLS, include=["message.output_text.logprobs"])
    parts = [item.content[0] for item in response.output if item.type == "message"]
    assert [b"".join(bytes(entry.bytes) for entry in part.logprobs).decode() for part in parts] == spelled


async def test_a_whole_answers_logprobs_are_listed_off_the_event_loop(router, monkeypatch):
    threads, entries = set(), reply.logprob_entries
    monkeypatch.setattr(reply, "logprob_entries", lambda *args: threads.add(threading.get_ident()) or entries(*args))
    await create(router, False, include=["message.output_text.logprobs"])
    assert threads and threading.get_ident() not in threads


async def test_tools_may_come_as_an_item(router):
    await router.accepted(RESPONSES, tools=TOOLS)
    item = {"type": "additional_tools", "role": "developer", "tools": TOOLS[1:]}
    await router.accepted(RESPONSES, tools=TOOLS[:1], input=[item, *HELLO])
    assert router.rendered.prompt == router.fleet.rendered_requests[0].prompt


async def test_advisory_fields_are_accepted(router):
    advisory = {"client_metadata": {"a": "b"}, "prompt_cache_key": "k", "include": ["reasoning.encrypted_content"]}
    body = await router.accepted(RESPONSES, **advisory, text={"verbosity": "low"}, background=False, truncation="auto")
    assert (body["status"], body["truncation"]) == ("completed", "disabled")


async def test_overflow_has_the_code_and_the_words_that_clients_know(router):
    router.fleet.max_model_len = 10
    with pytest.raises(openai.BadRequestError, match="exceeds the context window") as refusal:
        await create(router, True)
    assert (refusal.value.code, refusal.value.param) == ("context_length_exceeded", "input")


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"input": []}, "input"),
        ({"input": [{"content": "x"}]}, "input[0].role"),
        ({"input": [{"type": "telepathy"}]}, "input[0].type"),
        ({"tools": [{"type": "function"}]}, "tools[0].name"),
        ({"tools": TOOLS + TOOLS}, "tools[2]"),
        ({"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "tool_choice.type"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema"),
        ({"background": True}, "background"),
        ({"conversation": "conv_1"}, "conversation"),
    ],
)
async def test_bad_input_is_refused_by_its_field(router, fields, param):
    assert (await router.refused(RESPONSES, **fields))["param"] == param
