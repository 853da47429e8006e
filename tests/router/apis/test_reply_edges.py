"""Streamed and cut tool calls, and stop strings beside reasoning, as each API's client sees them."""

import json

import pytest

from tests.router.apis.scripted import CHAT, COMPLETIONS, HELLO, MESSAGES, RESPONSES, WEATHER, qwen_call, tools_for

CITY = 'São "Paulo"\n\\ 🙂 ' * 8
ARGUMENTS = json.dumps({"days": 3, "city": CITY}, ensure_ascii=False)
CALLS = "Looking.\n" + qwen_call("get_weather", days=3, city=CITY) + "\n" + qwen_call("get_weather", city="Rome")
CUSTOM = [{"type": "custom", "name": "patch"}]


def num_tokens_until(router, reply, end):
    return len(router.renderer.encode(reply[: reply.index(end)], False))


@pytest.mark.parametrize("tokens_per_step", [1, 7])
async def test_chat_streams_arguments_that_join_to_the_whole(router, tokens_per_step):
    router.fleet.say(CALLS)
    router.fleet.tokens_per_step = tokens_per_step
    request = {"model": "tiny", "messages": HELLO, "tools": tools_for(CHAT, WEATHER)}
    whole = (await router.openai.chat.completions.create(**request)).choices[0].message.tool_calls
    async with router.openai.chat.completions.stream(**request) as stream:
        deltas = [event async for event in stream if event.type == "tool_calls.function.arguments.delta"]
        streamed = stream.current_completion_snapshot.choices[0].message.tool_calls
    assert len(deltas) > 10
    for calls in (whole, streamed):
        assert [(call.function.name, call.function.arguments) for call in calls] == [
            ("get_weather", ARGUMENTS),
            ("get_weather", '{"city": "Rome"}'),
        ]


async def test_messages_streams_arguments_that_join_to_the_whole(router):
    router.fleet.say(CALLS)
    request = {"model": "tiny", "messages": HELLO, "tools": tools_for(MESSAGES, WEATHER), "max_tokens": 2000}
    whole = await router.anthropic.messages.create(**request)
    async with router.anthropic.messages.stream(**request) as stream:
        pieces = [event.partial_json async for event in stream if event.type == "input_json"]
        streamed = await stream.get_final_message()
    assert len(pieces) > 10 and "".join(pieces) == ARGUMENTS + '{"city": "Rome"}'
    for message in (whole, streamed):
        assert [block.input for block in message.content[1:]] == [json.loads(ARGUMENTS), {"city": "Rome"}]


@pytest.mark.parametrize(
    ("tools", "reply", "field", "expected"),
    [
        (tools_for(RESPONSES, WEATHER), qwen_call("get_weather", days=3, city=CITY), "arguments", ARGUMENTS),
        (CUSTOM, qwen_call("patch", input=CITY), "input", CITY),
    ],
)
async def test_responses_streams_arguments_that_join_to_the_whole(router, tools, reply, field, expected):
    router.fleet.say(reply)
    whole = await router.accepted(RESPONSES, tools=tools)
    async with router.openai.responses.stream(model="tiny", input="Hello", tools=tools) as stream:
        pieces = [event.delta async for event in stream if event.type.endswith(f"{field}.delta")]
        [streamed] = (await stream.get_final_response()).output
    assert len(pieces) > 10
    assert "".join(pieces) == getattr(streamed, field) == whole["output"][0][field] == expected


async def test_a_cut_call_is_reported_as_each_vendor_reports_one(router):
    reply = qwen_call("get_weather", days=3, city="Rio de Janeiro")
    router.fleet.say(reply)
    limit, so_far = num_tokens_until(router, reply, " Janeiro"), '{"days": 3, "city": "Rio de'

    [choice] = (await router.accepted(CHAT, tools=tools_for(CHAT, WEATHER), max_tokens=limit))["choices"]
    assert (choice["finish_reason"], choice["message"]["content"]) == ("length", None)
    assert choice["message"]["tool_calls"][0]["function"] == {"name": "get_weather", "arguments": so_far}

    request = {"model": "tiny", "messages": HELLO, "tools": tools_for(MESSAGES, WEATHER), "max_tokens": limit}
    async with router.anthropic.messages.stream(**request) as stream:
        streamed = await stream.get_final_message()
    for message in (streamed, await router.anthropic.messages.create(**request)):
        assert (message.stop_reason, [block.input for block in message.content]) == ("max_tokens", [{"days": 3}])

    response = await router.accepted(RESPONSES, tools=tools_for(RESPONSES, WEATHER), max_output_tokens=limit)
    [item] = response["output"]
    assert (response["status"], item["status"], item["arguments"]) == ("incomplete", "incomplete", so_far)

    result = {"type": "function_call_output", "call_id": item["call_id"], "output": "Not JSON."}
    await router.accepted(
        RESPONSES, tools=tools_for(RESPONSES, WEATHER), previous_response_id=response["id"], input=[result]
    )
    assert "Rio de" in router.prompt


async def test_a_malformed_call_does_not_pass_for_one_with_fewer_arguments(router):
    router.fleet.say('<tool_call>{"name": "get_weather", "arguments": {"days": 3, "city": Rome}}</tool_call>')
    [block] = (await router.accepted(MESSAGES, tools=tools_for(MESSAGES, WEATHER)))["content"]
    assert block["input"] == {"INVALID_JSON": '{"days": 3, "city": Rome}}'}
    router.fleet.say('<tool_call>{"name": "patch", "arguments": {"input": "say "so" now"}}</tool_call>')
    [item] = (await router.accepted(RESPONSES, tools=CUSTOM))["output"]
    assert item["input"].startswith('say "so" now')


@pytest.mark.parametrize(
    ("stop", "content", "num_calls"),
    [
        ("Question:", "One.\n\nTwo. ", 0),
        ("\n", "One.", 0),
        ("</think>", "", 0),
        ("Rome", "One.\n\nTwo. Question: three.", 2),
        ("<tool_call>", "One.\n\nTwo. Question: three.", 0),
        ("</tool_call>", "One.\n\nTwo. Question: three.", 1),
    ],
)
async def test_a_stop_string_ends_the_answer_and_not_the_reasoning(router, stop, content, num_calls):
    call = qwen_call("get_weather", city="Rome")
    router.fleet.say(f"<think>\nThe Question: why.\n\nSo.\n</think>\n\nOne.\n\nTwo. Question: three.{call}{call}")
    [choice] = (await router.accepted(CHAT, tools=tools_for(CHAT, WEATHER), stop=[stop]))["choices"]
    message = choice["message"]
    assert (message["reasoning"].rstrip(), message["content"]) == ("The Question: why.\n\nSo.", content)
    assert len(message.get("tool_calls", ())) == num_calls
    assert choice["finish_reason"] == ("tool_calls" if num_calls else "stop")


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, "One two. Three"),
        ({"skip_special_tokens": False}, "One<|im_start|> two. Three"),
        ({"stop": "o. ", "include_stop_str_in_output": True}, "One two. "),
        ({"skip_special_tokens": False, "include_stop_str_in_output": True}, "One<|im_start|> two. Three<|im_end|>"),
    ],
)
async def test_special_tokens_and_the_stop_string_are_kept_on_request(router, path, fields, expected):
    router.fleet.say("One<|im_start|> two. Three")
    [choice] = (await router.accepted(path, **fields))["choices"]
    assert (choice["message"]["content"] if path == CHAT else choice["text"]) == expected
