"""The fields that change an answer are honoured or refused, and what the vendors' APIs take is served."""

import json

import pytest

from tests.router.apis.scripted import (
    CHAT,
    COMPLETIONS,
    GENERATING,
    HELLO,
    MESSAGES,
    RESPONSES,
    TOKENIZE,
    WEATHER,
    tools_for,
)

CHAT_APIS = [CHAT, MESSAGES, RESPONSES]
CALL = {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "get_weather", "input": {}}]}


def text(words):
    return {"type": "text", "text": words}


def user(*blocks):
    return {"role": "user", "content": list(blocks)}


@pytest.mark.parametrize(
    ("path", "fields", "named"),
    [
        (MESSAGES, {"thread": {"type": "create"}}, "thread"),
        (MESSAGES, {"compaction": {"type": "summarize"}}, "compaction"),
        (MESSAGES, {"context_management": {"edits": [{"type": "compact_20260112"}]}}, "edits[0].type"),
        (RESPONSES, {"tools": [{"type": "shell"}]}, "tools[0]"),
        (RESPONSES, {"tools": [{"type": "apply_patch"}]}, "tools[0]"),
        (RESPONSES, {"tools": [{"type": "functoin", "name": "f"}]}, "functoin"),
        (COMPLETIONS, {"enable_thinking": False}, "enable_thinking"),
        (CHAT, {"include_reasoning": False}, "include_reasoning"),
        (CHAT, {"structured_outputs": {"regex": "a", "choice": ["a"]}}, "only one format"),
        (CHAT, {"messages": [*HELLO, {"role": "assistant", "Content": "Hi"}, *HELLO]}, "messages[1].Content"),
        (CHAT, {"maxTokens": 1}, "Did you mean 'max_tokens'"),
        (RESPONSES, {"temperatrue": 0}, "Did you mean 'temperature'"),
        (MESSAGES, {"tools": [{"name": "f", "input_schema": {}, "Description": "d"}]}, "tools[0].Description"),
    ],
)
async def test_what_cannot_be_honoured_is_refused_by_name(router, path, fields, named):
    assert named in (await router.refused(path, **fields))["message"]


async def test_a_clients_own_fields_and_second_spellings_are_accepted(router):
    message = HELLO[0] | {"provider_specific_fields": {"Content": 1}}
    await router.accepted(CHAT, messages=[message], reasoningEffort="low", reasoning_effort="low", chat_id="1")


@pytest.mark.parametrize("path", CHAT_APIS)
@pytest.mark.parametrize("off", [{"enable_thinking": False}, {"thinking": {"type": "disabled"}}])
async def test_thinking_is_turned_off_from_the_top_level(router, path, off):
    await router.accepted(path, **off)
    assert router.prompt.endswith("</think>\n\n")


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        *((path, {"thinking_token_budget": 7}) for path in CHAT_APIS),
        (MESSAGES, {"thinking": {"type": "enabled", "budget_tokens": 7}}),
        (CHAT, {"reasoning": {"max_tokens": 7}}),
    ],
)
async def test_a_thinking_budget_reaches_the_workers(router, path, fields):
    await router.accepted(path, **fields)
    assert router.rendered.sampling.reasoning_budget.max_tokens == 7


@pytest.mark.parametrize("path", GENERATING)
@pytest.mark.parametrize(
    ("kind", "form"),
    [
        ("regex", "marker+"),
        ("choice", ["marker", "no"]),
        ("grammar", 'start: "marker"'),
        ("json", {"const": "marker"}),
        ("json", json.dumps({"const": "marker"})),
    ],
)
async def test_both_spellings_of_structured_outputs_give_the_workers_one_grammar(router, path, kind, form):
    await router.accepted(path, structured_outputs={kind: form})
    await router.accepted(path, **{f"guided_{kind}": form})
    new, old = (rendered.sampling.grammar for rendered in router.fleet.rendered_requests)
    assert new == old and "marker" in new


async def test_a_stop_string_and_special_tokens_are_kept_on_request(router):
    router.fleet.say("a<|im_start|>b STOP c")
    reply = await router.accepted(COMPLETIONS, stop="STOP", include_stop_str_in_output=True, skip_special_tokens=False)
    assert reply["choices"][0]["text"] == "a<|im_start|>b STOP"


async def test_the_models_stop_strings_apply_unless_the_request_has_its_own(serve):
    router = await serve(generation_config={"stop_strings": ["there"]})
    assert (await router.accepted(COMPLETIONS))["choices"][0]["text"] == "Hi "
    assert (await router.accepted(COMPLETIONS, stop="."))["choices"][0]["text"] == "Hi there"


async def test_tokens_are_named_by_their_ids_on_request(router):
    options = {"return_tokens_as_token_ids": True, "return_token_ids": True}
    (chat,) = (await router.accepted(CHAT, logprobs=True, top_logprobs=1, **options))["choices"]
    entries = chat["logprobs"]["content"]
    assert [entry["token"] for entry in entries] == [f"token_id:{each}" for each in chat["token_ids"]]
    assert entries[0]["top_logprobs"][0]["token"] == "token_id:40"
    (plain,) = (await router.accepted(COMPLETIONS, logprobs=0, echo=True, **options))["choices"]
    token_ids = plain["prompt_token_ids"] + plain["token_ids"]
    assert plain["logprobs"]["tokens"] == [f"token_id:{each}" for each in token_ids]


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
async def test_prompt_logprobs_are_listed_as_vllm_lists_them(router, path):
    reply = await router.accepted(path, prompt_logprobs=2)
    first, *positions = (reply if path == CHAT else reply["choices"][0])["prompt_logprobs"]
    assert first is None and reply["choices"][0]["logprobs"] is None
    for token_id, position in zip(router.rendered.prompt[1:], positions, strict=True):
        assert position.keys() == {str(token_id), "40", "41"}
        assert position["41"] == {"logprob": -1 / 64, "rank": 2, "decoded_token": router.renderer.decode([41])}
        assert token_id in (40, 41) or position[str(token_id)]["logprob"] == -token_id / 8


async def test_prompt_and_output_each_get_their_own_number_of_alternatives(router):
    reply = await router.accepted(CHAT, prompt_logprobs=5, logprobs=True, top_logprobs=1)
    assert {len(entry["top_logprobs"]) for entry in reply["choices"][0]["logprobs"]["content"]} == {1}
    reply = await router.accepted(CHAT, prompt_logprobs=0, logprobs=True, top_logprobs=5)
    assert {len(position) for position in reply["prompt_logprobs"][1:]} == {1}


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
async def test_replies_name_the_weights(router, path):
    chunks = await router.accepted(path, stream=True, stream_options={"include_usage": True})
    assert {each["system_fingerprint"] for each in [await router.accepted(path), *chunks]} == {"scripted"}


async def test_a_message_of_no_tokens_only_computes_the_prompt(router):
    request = {"model": "tiny", "messages": HELLO, "max_tokens": 0}
    async with router.anthropic.messages.stream(**request) as stream:
        streamed = await stream.get_final_message()
    for message in (await router.anthropic.messages.create(**request), streamed):
        assert (message.content, message.stop_reason, message.usage.output_tokens) == ([], "max_tokens", 0)
        assert message.usage.input_tokens == len(router.rendered.prompt)


async def test_a_system_message_is_shown_until_it_is_cleared(router):
    reminder = {"role": "system", "content": "Mind the gap.", "clear_at": "next_user_message"}
    await router.accepted(MESSAGES, messages=[*HELLO, reminder])
    assert "Mind the gap." in router.prompt
    await router.accepted(MESSAGES, messages=[*HELLO, reminder, {"role": "assistant", "content": "Yes."}, *HELLO])
    assert "Mind the gap." not in router.prompt


async def test_the_model_sees_a_tools_examples_and_that_a_call_failed(router):
    tools = [tools_for(MESSAGES, WEATHER)[0] | {"input_examples": [{"city": "Oslo"}]}]
    result = {"type": "tool_result", "tool_use_id": "c", "content": "No such city", "is_error": True}
    await router.accepted(MESSAGES, tools=tools, messages=[*HELLO, CALL, user(result)])
    assert "Oslo" in router.prompt and "Error: No such city" in router.prompt


async def test_search_results_and_documents_of_blocks_are_read(router):
    found = {"type": "search_result", "source": "kb://1", "title": "Rain", "content": [text("It rains.")]}
    document = {"type": "document", "context": "From May", "source": {"type": "content", "content": [text("Sun.")]}}
    result = {"type": "tool_result", "tool_use_id": "c", "content": [found]}
    await router.accepted(MESSAGES, messages=[user(found, document), CALL, user(result)])
    assert router.prompt.count("Rain\n\nSource: kb://1\n\nIt rains.") == 2 and "From May\n\nSun." in router.prompt


async def test_a_compaction_block_replaces_what_came_before_it(router):
    compacted = {"role": "assistant", "content": [{"type": "compaction", "content": "We met."}, text("So.")]}
    await router.accepted(MESSAGES, system="Be brief.", messages=[user(text("Old")), compacted, *HELLO])
    assert [message["content"] for message in router.rendered.chat.messages] == ["Be brief.", "We met.", "So.", "Hello"]


async def test_a_history_with_anthropics_own_tools_is_read(router):
    found = [{"type": "web_search_result", "title": "Rain", "url": "u", "encrypted_content": "opaque"}]
    blocks = [
        {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {"query": "weather"}},
        {"type": "web_search_tool_result", "tool_use_id": "s", "content": found},
        text("It rains."),
    ]
    await router.accepted(MESSAGES, messages=[*HELLO, {"role": "assistant", "content": blocks}, *HELLO])
    assert all(each in router.prompt for each in ("weather", "Rain", "It rains.")) and "opaque" not in router.prompt


@pytest.mark.parametrize(
    "spelling",
    [
        {"content": [{"type": "thinking", "thinking": "Hm.", "signature": "s"}, text("Yes.")]},
        {"content": [{"type": "thinking", "thinking": [text("H"), text("m.")]}, text("Yes.")]},
        {"content": [{"type": "redacted_thinking", "data": "x"}, {"type": "reasoning", "text": "Hm."}, text("Yes.")]},
        {"content": "Yes.", "thinking_blocks": [{"type": "thinking", "thinking": "Hm."}]},
    ],
)
async def test_thinking_parts_in_a_chat_history_are_reasoning(router, spelling):
    await router.accepted(CHAT, messages=[*HELLO, {"role": "assistant", **spelling}, *HELLO])
    assert router.rendered.chat.messages[1] == {"role": "assistant", "content": "Yes.", "reasoning_content": "Hm."}


async def test_older_and_custom_calls_in_a_chat_history_are_calls(router):
    def counted(call, result):
        return router.accepted(TOKENIZE, messages=[*HELLO, {"role": "assistant", **call}, {"content": "21", **result}])

    function, result = {"name": "f", "arguments": '{"input": "x"}'}, {"role": "tool", "tool_call_id": "c"}
    expected = await counted({"tool_calls": [{"id": "c", "function": function}]}, result)
    assert await counted({"function_call": function}, {"role": "function", "name": "f"}) == expected
    custom = {"id": "c", "type": "custom", "custom": {"name": "f", "input": "x"}}
    assert await counted({"tool_calls": [custom]}, result) == expected


async def test_a_responses_history_may_have_nulls_and_openais_own_tools(router):
    items = [
        {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}", "namespace": None},
        {"type": "function_call_output", "call_id": "c", "name": None, "output": "first result"},
        {"type": "shell_call", "call_id": "s", "action": {"commands": ["uptime"]}},
        {"type": "shell_call_output", "call_id": "s", "output": [{"stdout": "second result"}]},
    ]
    await router.accepted(RESPONSES, input=[*HELLO, *items])
    assert all(each in router.prompt for each in ("first result", "uptime", "second result"))


async def test_input_tokens_counts_what_a_response_would_be_given(router):
    first = await router.openai.responses.create(model="tiny", input="Hello")
    fields = {"model": "tiny", "input": "More", "previous_response_id": first.id, "instructions": "Be brief."}
    counted = await router.openai.responses.input_tokens.count(**fields)
    assert counted.input_tokens == (await router.openai.responses.create(**fields)).usage.input_tokens
