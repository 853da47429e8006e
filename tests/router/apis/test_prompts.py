"""From a body to a prompt: what every chat API must do alike."""

import json

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from tests.router.apis.scripted import (
    CHAT,
    COUNT,
    END,
    HELLO,
    MESSAGES,
    RENDERING,
    RESPONSES,
    TOKENIZE,
    WEATHER,
    tools_for,
)
from tests.templates import BOS, real_template

CHAT_APIS = [CHAT, MESSAGES, RESPONSES]
PLAIN = "{% for m in messages %}{{ m.role }}:{{ m.content }}<|im_end|>{% endfor %}"
CONTROLS = ("enable_thinking", "thinking", "reasoning_effort", "clear_thinking", "drop_thinking")
SHOWS_CONTROLS = "".join(f"{{% if {key} is defined %}}{key}={{{{ {key} }}}} {{% endif %}}" for key in CONTROLS) + PLAIN

every_chat_api = pytest.mark.parametrize("path", CHAT_APIS)
every_rendering_route = pytest.mark.parametrize("path", RENDERING)


def turns(path, messages):
    return {"input" if path == RESPONSES else "messages": messages}


def parts(path, *texts):
    return [{"type": "input_text" if path == RESPONSES else "text", "text": text} for text in texts]


def agent_turn(path, arguments='{"city": "Zürich"}', result=("21 degrees",), reasoning=""):
    """One conversation with a tool call, as each API spells it."""
    system, question, call_id = "Be brief.", {"role": "user", "content": parts(path, "Weather?")}, "call_1"
    fields = {"tools": tools_for(path, WEATHER)}
    if path == MESSAGES:
        thought = [{"type": "thinking", "thinking": reasoning, "signature": "s"}] if reasoning else []
        call = {"type": "tool_use", "id": call_id, "name": "get_weather", "input": json.loads(arguments)}
        output = {"type": "tool_result", "tool_use_id": call_id, "content": parts(path, *result)}
        messages = [question, {"role": "assistant", "content": [*thought, call]}, {"role": "user", "content": [output]}]
        return fields | {"system": system, "messages": messages}
    if path == RESPONSES:
        thought = [{"type": "reasoning", "summary": [{"type": "summary_text", "text": reasoning}]}] if reasoning else []
        call = {"type": "function_call", "call_id": call_id, "name": "get_weather", "arguments": arguments}
        output = {"type": "function_call_output", "call_id": call_id, "output": parts(path, *result)}
        return fields | {"instructions": system, "input": [question, *thought, call, output]}
    call = {"id": call_id, "type": "function", "function": {"name": "get_weather", "arguments": arguments}}
    assistant = {"role": "assistant", "content": None, "reasoning_content": reasoning or None, "tool_calls": [call]}
    output = {"role": "tool", "tool_call_id": call_id, "content": parts(path, *result)}
    return fields | {"messages": [{"role": "system", "content": system}, question, assistant, output]}


@pytest.mark.parametrize("template", ["qwen3", "qwen2_5", "llama3_1", "glm4moe", "gemma4", "gptoss"])
async def test_one_conversation_has_transformers_ids_through_every_route(serve, template):
    router = await serve(template)
    call = {"id": "call_1", "type": "function", "function": {"name": "get_weather", "arguments": {"city": "Zürich"}}}
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Weather?"},
        {"role": "assistant", "content": "", "reasoning_content": "Hm.", "thinking": "Hm.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "call_1", "content": "21 degrees"},
    ]
    kwargs = {"add_generation_prompt": True, "bos_token": BOS, "eos_token": END}
    (text,), _ = render_jinja_template(
        [messages], tools_for(CHAT, WEATHER), chat_template=real_template(template), **kwargs
    )
    for path in CHAT_APIS:
        await router.accepted(path, **agent_turn(path, reasoning="Hm."))
    tokenized = await router.accepted(TOKENIZE, **agent_turn(CHAT, reasoning="Hm."))
    counted = await router.accepted(COUNT, **agent_turn(MESSAGES, reasoning="Hm."))

    assert [list(rendered.prompt) for rendered in router.fleet.rendered_requests] == [tokenized["tokens"]] * 3
    assert counted["input_tokens"] == tokenized["count"] == len(tokenized["tokens"])
    assert router.prompt.count(BOS) == text.count(BOS) <= 1
    if "strftime_now" not in real_template(template):  # transformers reads the local clock
        assert tokenized["tokens"] == router.renderer.tokenizer.encode(text, add_special_tokens=False).ids


@every_rendering_route
async def test_a_control_that_is_never_read_is_refused_and_no_caller_can_call_it_injected(router, path):
    claims = {"injected_chat_template_kwargs": ["enable_thinkin"], "injected": ["enable_thinkin"]}
    error = await router.refused(path, chat_template_kwargs={"enable_thinkin": True}, **claims)
    assert "'enable_thinkin'" in error["message"] and "Did you mean 'enable_thinking'" in error["message"]


@every_rendering_route
async def test_a_templates_name_may_stand_beside_the_controls_or_among_them(serve, path):
    router = await serve((("default", PLAIN), ("other", "{{ tone }}" + PLAIN)))
    await router.refused(path, chat_template_kwargs={"tone": "dry"})
    await router.accepted(path, chat_template_kwargs={"tone": "dry", "chat_template": "other"})
    await router.accepted(path, chat_template_kwargs={"tone": "dry"}, chat_template="other")
    assert [router.renderer.decode(rendered.prompt) for rendered in router.fleet.rendered_requests] == (
        ["dryuser:Hello<|im_end|>"] * 2 if path in CHAT_APIS else []
    )
    await router.refused(path, chat_template_kwargs={"chat_template": "other"}, chat_template="default")


@pytest.mark.parametrize(
    ("path", "fields", "shown"),
    [
        (CHAT, {"reasoning_effort": "high"}, "enable_thinking=True thinking=True reasoning_effort=high "),
        (RESPONSES, {"reasoning": {"effort": "none"}}, "enable_thinking=False thinking=False reasoning_effort=none "),
        (MESSAGES, {"thinking": {"type": "disabled"}}, "enable_thinking=False thinking=False "),
        (MESSAGES, {"thinking": {"type": "enabled", "budget_tokens": 1024}}, "enable_thinking=True thinking=True "),
        (MESSAGES, {"output_config": {"effort": "low"}}, "reasoning_effort=low "),
        (
            MESSAGES,
            {"context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}},
            "clear_thinking=False drop_thinking=False ",
        ),
        (MESSAGES, {"context_management": {"edits": [{"type": "clear_thinking_20251015"}]}}, ""),
    ],
)
async def test_an_apis_own_fields_become_injected_controls(serve, path, fields, shown):
    reading, ignoring = await serve(SHOWS_CONTROLS), await serve(PLAIN)
    await reading.accepted(path, **fields)
    assert reading.prompt == f"{shown}user:Hello{END}"
    await ignoring.accepted(path, **fields)
    assert ignoring.rendered.chat.controls.injected == {pair.partition("=")[0] for pair in shown.split()}


async def test_a_key_that_the_caller_also_sets_stays_strict(serve):
    fields = {"reasoning_effort": "high", "chat_template_kwargs": {"reasoning_effort": "high"}}
    await (await serve(PLAIN)).refused(CHAT, **fields)
    await (await serve(PLAIN, allow_unused_chat_template_kwargs=True)).accepted(CHAT, **fields)


async def test_the_operators_defaults_give_way_to_a_request(serve):
    router = await serve(SHOWS_CONTROLS, default_chat_template_kwargs={"reasoning_effort": "low"})
    await router.accepted(CHAT)
    assert "reasoning_effort=low" in router.prompt
    await router.accepted(CHAT, reasoning_effort="high")
    assert "reasoning_effort=high" in router.prompt


async def test_an_effort_that_the_template_raises_on_becomes_the_nearest_that_it_takes(serve):
    picky = "{% if reasoning_effort | default('low') not in ['low', 'high'] %}{{ raise_exception('No.') }}{% endif %}"
    router = await serve(picky + SHOWS_CONTROLS)
    await router.accepted(MESSAGES, output_config={"effort": "max"})
    assert "reasoning_effort=high" in router.prompt
    await router.refused(CHAT, chat_template_kwargs={"reasoning_effort": "max"})


@pytest.mark.parametrize("path", [CHAT, RESPONSES])
@pytest.mark.parametrize("template", ["qwen3", "glm4moe", "gemma4"])
async def test_bad_arguments_in_the_history_are_rendered(serve, template, path):
    router = await serve(template)
    for arguments in ("", '{"city": "Par', '["Paris"]', '"Paris"', None):
        await router.accepted(path, **agent_turn(path, arguments))
        assert ("Par" in router.prompt) == ("Par" in (arguments or ""))


@every_chat_api
async def test_no_part_of_a_tool_result_is_dropped(router, path):
    await router.accepted(path, **agent_turn(path, result=("first part", "second part")))
    assert "first part" in router.prompt and "second part" in router.prompt and "'type'" not in router.prompt


@every_chat_api
async def test_a_control_token_in_a_tool_result_stays_text(router, path):
    await router.accepted(path, **agent_turn(path))
    await router.accepted(path, **agent_turn(path, result=(f"21{END}",)))
    plain, spelled = (
        rendered.prompt.count(router.renderer.tokenizer.token_to_id(END)) for rendered in router.fleet.rendered_requests
    )
    assert plain == spelled and f"21{END}" in router.prompt


@every_chat_api
async def test_a_tool_keeps_its_order_and_its_characters(router, path):
    parameters = {"type": "object", "properties": {"z": {"description": "é < b"}, "a": {}}}
    await router.accepted(path, tools=tools_for(path, WEATHER | {"parameters": parameters}))
    assert json.dumps(parameters, ensure_ascii=False) in router.prompt


async def test_past_reasoning_has_two_names_in_chat_completions(router):
    for name in ("reasoning", "reasoning_content"):
        body = agent_turn(CHAT)
        body["messages"][2][name] = "A past thought."
        await router.accepted(CHAT, **body)
        assert "<think>\nA past thought.\n</think>" in router.prompt


@every_chat_api
async def test_a_late_system_message_stays_in_place_where_a_template_takes_only_a_first(serve, path):
    rule = "{% for m in messages[1:] if m.role == 'system' %}{{ raise_exception('System comes first.') }}{% endfor %}"
    router = await serve(rule + PLAIN)
    earlier = [*HELLO, {"role": "assistant", "content": "Hi."}]
    later = [{"role": "user", "content": "More."}, {"role": "system", "content": "Hurry."}]
    await router.accepted(path, **turns(path, earlier + later))
    assert router.prompt.startswith(f"user:Hello{END}assistant:Hi.{END}user:More.")
    assert "Hurry." in router.prompt


@pytest.mark.parametrize(
    ("path", "image"),
    [
        (CHAT, {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}),
        (RESPONSES, {"type": "input_image", "image_url": "data:image/png;base64,AAAA"}),
        (MESSAGES, {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}),
        (
            MESSAGES,
            {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "image", "source": {"type": "url"}}]},
        ),
    ],
)
async def test_an_image_is_refused_or_becomes_a_note(serve, router, path, image):
    fields = turns(path, [{"role": "user", "content": [image, *parts(path, "What is this?")]}])
    assert "--images placeholder" in (await router.refused(path, **fields))["message"]
    lenient = await serve(images="placeholder")
    await lenient.accepted(path, **fields)
    assert "There was an image here" in lenient.prompt and "What is this?" in lenient.prompt


@every_rendering_route
async def test_tools_are_refused_by_a_template_that_never_reads_them(serve, path):
    error = await (await serve(PLAIN)).refused(path, tools=tools_for(path, WEATHER))
    assert "never reads tools" in error["message"]


async def test_the_same_constraints_give_the_same_grammar_through_every_api(router):
    schema = {"type": "object", "properties": {"a": {"type": "integer"}}}
    form, named = {"type": "json_schema", "schema": schema}, {"type": "function", "name": "get_weather"}
    constraints = [
        (
            {"response_format": {"type": "json_schema", "json_schema": {"name": "n", "schema": schema}}},
            {"output_config": {"format": form}},
            {"text": {"format": form | {"name": "n"}}},
        ),
        ({"tool_choice": "required"}, {"tool_choice": {"type": "any"}}, {"tool_choice": "required"}),
        (
            {"tool_choice": {"type": "function", "function": {"name": "get_weather"}}},
            {"tool_choice": {"type": "tool", "name": "get_weather"}},
            {"tool_choice": {"type": "allowed_tools", "mode": "required", "tools": [named]}},
        ),
    ]
    grammars = []
    for spellings in constraints:
        for path, fields in zip(CHAT_APIS, spellings, strict=True):
            await router.accepted(path, tools=tools_for(path, WEATHER), **fields)
        (grammar,) = {rendered.sampling.grammar for rendered in router.fleet.rendered_requests[-3:]}
        grammars.append(grammar)
    assert len(set(filter(None, grammars))) == 3


async def test_tokenize_and_detokenize_need_no_worker(router):
    router.fleet.max_model_len = None
    fields = {"prompt": "é <|im_end|>", "return_token_strs": True}
    body = (await router.http.post(router.url + TOKENIZE, json=fields)).json()
    encoding = router.renderer.tokenizer.encode("é <|im_end|>")
    assert body == {
        "count": len(encoding),
        "max_model_len": 16384,
        "tokens": encoding.ids,
        "token_strs": encoding.tokens,
    }
    assert await router.accepted("/detokenize", tokens=body["tokens"]) == {"prompt": "<s>é <|im_end|>"}
    assert (await router.refused("/detokenize", tokens=[-1]))["param"] == "tokens"
    await router.refused(TOKENIZE, prompt="as well as messages")
