import anthropic
import pytest

from tests.router.apis.scripted import CLOCK, COUNT, HELLO, MESSAGES, WEATHER, qwen_call, tools_for

TOOLS = tools_for(MESSAGES, WEATHER, CLOCK)
TWO_CALLS = f"<think>\nHm.\n</think>\n\nOne moment.\n{qwen_call('get_weather', city='Zürich')}\n{qwen_call('get_time')}"

both_ways = pytest.mark.parametrize("stream", [False, True])


async def create(router, stream, **fields):
    fields = {"model": "tiny", "max_tokens": 500, "messages": HELLO} | fields
    if not stream:
        return await router.anthropic.messages.create(**fields)
    async with router.anthropic.messages.stream(**fields) as events:
        return await events.get_final_message()


def blocks(message):
    keys = {"type", "text", "thinking", "name", "input"}
    return [block.model_dump(include=keys) for block in message.content]


@both_ways
async def test_a_tool_round_trip_with_thinking(router, stream):
    router.fleet.say(TWO_CALLS, "Sunny.")
    first = await create(router, stream, tools=TOOLS, thinking={"type": "adaptive"})
    assert first.stop_reason == "tool_use"
    assert blocks(first) == [
        {"type": "thinking", "thinking": "Hm."},
        {"type": "text", "text": "One moment."},
        {"type": "tool_use", "name": "get_weather", "input": {"city": "Zürich"}},
        {"type": "tool_use", "name": "get_time", "input": {}},
    ]
    assert first.content[0].signature
    results = [
        {"type": "tool_result", "tool_use_id": first.content[2].id, "content": "21 degrees"},
        {"type": "tool_result", "tool_use_id": first.content[3].id, "content": [{"type": "text", "text": "Noon"}]},
    ]
    history = [*HELLO, {"role": "assistant", "content": first.content}, {"role": "user", "content": results}]
    second = await create(router, stream, tools=TOOLS, messages=history)
    assert (blocks(second), second.stop_reason) == ([{"type": "text", "text": "Sunny."}], "end_turn")
    assert TWO_CALLS.replace("\\u00fc", "ü") in router.prompt
    assert "21 degrees\n</tool_response>\n<tool_response>\nNoon" in router.prompt


@pytest.mark.parametrize("tokens_per_step", [1, 3, 1000])
async def test_a_stream_assembles_to_the_unstreamed_reply_however_it_is_cut(router, tokens_per_step):
    router.fleet.say([token_id for character in TWO_CALLS for token_id in router.renderer.encode(character, False)])
    router.fleet.tokens_per_step = tokens_per_step
    whole, streamed = [await create(router, stream, tools=TOOLS) for stream in (False, True)]
    assert (blocks(streamed), streamed.usage) == (blocks(whole), whole.usage)
    assert len(whole.content) == 4


async def test_blocks_start_grow_and_stop_in_order(router):
    router.fleet.say("<think>a</think>b" + qwen_call("get_time"))
    events = await router.accepted(MESSAGES, tools=TOOLS, stream=True)
    start, delta, stop = (f"content_block_{name}" for name in ("start", "delta", "stop"))
    assert [(event["type"], event.get("index")) for event in events] == [
        ("message_start", None),
        *[(start, 0), (delta, 0), (delta, 0), (stop, 0)],
        *[(start, 1), (delta, 1), (stop, 1)],
        *[(start, 2), (delta, 2), (stop, 2)],
        ("message_delta", None),
        ("message_stop", None),
    ]


@both_ways
async def test_a_stop_sequence_is_named(router, stream):
    message = await create(router, stream, stop_sequences=["never", "there"])
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == ("Hi ", "stop_sequence", "there")


@both_ways
async def test_a_budget_that_ends_inside_a_call_is_max_tokens(router, stream):
    router.fleet.say(qwen_call("get_weather", city="Paris"))
    message = await create(router, stream, tools=TOOLS, max_tokens=8)
    assert message.stop_reason == "max_tokens"
    assert "tool_use" not in [block.type for block in message.content]


async def test_usage_adds_up_to_the_count_from_the_first_event(router):
    fields = {"model": "tiny", "system": "Be brief.", "messages": HELLO, "tools": TOOLS}
    count = (await router.anthropic.messages.count_tokens(**fields)).input_tokens
    router.fleet.num_cached_tokens = 64
    start, *_, end, _ = await router.accepted(MESSAGES, stream=True, **fields)
    for usage in (start["message"]["usage"], end["usage"]):
        assert (usage["input_tokens"], usage["cache_read_input_tokens"]) == (count - 64, 64)
        assert usage["cache_creation_input_tokens"] == 0
    assert count == len(router.rendered.prompt)


async def test_the_billing_header_never_reaches_the_prompt(router):
    await router.accepted(MESSAGES, system="Be brief.")
    header = "x-anthropic-billing-header: cc_version=2.1; cch=1a2b3;"
    for system in ([{"type": "text", "text": text} for text in (header, "Be brief.")], f"{header}\nBe brief."):
        await router.accepted(MESSAGES, system=system)
        assert router.rendered.prompt == router.fleet.rendered_requests[0].prompt


async def test_a_last_assistant_message_is_continued(router):
    await router.accepted(MESSAGES, messages=[*HELLO, {"role": "assistant", "content": "Well,"}])
    assert router.prompt.endswith("Well,")


@pytest.mark.parametrize("content", [[], [{"type": "redacted_thinking", "data": "x"}]])
async def test_a_last_assistant_message_that_adds_nothing_is_answered_afresh(router, content):
    last = {"role": "assistant", "content": content}
    await router.accepted(MESSAGES, messages=HELLO)
    await router.accepted(MESSAGES, messages=[*HELLO, last])
    assert router.rendered.prompt == router.fleet.rendered_requests[0].prompt
    await router.refused(MESSAGES, messages=[last])


@pytest.mark.parametrize("kind", ["tool_addition", "tool_removal"])
async def test_blocks_that_change_the_tools_are_refused(router, kind):
    error = await router.refused(MESSAGES, messages=[*HELLO, {"role": "system", "content": [{"type": kind}]}])
    assert kind in error["message"]


async def test_a_text_document_is_read(router):
    document = {"type": "document", "title": "Notes", "source": {"type": "text", "data": "Buy milk."}}
    await router.accepted(MESSAGES, messages=[{"role": "user", "content": [document]}])
    assert "Notes\n\nBuy milk." in router.prompt


async def test_a_tool_that_a_search_found_is_announced(router):
    found = {
        "type": "tool_result",
        "tool_use_id": "1",
        "content": [{"type": "tool_reference", "tool_name": "get_time"}],
    }
    tools = [TOOLS[1] | {"defer_loading": True}]
    await router.accepted(MESSAGES, tools=tools, messages=[{"role": "user", "content": [found]}])
    assert '"name": "get_time"' in router.prompt and "The tool get_time can now be called." in router.prompt


async def test_advisory_fields_of_the_beta_api_are_accepted(router):
    text = {"type": "text", "text": "Hello", "cache_control": {"type": "ephemeral"}}
    message = await router.anthropic.beta.messages.create(
        model="tiny",
        max_tokens=20,
        messages=[{"role": "user", "content": [text]}],
        betas=["context-management-2025-06-27"],
        context_management={"edits": [{"type": "clear_tool_uses_20250919"}]},
        output_config={"effort": "high"},
        metadata={"user_id": "u"},
        extra_body={"a_new_field": {"x": 1}},
    )
    assert message.content[0].text == "Hi there."
    assert message._request_id == router.rendered.id


async def test_overflow_reads_as_anthropic_words_it(router):
    router.fleet.max_model_len = 10
    with pytest.raises(anthropic.BadRequestError) as refusal:
        await create(router, True)
    count = (await router.accepted(COUNT))["input_tokens"]
    error = {"type": "invalid_request_error", "message": f"prompt is too long: {count} tokens > 9 maximum"}
    assert refusal.value.body == {"type": "error", "error": error}


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"max_tokens": None}, "max_tokens"),
        ({"messages": [{"role": "tool", "content": "x"}]}, "messages[0].role"),
        ({"messages": [{"role": "user", "content": [{"type": "tool_result", "content": 5}]}]}, "content[0].content"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "tools[0]"),
        ({"tools": [{"name": "f"}]}, "input_schema"),
        ({"tools": TOOLS, "tool_choice": {"type": "tool"}}, "tool_choice"),
        ({"mcp_servers": [{"type": "url"}]}, "mcp_servers"),
    ],
)
async def test_bad_input_is_refused_by_its_field(router, fields, named):
    error = await router.refused(MESSAGES, **fields)
    assert error["type"] == "invalid_request_error"
    assert named in error["message"]
