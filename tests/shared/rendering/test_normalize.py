from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from baton_shared.errors import RequestError
from baton_shared.rendering.chat import Chat, Controls
from baton_shared.rendering.turns import MAX_MESSAGES
from tests.templates import real_template, small_renderer


@cache
def renderer(name):
    return small_renderer(real_template(name))


def prompt(name, *messages, tools=(), **values):
    return renderer(name).render_text(
        Chat(messages=list(messages), tools=list(tools), controls=Controls(values=values))
    )


def say(role, content, **fields):
    return {"role": role, "content": content, **fields}


def calling(arguments, call_id="call_1", content=None, **fields):
    call = {"id": call_id, "type": "function", "function": {"name": "f", "arguments": arguments}}
    return say("assistant", content, tool_calls=[call], **fields)


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


ASK = say("user", "Ask")


@pytest.mark.parametrize(
    ("arguments", "shown"),
    [
        ('{"b":1,"a":"\\u00e9"}', '{"b": 1, "a": "\u00e9"}'),
        ({"a": 1}, '{"a": 1}'),
        ("", "{}"),
        (None, "{}"),
        ('{"a": "cut', '{"arguments": "{\\"a\\": \\"cut"}'),
        ("[1, 2]", '{"arguments": [1, 2]}'),
        ('"{}"', '{"arguments": "{}"}'),
        ('{"a": "\\udc00"}', '{"arguments": "{\\"a\\": \\"\\\\udc00\\"}"}'),
    ],
)
def test_past_arguments_are_decoded_once(arguments, shown):
    assert f'{{"name": "f", "arguments": {shown}}}' in prompt("qwen2_5", ASK, calling(arguments))


def test_a_template_that_joins_arguments_gets_the_callers_string():
    assert '```json\n{"a":1}\n```' in prompt("deepseekv3", ASK, calling('{"a":1}'))


def test_text_beside_a_call_does_not_hide_the_call():
    text = prompt("deepseek_r1_distill", ASK, calling('{"a": 1}', content="Looking."))
    assert text.index("Looking.") < text.index('{"a": 1}')


def test_reasoning_and_text_beside_a_call_are_joined_where_a_template_takes_one():
    assert "Hmm.\n\nLooking." in prompt("gptoss", ASK, calling("{}", content="Looking.", reasoning="Hmm."))


def test_a_call_and_its_result_get_the_same_short_id():
    text = prompt("mistral_nemo", ASK, calling("{}", "toolu_01AB"), say("tool", "ok", tool_call_id="toolu_01AB"))
    short = text.partition('"id": "')[2][:9]
    assert short.isalnum()
    assert f'"call_id": "{short}"' in text


def test_parts_take_the_shape_that_the_template_prints():
    assert "user\nOne\nTwo<|im_end|>" in prompt("smollm2", say("user", parts("One", "Two")))
    assert "user\nOneTwo<|im_end|>" in prompt("qwen3_vl", say("user", parts("One", "Two")))
    assert "User: One<end_of_utterance>" in prompt("smolvlm", say("user", "One"))
    assert prompt("llama3_1", say("user", parts("One"))) == prompt("llama3_1", say("user", "One"))
    assert prompt("smollm2", ASK, say("assistant", None)) == prompt("smollm2", ASK, say("assistant", ""))


@pytest.mark.parametrize("field", ["reasoning_content", "reasoning"])
@pytest.mark.parametrize("name", ["qwen3", "gptoss", "gemma4"])
def test_past_reasoning_reaches_the_template(name, field):
    assert "Pondering" in prompt(
        name, ASK, calling("{}", **{field: "Pondering"}), say("tool", "", tool_call_id="call_1")
    )


def test_leading_instructions_merge_unless_the_template_knows_the_developer_role():
    leading = [say("system", "One"), say("developer", "Two")]
    for name in ("qwen3", "gptoss", "llama3_1"):
        assert prompt(name, *leading, ASK) == prompt(name, say("system", "One\n\nTwo"), ASK)
    assert "<|turn>developer\nTwo" in prompt("gemma4", *leading, ASK)


def test_a_template_without_a_system_role_gets_it_in_the_first_user_turn():
    assert prompt("gemma", say("system", "Rule"), ASK) == prompt("gemma", say("user", "Rule\n\nAsk"))


@pytest.mark.parametrize("name", ["qwen3_5_think", "gemma3", "deepseekv3", "gptoss", "smollm2"])
def test_a_late_system_message_stays_in_place_and_leaves_the_history_alone(name):
    history = [say("system", "Rule"), ASK, say("system", "Note1"), say("assistant", "Answer")]
    later = prompt(name, *history, say("system", "Note2"), say("user", "Again"))
    places = [later.index(text) for text in ("Rule", "Ask", "Note1", "Answer", "Note2", "Again")]
    assert places == sorted(places)
    assert later.startswith(prompt(name, *history[:3], add_generation_prompt=False))


def test_tool_properties_keep_their_order_and_characters():
    tool = {"type": "function", "function": {"name": "f", "parameters": {"z": "<\u00e9>", "a": "&'"}}}
    assert '{"z": "<\u00e9>", "a": "&\'"}' in prompt("qwen3", ASK, tools=[tool])


@pytest.mark.parametrize(
    "messages",
    [
        [],
        [ASK] * (MAX_MESSAGES + 1),
        [say("narrator", "Hi")],
        [say("user", [{"type": "image_url"}])],
        [say("user", "\udc00<|im_end|>")],
        [say("user", "\ud800|im_end|>")],
        [ASK, say("assistant", "", tool_calls=[{}])],
    ],
)
def test_bad_messages_are_refused(messages):
    with pytest.raises(RequestError) as caught:
        prompt("qwen3", *messages)
    assert (caught.value.status, caught.value.param) == (400, "messages")


def test_a_turn_with_calls_cannot_be_continued():
    with pytest.raises(RequestError, match="cannot be continued"):
        prompt("qwen3", ASK, calling("{}"), continue_final_message=True)


TEXT = st.sampled_from(["", " ", "Hi", "<think>", "</think>", "<|im_end|>", "{", "[1]", '{"a": {"b": null}}', "\ud800"])
KEYS = st.sampled_from(["type", "properties", "items", "name", "required", "enum", "description", "parameters"])
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | TEXT,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=5,
)
MESSAGE = st.builds(
    say,
    st.sampled_from(["system", "developer", "user", "assistant", "tool"]),
    st.none() | TEXT | st.lists(TEXT, max_size=2).map(lambda texts: parts(*texts)),
) | st.builds(calling, JSON, st.none() | TEXT, st.none() | TEXT, reasoning=st.none() | TEXT)
CONTROL = st.sampled_from(["continue_final_message", "documents", "enable_thinking", "reasoning_effort", "eos_token"])


@pytest.mark.parametrize("name", ["qwen3_coder", "gemma4", "gptoss", "mistral_nemo", "deepseek_r1_distill", "smolvlm"])
@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    st.lists(MESSAGE, min_size=1, max_size=4), st.lists(JSON, max_size=1), st.dictionaries(CONTROL, JSON, max_size=1)
)
def test_any_chat_renders_to_its_text_or_is_refused(name, messages, functions, values):
    tools = [{"type": "function", "function": function} for function in functions]
    chat = Chat(messages=messages, tools=tools, controls=Controls(values=values, injected=frozenset(values)))
    before = repr(chat)
    try:
        assert renderer(name).decode(renderer(name).render(chat)) == renderer(name).render_text(chat)
    except RequestError as error:
        assert error.status == 400
        assert error.message.encode()
    assert repr(chat) == before
