"""The APIs on real processes and a real Redis. A grammar or a bias makes the workers say what a test needs."""

import json
from datetime import UTC, datetime

import anthropic
import openai
import pytest
from tokenizers import Tokenizer

from tests.fleet import Fleet
from tests.router.apis.scripted import (
    BODIES,
    CHAT,
    COMPLETIONS,
    GENERATING,
    HELLO,
    MESSAGES,
    RENDERING,
    RESPONSES,
    events_of,
    tools_for,
)
from tests.templates import model_folder, real_template


@pytest.fixture(scope="module")
def tool_fleet(tmp_path_factory):
    """Two routers and unpaced simulated workers, with a template that knows tools."""
    folder = tmp_path_factory.mktemp("tool-fleet")
    checkpoint = model_folder(folder / "model", real_template("qwen2_5"), eos="<|im_end|>")
    with Fleet(checkpoint.folder, folder, simulate=True, step_ms=0) as fleet:
        fleet.start(rerender_share=1).add_router()
        fleet.wait()
        yield fleet


def post(fleet, path, **fields):
    status, _, text = fleet.router.request(path, BODIES[path] | fields)
    return status, events_of(text) if status == 200 and fields.get("stream") else json.loads(text)


def openai_client(fleet, router=0):
    return openai.OpenAI(base_url=f"{fleet.routers[router].url}/v1", api_key="none", max_retries=0)


def saying(text):
    """Fields that leave the model only one thing to say: `text` as a JSON string."""
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": {"const": text}}}}


def streamed_text(chunks):
    return "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks)


@pytest.mark.parametrize("path", RENDERING)
def test_no_caller_can_say_injected(simulated_fleet, path):
    fields = {"chat_template_kwargs": {"typo": True}, "injected_chat_template_kwargs": ["typo"]}
    status, body = post(simulated_fleet, path, **fields)
    assert status == 400 and "typo" in body["error"]["message"]


def test_workers_accept_the_keys_that_the_router_injected(simulated_fleet):
    edits = [{"type": "clear_thinking_20251015", "keep": "all"}]
    assert post(simulated_fleet, MESSAGES, max_tokens=3, context_management={"edits": edits})[0] == 200
    assert post(simulated_fleet, RESPONSES, max_output_tokens=3, reasoning={"effort": "low"})[0] == 200


@pytest.mark.parametrize("path", BODIES)
def test_jinja_source_and_renderer_options_are_refused_on_every_route(simulated_fleet, path):
    controls = [{"chat_template": "{{ 7 * 7 }}"}, {"tokenize": False}, {"messages": []}, {"return_tensors": "pt"}]
    for fields in [{"chat_template": "{{ 7 * 7 }}"}, *({"chat_template_kwargs": each} for each in controls)]:
        assert post(simulated_fleet, path, **fields)[0] == 400, fields


def test_routers_and_workers_in_different_time_zones_print_the_same_date(fleet, tmp_path):
    template, pattern = tmp_path / "dated.jinja", "%Y-%m-%d %H"
    template.write_text(
        f"{{{{ strftime_now('{pattern}') }}}}|{{% for m in messages %}}{{{{ m.content }}}}{{% endfor %}}"
    )
    fleet.redis.start()
    # 26 hours apart, so their own dates always differ.
    fleet.add_router(chat_template=template, variables={"TZ": "EAST-14"}, rerender_share=1)
    fleet.add_worker("generation", chat_template=template, variables={"TZ": "WEST+12"})
    fleet.wait()
    before = datetime.now(UTC)
    status, body = post(fleet, CHAT, max_tokens=2, return_token_ids=True)
    assert status == 200, body
    prompt = Tokenizer.from_file(f"{fleet.model}/tokenizer.json").decode(body["prompt_token_ids"])
    assert prompt in [f"{moment:{pattern}}|Hello" for moment in (before, datetime.now(UTC))]


def test_a_character_that_is_split_across_the_hand_off_arrives_whole(real_fleet):
    tokenizer = Tokenizer.from_file(f"{real_fleet.model}/tokenizer.json")
    emoji = tokenizer.encode("🙂", add_special_tokens=False).ids
    # Each byte is likelier than the next, until it has been drawn once.
    bias = {token_id: 100 - 20 * place for place, token_id in enumerate(emoji)}
    fields = {"logit_bias": bias, "repetition_penalty": 100, "temperature": 0, "max_tokens": len(emoji)}
    _, chunks = post(real_fleet, CHAT, stream=True, return_token_ids=True, **fields)
    assert [token_id for chunk in chunks for token_id in chunk["choices"][0]["token_ids"]] == emoji
    assert len(emoji) > 1 and streamed_text(chunks) == "🙂"


def test_a_thousand_real_replacement_characters_stream_as_they_come(tool_fleet):
    _, chunks = post(tool_fleet, CHAT, stream=True, logprobs=True, **saying("\ufffd" * 1000))  # a chunk a token
    assert json.loads(streamed_text(chunks)) == "\ufffd" * 1000
    assert sum(bool(streamed_text([chunk])) for chunk in chunks) > 1000


@pytest.mark.parametrize(("stop", "shown"), [("QZ", '"a Q b '), ('"a', ""), ("QZ!", '"a Q b QZ c"')])
def test_a_stop_string_across_tokens_neither_leaks_nor_takes_other_text(simulated_fleet, stop, shown):
    fields = {"stop": stop, **saying("a Q b QZ c")}
    (choice,) = post(simulated_fleet, CHAT, **fields)[1]["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == (shown, "stop")
    assert streamed_text(post(simulated_fleet, CHAT, stream=True, **fields)[1]) == shown
    simulated_fleet.wait_until_idle()


@pytest.mark.parametrize("path", GENERATING)
def test_an_oversized_prompt_is_an_http_error_even_when_streamed(simulated_fleet, path):
    text = "Z" * 5000
    fields = {COMPLETIONS: {"prompt": text}, RESPONSES: {"input": text}}.get(path)
    status, body = post(
        simulated_fleet, path, stream=True, **fields or {"messages": [{"role": "user", "content": text}]}
    )
    assert status == 400 and "maximum" in body["error"]["message"]


def test_the_official_clients_raise_when_the_fleet_is_lost_in_mid_stream(fleet):
    fleet.start(context=0)
    fields = {"model": "m", "stream": True, "extra_body": {"ignore_eos": True}}
    claude = anthropic.Anthropic(base_url=fleet.url, api_key="none", max_retries=0)
    streams = [
        openai_client(fleet).chat.completions.create(messages=HELLO, **fields),
        openai_client(fleet).responses.create(input=HELLO, **fields),
        claude.messages.create(messages=HELLO, max_tokens=4000, **fields),
    ]
    for stream in streams:
        for _ in range(4):
            next(stream)
    fleet.workers["generation-1"].kill()
    for stream in streams:
        with pytest.raises((openai.APIError, anthropic.APIStatusError), match="was lost"):
            list(stream)


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
def test_usage_is_one_last_chunk_without_choices_and_only_on_request(simulated_fleet, path):
    fields = {"stream": True, "max_tokens": 4, "ignore_eos": True, "n": 2}
    *chunks, last = post(simulated_fleet, path, stream_options={"include_usage": True}, **fields)[1]
    assert (last["choices"], last["usage"]["completion_tokens"]) == ([], 8)
    chunks += post(simulated_fleet, path, stream_options={"include_usage": False}, **fields)[1]
    assert all(chunk["choices"] and "usage" not in chunk for chunk in chunks)


def test_a_repeated_message_reads_the_cache_and_still_adds_up_to_its_count(simulated_fleet):
    claude = anthropic.Anthropic(base_url=simulated_fleet.url, api_key="none")
    fields = {"model": "m", "messages": [{"role": "user", "content": "Count me twice. " * 30}]}
    count, usages = claude.messages.count_tokens(**fields).input_tokens, []
    for nonce in "ab":
        system = [{"type": "text", "text": f"x-anthropic-billing-header: cch={nonce};"}]
        start, *_ = claude.messages.create(
            **fields, system=system, max_tokens=2, stream=True, extra_body={"cache_salt": "count"}
        )
        usages.append(start.message.usage)
    assert [u.input_tokens + u.cache_read_input_tokens + u.cache_creation_input_tokens for u in usages] == [count] * 2
    assert usages[0].cache_read_input_tokens == 0 and usages[1].input_tokens <= 64


def test_a_forced_tool_round_trip_through_every_api_and_two_routers(tool_fleet):
    schema = {"type": "object", "properties": {"n": {"const": 7}}, "required": ["n"], "additionalProperties": False}
    roll = {"name": "roll", "description": "Rolls a die.", "parameters": schema}
    gpt, claude = openai_client(tool_fleet), anthropic.Anthropic(base_url=tool_fleet.url, api_key="none")

    fields = {"model": "m", "tools": tools_for(CHAT, roll), "parallel_tool_calls": False}
    message = gpt.chat.completions.create(messages=HELLO, tool_choice="required", **fields).choices[0].message
    (call,) = message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("roll", {"n": 7})
    history = [*HELLO, message, {"role": "tool", "tool_call_id": call.id, "content": "4"}]
    count = gpt.chat.completions.create(messages=history, max_tokens=2, **fields).usage.prompt_tokens

    fields = {"model": "m", "tools": tools_for(MESSAGES, roll), "max_tokens": 200}
    with claude.messages.stream(messages=HELLO, tool_choice={"type": "tool", "name": "roll"}, **fields) as stream:
        (use,) = stream.get_final_message().content
    assert (use.name, use.input) == ("roll", {"n": 7})
    result = {"type": "tool_result", "tool_use_id": use.id, "content": "4"}
    history = [*HELLO, {"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]
    usage = claude.messages.create(messages=history, **fields).usage
    assert usage.input_tokens + usage.cache_read_input_tokens == count

    fields = {"model": "m", "tools": tools_for(RESPONSES, roll), "max_output_tokens": 200}
    first = gpt.responses.create(input=HELLO, tool_choice={"type": "function", "name": "roll"}, **fields)
    result = {"type": "function_call_output", "call_id": first.output[0].call_id, "output": "4"}
    second = openai_client(tool_fleet, 1).responses.create(input=[result], previous_response_id=first.id, **fields)
    assert second.usage.input_tokens == count
    assert second.usage.input_tokens_details.cached_tokens > count - 65
