import json

import pytest

from tests.router.apis.scripted import CHAT, CLOCK, END, HELLO, WEATHER, qwen_call, tools_for

TOOLS = tools_for(CHAT, WEATHER, CLOCK)
TWO_CALLS = f"<think>\nHm.\n</think>\n\nOne moment.\n{qwen_call('get_weather', city='Zürich')}\n{qwen_call('get_time')}"


async def complete(router, stream, **fields):
    """The completion as the official client returns it, or assembles it from a stream."""
    from openai.lib.streaming.chat import ChatCompletionStreamState

    fields = {"model": "tiny", "messages": HELLO} | fields
    if not stream:
        return await router.openai.chat.completions.create(**fields)
    state = ChatCompletionStreamState()
    async for chunk in await router.openai.chat.completions.create(
        **fields, stream=True, stream_options={"include_usage": True}
    ):
        state.handle_chunk(chunk)
    return state.current_completion_snapshot


def summary(choice):
    message = choice.message
    calls = [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or ()]
    return getattr(message, "reasoning_content", None), message.content, calls, choice.finish_reason


both_ways = pytest.mark.parametrize("stream", [False, True])


@both_ways
async def test_an_answer_has_its_text_and_usage(router, stream):
    router.fleet.num_cached_tokens = 3
    completion = await complete(router, stream)
    assert summary(completion.choices[0]) == (None, "Hi there.", [], "stop")
    assert router.prompt == "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n"
    usage = completion.usage
    assert (usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens) == (len(router.rendered.prompt), 3)
    assert usage.completion_tokens == len(router.renderer.encode("Hi there." + END, False))
    assert usage.total_tokens == usage.prompt_tokens + usage.completion_tokens


@both_ways
async def test_an_answer_that_ends_at_once_is_an_empty_string(router, stream):
    router.fleet.say("")
    completion = await complete(router, stream)
    assert (summary(completion.choices[0]), completion.usage.completion_tokens) == ((None, "", [], "stop"), 1)


@both_ways
async def test_a_tool_round_trip(router, stream):
    router.fleet.say(qwen_call("get_weather", city="Paris"), "Sunny.")
    (choice,) = (await complete(router, stream, tools=TOOLS)).choices
    assert summary(choice) == (None, None, [("get_weather", {"city": "Paris"})], "tool_calls")
    result = {"role": "tool", "tool_call_id": choice.message.tool_calls[0].id, "content": "21 degrees"}
    second = await complete(router, stream, tools=TOOLS, messages=[*HELLO, choice.message, result])
    assert second.choices[0].message.content == "Sunny."
    assert qwen_call("get_weather", city="Paris") in router.prompt
    assert "<tool_response>\n21 degrees\n</tool_response>" in router.prompt


@pytest.mark.parametrize("tokens_per_step", [1, 2, 7, 1000])
async def test_a_stream_assembles_to_the_unstreamed_reply_however_it_is_cut(router, tokens_per_step):
    router.fleet.say([token_id for character in TWO_CALLS for token_id in router.renderer.encode(character, False)])
    router.fleet.tokens_per_step = tokens_per_step
    whole, streamed = [await complete(router, stream, tools=TOOLS) for stream in (False, True)]
    calls = [("get_weather", {"city": "Zürich"}), ("get_time", {})]
    assert summary(whole.choices[0]) == summary(streamed.choices[0]) == ("Hm.", "One moment.", calls, "tool_calls")
    assert len({call.id for call in streamed.choices[0].message.tool_calls}) == 2
    assert whole.usage == streamed.usage
    assert 0 < whole.usage.completion_tokens_details.reasoning_tokens < len("<think>\nHm.\n</think>")


@both_ways
async def test_a_budget_that_ends_inside_a_call_is_length(router, stream):
    router.fleet.say(TWO_CALLS)
    budget = len(router.renderer.encode(TWO_CALLS, False)) - 5
    (choice,) = (await complete(router, stream, tools=TOOLS, max_completion_tokens=budget)).choices
    arguments = [call.function.arguments for call in choice.message.tool_calls]
    assert (arguments, choice.finish_reason) == (['{"city": "Zürich"}', ""], "length")


async def test_without_parallel_calls_the_choice_stops_after_one(router):
    router.fleet.say(TWO_CALLS)
    (choice,) = (await complete(router, False, tools=TOOLS, parallel_tool_calls=False)).choices
    assert (len(choice.message.tool_calls), choice.finish_reason) == (1, "tool_calls")
    assert router.fleet.dispatched_requests[0].stopped == {0}


@both_ways
@pytest.mark.parametrize("tokens_per_step", [1, 100])
async def test_each_choice_ends_by_itself(router, stream, tokens_per_step):
    router.fleet.say("One STOP and more", "Two STO", "Three" * 20)
    router.fleet.tokens_per_step = tokens_per_step
    completion = await complete(router, stream, n=3, stop="STOP", max_tokens=12)
    texts = [(choice.message.content, choice.finish_reason) for choice in completion.choices]
    cut = router.renderer.decode(router.renderer.encode("Three" * 20, False)[:12])
    assert texts == [("One ", "stop"), ("Two STO", "stop"), (cut, "length")]
    lengths = [len(router.renderer.encode(text, False)) for text in ("One STOP", "Two STO" + END)]
    assert completion.usage.completion_tokens == sum(lengths) + 12


async def test_stop_strings_wait_for_min_tokens(router):
    router.fleet.say("X one X two")
    body = await router.accepted(CHAT, stop=["X", ""], min_tokens=2)
    assert body["choices"][0]["message"]["content"] == "X one "


async def test_a_stop_token_is_counted_but_not_shown(router):
    router.fleet.say("aXb")
    body = await router.accepted(CHAT, stop_token_ids=list(router.renderer.encode("X", False)))
    assert (body["choices"][0]["message"]["content"], body["usage"]["completion_tokens"]) == ("a", 2)


@both_ways
async def test_logprobs_cover_every_token_and_spell_its_bytes(router, stream):
    router.fleet.say("A🙂")
    (choice,) = (await complete(router, stream, logprobs=True, top_logprobs=2)).choices
    entries = choice.logprobs.content
    assert bytes(byte for entry in entries for byte in entry.bytes).decode() == "A🙂" + END
    assert [entry.logprob for entry in entries] == [-each / 8 for each in router.renderer.encode("A🙂" + END, False)]
    assert all([other.logprob for other in entry.top_logprobs] == [0, -1 / 64] for entry in entries)


async def test_token_ids_are_returned_when_asked_for(router):
    expected = list(router.renderer.encode("Hi there." + END, False))
    body = await router.accepted(CHAT, return_token_ids=True)
    assert (body["prompt_token_ids"], body["choices"][0]["token_ids"]) == (list(router.rendered.prompt), expected)
    chunks = await router.accepted(CHAT, return_token_ids=True, stream=True)
    assert chunks[0]["prompt_token_ids"] == body["prompt_token_ids"]
    assert [token_id for chunk in chunks for token_id in chunk["choices"][0]["token_ids"]] == expected


async def test_a_prefill_is_continued(router):
    messages = [*HELLO, {"role": "assistant", "content": "Well,"}]
    await router.accepted(CHAT, messages=messages, continue_final_message=True)
    assert router.prompt.endswith("Well,")
    kwargs = {"continue_final_message": False}
    error = await router.refused(CHAT, messages=messages, continue_final_message=True, chat_template_kwargs=kwargs)
    assert error["param"] == "continue_final_message"


async def test_sampling_comes_from_the_request_then_from_the_model(serve):
    config = {"temperature": 0.6, "top_k": 20, "top_p": 0.95, "repetition_penalty": 1.1, "eos_token_id": [7, 9]}
    router = await serve(generation_config=config)
    await router.accepted(CHAT, max_tokens=1, temperature=None)
    first = router.rendered.sampling
    assert (first.temperature, first.top_k, first.top_p, first.repetition_penalty) == (0.6, 20, 0.95, 1.1)
    assert first.stop_token_ids == {7, 9}
    await router.accepted(CHAT, max_tokens=1)
    assert router.rendered.sampling.seed != first.seed

    extras = {"min_p": 0.1, "presence_penalty": 1, "frequency_penalty": -1, "logit_bias": {"5": -100}, "priority": -2}
    await router.accepted(
        CHAT,
        max_tokens=1,
        temperature=0,
        top_k=-1,
        seed=-1,
        ignore_eos=True,
        stop_token_ids=[3],
        cache_salt="s",
        **extras,
    )
    own = router.rendered.sampling
    assert (own.temperature, own.top_k, own.seed, own.stop_token_ids) == (0, 0, 2**64 - 1, {3})
    assert (own.min_p, own.presence_penalty, own.frequency_penalty, own.logit_bias) == (0.1, 1, -1, {5: -100})
    assert (router.rendered.cache_salt, router.rendered.priority) == ("s", -2)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "wizard", "content": "x"}]}, "messages[0].role"),
        ({"messages": [{"content": "x"}]}, "messages[0].role"),
        ({"messages": [{"role": "user"}]}, "messages[0].content"),
        ({"messages": [{"role": "user", "content": [{"type": "text"}]}]}, "messages[0].content[0].text"),
        ({"messages": [{"role": "user", "content": [{"type": "hologram"}]}]}, "messages[0].content[0]"),
        ({"temperature": -1}, "temperature"),
        ({"top_p": "high"}, "top_p"),
        ({"n": 129}, "n"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_tokens": 2, "min_tokens": 3}, "min_tokens"),
        ({"stop": ["x" * 257]}, "stop[0]"),
        ({"logit_bias": {"99999": 1}}, "logit_bias"),
        ({"logit_bias": {"five": 1}}, "logit_bias"),
        ({"stop_token_ids": [-1]}, "stop_token_ids"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"tools": [{"type": "custom", "custom": {"name": "patch"}}]}, "tools[0].type"),
        ({"tools": [{"type": "function", "function": {}}]}, "tools[0].function.name"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "absent"}}}, "tool_choice"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema.schema"),
        ({"response_format": {"type": "json_object"}, "ignore_eos": True}, "ignore_eos"),
        ({"functions": [WEATHER]}, "functions"),
        ({"guided_regex": "a+", "response_format": {"type": "json_object"}}, "guided_regex"),
        ({"modalities": ["text", "audio"]}, "modalities[1]"),
        ({"web_search_options": {}}, "web_search_options"),
        ({"best_of": 3}, "best_of"),
        ({"prompt_logprobs": 1, "stream": True}, "prompt_logprobs"),
    ],
)
async def test_bad_input_is_refused_by_its_field(router, fields, param):
    error = await router.refused(CHAT, **fields)
    assert (error["type"], error["param"]) == ("invalid_request_error", param)
