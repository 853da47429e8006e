import json
import random
import re
import subprocess
import sys

import pytest

from baton_router.families.known import UNKNOWN, detect_family
from baton_router.output.events import CallStart, Reasoning, Text
from tests.replies import QUESTION, model, object_of, parse, parse_raw, tool
from tests.templates import TEMPLATE_NAMES, real_template

FAMILIES = {
    "qwen3": "Qwen JSON",
    "qwen3_6": "Qwen XML",
    "llama3_1": "Llama 3",
    "mistral_7b_v0_3": "Mistral JSON",
    "mistral_medium_3_5": "Mistral",
    "deepseekv3_v2": "DeepSeek V3",
    "deepseekv3_v5": "DeepSeek V3.1",
    "deepseekv4_1_flash": "DeepSeek DSML",
    "dsml_function_calls": "DeepSeek DSML",
    "dsml_tool_calls": "DeepSeek DSML",
    "glm4moe": "GLM",
    "glm5": "GLM",
    "gemma4": "Gemma 4",
    "gptoss": "gpt-oss",
    "granite3": "Granite 3",
    "lfm2_2_5_v3": "LFM2",
    "kimi": "Kimi",
    "minimax": "MiniMax",
}
ONE_CALL = ("llama3", "gptoss")
# These leave out the calls of a turn whose content is a string.
WRITE_NO_CALLS = {"lfm2", "lfm2_v3", "smollm3", "smollm3_v2", "deepseek_r1_distill", "deepseek_r1_distill_v2"}
WRITE_NO_CALLS |= {"deepseekv3_v3"}
KNOWN = [name for name in TEMPLATE_NAMES if detect_family(real_template(name)).calls is not UNKNOWN]

STRING = {"type": "string"}
PARAMETERS = object_of(
    city=STRING,
    code=STRING,
    days={"type": "integer"},
    exact={"type": "boolean"},
    limit={"type": ["number", "null"]},
    note={"anyOf": [STRING, {"type": "null"}]},
    place={"$ref": "#/$defs/place"},
) | {"$defs": {"place": {"type": "object"}}}
ARGUMENTS = {
    "city": "São Paulo <b> 🙂",
    "code": "0123",
    "days": -3,
    "exact": False,
    "limit": None,
    "note": "42",
    "place": {"at": [1.5, True, None, {"k": "true"}], "empty": {}},
}
TOOLS = [tool("get_weather", PARAMETERS), tool("now"), tool("write", object_of(text=STRING))]
CALLS = [("get_weather", ARGUMENTS), ("now", {})]


def same(left, right):
    """Unlike ==, this tells true from 1."""
    return json.dumps(left, sort_keys=True) == json.dumps(right, sort_keys=True)


def calls_for(name):
    return CALLS[:1] if name.startswith(ONE_CALL) else CALLS


def random_cut(text, rng):
    ends = sorted(rng.sample(range(len(text) + 1), min(len(text), rng.randrange(12))))
    return [text[start:end] for start, end in zip([0, *ends], [*ends, len(text)], strict=True)]


@pytest.mark.parametrize(("name", "family"), FAMILIES.items())
def test_the_family_is_found_from_the_template(name, family):
    assert detect_family(model(name).source).calls.name == family


def test_every_template_of_these_families_that_reads_tools_is_known():
    prefixes = ("qwen2_5", "qwen3", "llama3_1", "llama3_2", "mistral", "deepseek", "glm", "gemma4", "gptoss", "lfm")
    with_tools = {name for name in TEMPLATE_NAMES if name.startswith(prefixes) and "tools" in real_template(name)}
    assert len(with_tools) > 50
    assert with_tools <= set(KNOWN)


@pytest.mark.parametrize("name", sorted(set(KNOWN) - WRITE_NO_CALLS))
def test_calls_written_by_every_known_template_parse_back(name):
    prompt, reply = model(name).turn(calls_for(name))
    plan = model(name).plan(TOOLS, prompt=prompt)
    for pieces in ([reply], list(reply)):
        assert same(parse(plan, pieces), ("", "", calls_for(name))), reply


@pytest.mark.parametrize("tokens", ["usual", "special", "spelled"])
@pytest.mark.parametrize("name", FAMILIES)
def test_a_turn_parses_back_wherever_it_is_cut(name, tokens):
    text = "" if name == "gptoss" else "Let me see."  # its template takes text or reasoning
    prompt, reply = model(name, tokens).turn(calls_for(name), text, "Two\n\nsteps.")
    expected = ("Two\n\nsteps." * ("steps." in reply), text * (text in reply), calls_for(name))
    plan = model(name, tokens).plan(TOOLS, prompt=prompt)
    for cut in range(0, len(reply), 1 if tokens == "usual" else 7):
        assert same(parse(plan, [reply[:cut], reply[cut:]]), expected), (reply, cut)


@pytest.mark.parametrize("name", FAMILIES)
def test_strings_keep_their_markers_quotes_and_space(name):
    family = detect_family(model(name).source)
    texts = [f"a {marker} b" for marker in family.markers] + ["".join(family.markers)]
    texts += ["", "1", "null", "None", '"quoted"', "it's", "[1]", '{"a": 1}', "back\\", "\n two\n\tlines \n", "a,b:c}"]
    texts += ["a </parameter> b </tool_call> c", "a </arg_value> b </tool_call> c"]
    for text in texts:
        prompt, reply = model(name).turn([("write", {"text": text})])
        assert parse(model(name).plan(TOOLS, prompt=prompt), list(reply)) == ("", "", [("write", {"text": text})]), (
            reply
        )


@pytest.mark.parametrize("name", FAMILIES)
def test_a_call_that_is_cut_off_is_a_call_with_the_arguments_so_far(name):
    prompt, reply = model(name).turn(calls_for(name))
    plan = model(name).plan(TOOLS, prompt=prompt)
    whole = parse_raw(plan, [reply])[2]
    tokenizer, token_ids, sizes = model(name).tokenizer, model(name).encode(reply), []
    for end in range(len(token_ids) + 1):
        written = tokenizer.decode(token_ids[:end], skip_special_tokens=False).rstrip("\ufffd")
        _, text, calls = parse_raw(plan, [written], is_cut_off=True)
        is_maybe_json = name == "llama3_1" and "get_weather" not in written[:-1]
        assert is_maybe_json or text.strip() in ("", "<", "t", "to"), written
        for (called, arguments), (expected, all_arguments) in zip(calls, whole, strict=False):
            assert called == expected and all_arguments.startswith(arguments), written
        sizes.append(sum(len(arguments) for _, arguments in calls))
    assert calls == whole and len(set(sizes)) > 15


@pytest.mark.parametrize("name", FAMILIES)
def test_a_long_string_streams_as_it_is_written(name):
    prompt, reply = model(name).turn([("get_weather", {"note": "1. A line <b>.\n" * 20 + "needle, and more"})])
    parser = model(name).plan(TOOLS, prompt=prompt).parser()
    start, *pieces = [event for piece in reply[: reply.index(", and")] for event in parser.feed(piece)]
    assert start == CallStart("get_weather")
    assert "".join(piece.text for piece in pieces) == '{"note": "' + "1. A line <b>.\\n" * 20 + "needle"


@pytest.mark.parametrize("name", FAMILIES)
def test_damaged_replies_never_raise_or_leak_and_do_not_depend_on_the_cut(name):
    rng = random.Random(name)
    prompt, whole = model(name).turn(calls_for(name), "" if name == "gptoss" else "Text.", "Why.")
    plan = model(name).plan(TOOLS, prompt=prompt)
    specials = [model(name).tokenizer.id_to_token(token_id) for token_id in plan.kept_ids]
    inserts = [*detect_family(model(name).source).markers, *specials, *"\"'{}[]\\\n <", "[" * 2000, "NaN", "\\ud800"]
    units = re.findall("|".join([*map(re.escape, specials), "(?s:.)"]), whole)  # nothing can split a token
    for _ in range(150):
        tokens = list(units)
        for _ in range(rng.randrange(1, 4)):
            at = rng.randrange(len(tokens) + 1)
            tokens[at : at + rng.choice([0, 0, 1, 20])] = [rng.choice(inserts)]
        reply = "".join(tokens)
        reasoning, text, calls = parse_raw(plan, [reply])
        assert parse_raw(plan, random_cut(reply, rng)) == (reasoning, text, calls), reply
        assert not any(special in reasoning or special in text for special in specials), reply
        assert all(arguments.encode().startswith(b"{") for _, arguments in calls)


@pytest.mark.parametrize(
    ("name", "reply"),
    [
        ("qwen3", 'Use <tool_call>\n{"name": "now", "arguments": [1]}\n</tool_call> so.'),
        ("qwen3", '<tool_call>{"name": "now", "argumets": {"a": 1}}</tool_call>'),
        ("qwen3", '<tool_call>{"name": "now", "arguments": {"a": NaN}}</tool_call>'),
        ("qwen3", '<tool_call>{"name": "now", "arguments": {"a": "\\ud800"}}</tool_call>'),
        ("qwen3_coder", "<tool_call>\n<function=now>\nstray words\n</function>\n</tool_call>"),
        ("qwen3_coder", "Write <function=other>\n</function> or <function=now> so."),
        ("glm4moe", "<tool_call>some prose</tool_call>"),
        ("llama3_1", '{"name": "Ada", "parameters": {}}'),
        ("llama3_1", 'Write {"name": "now", "parameters": {}}'),
    ],
)
def test_what_is_not_a_call_stays_text(name, reply):
    assert parse(model(name).plan(TOOLS), list(reply)) == ("", reply, [])


@pytest.mark.parametrize(
    ("name", "reply", "text"),
    [
        (
            "qwen3",
            '<tool_call>{"name": "write", "arguments": "{\\"text\\": \\"a\\\\nb\\"}"}</tool_call> Done.',
            " Done.",
        ),
        (
            "qwen3",
            '<tool_call>oops\n<tool_call>{"name": "write", "arguments": {"text": "a\nb"}}</tool_call>',
            "<tool_call>oops",
        ),
        ("llama3_1", 'So:<|python_tag|>{"type": "function", "name": "write", "parameters": {"text": "a\\nb"}}', "So:"),
        ("mistral_medium_3_5", '[TOOL_CALLS]write[CALL_ID]abcdefghi[ARGS]{"text": "a\\nb"}', ""),
        ("lfm2", '<|tool_call_start|>[write(text="a\nb")]<|tool_call_end|>Writing.', "Writing."),
        (
            "gptoss",
            "<|channel|>commentary<|message|>Writing.<|end|><|start|>assistant"
            '<|channel|>commentary to=functions.write <|constrain|>json<|message|>{"text": "a\\nb"}',
            "Writing.",
        ),
    ],
)
def test_forms_that_models_write_and_templates_do_not(name, reply, text):
    assert parse(model(name).plan(TOOLS), list(reply)) == ("", text, [("write", {"text": "a\nb"})])


@pytest.mark.parametrize("name", ["qwen3_coder", "glm5", "gemma4"])
def test_arguments_that_the_schema_does_not_describe_are_typed_by_their_look(name):
    arguments = {"-i": True, "big": 2**70, "hash": "12e45678", "list": [1, "a"], "max-count": 3, "word": "x"}
    prompt, reply = model(name).turn([("now", arguments)])
    for parameters in ({}, {"properties": 3}, {"properties": {"big": {"$ref": "#/no"}, "list": {"type": {}}}}):
        plan = model(name).plan([tool("now", parameters)], prompt=prompt)
        assert same(parse(plan, [reply])[2], [("now", arguments)])


@pytest.mark.parametrize(
    ("name", "reply"),
    [
        ("qwen3", "<think>\nWhy.\n</think>\n\nSo."),
        ("qwen3_thinking_2507", "Why.\n</think>\n\nSo."),
        ("deepseek_r1_distill", "Why.\n</think>\n\nSo."),
        ("glm4moe", "\n<think>Why.</think>\nSo."),
        ("mistral_medium_3_5", "[THINK]Why.[/THINK]So."),
        ("gemma4", "<|channel>thought\nWhy.\n<channel|>So."),
        ("granite3", "<think>Why.</think><response>So.</response>"),
        ("gptoss", "<|channel|>analysis<|message|>Why.<|end|><|start|>assistant<|channel|>final<|message|>So."),
    ],
)
def test_reasoning_is_told_from_the_answer(name, reply):
    assert parse(model(name).plan(), list(reply)) == ("Why.", "So.", [])


def test_text_and_reasoning_stream_as_they_come():
    parser = model("qwen3").plan(TOOLS).parser()
    pieces = ["<think>", "a", "</think>", "1", " <", " 2", "\n"]
    assert [parser.feed(piece) for piece in pieces] == [[], [Reasoning("a")], [], [Text("1")], [], [Text(" < 2")], []]
    assert parser.finish() == [Text("\n")]


def test_markers_count_only_where_they_can_mean_something():
    call = '<tool_call>{"name": "now"}</tool_call>'
    assert parse(model("qwen3").plan(TOOLS), ["Write <think> first."]) == ("", "Write <think> first.", [])
    assert parse(model("qwen3").plan(TOOLS), [f"<think>{call}</think>No."]) == (call, "No.", [])
    assert parse(model("qwen3").plan(TOOLS, tool_choice="none"), [call]) == ("", call, [])
    asking = [{"role": "user", "content": "Explain <think>"}]
    assert parse(model("qwen3").plan(messages=asking), ["Well."]) == ("", "Well.", [])


@pytest.mark.parametrize(
    ("prefill", "expected"), [("<think>First", ("\nmore", "So.", [])), ("First", ("", "\nmore</think>So.", []))]
)
def test_a_prefill_is_continued_in_the_part_that_it_left_open(prefill, expected):
    messages = [QUESTION, {"role": "assistant", "content": prefill}]
    plan = model("qwen3").plan(messages=messages, controls={"continue_final_message": True})
    assert parse(plan, ["\nmore</think>So."]) == expected


@pytest.mark.parametrize("name", ["qwen3", "mistral_7b_v0_3"])
def test_without_parallel_calls_the_reply_ends_after_the_first(name):
    prompt, reply = model(name).turn(CALLS)
    plan = model(name).plan(TOOLS, prompt=prompt, parallel_calls=False)
    assert parse(plan, list(reply)) == ("", "", CALLS[:1])
    parser = plan.parser()
    parser.feed(reply)
    assert parser.done


def test_there_is_no_parser_when_there_is_nothing_to_parse():
    for plan in (model("llama3_1").plan(), model("llama3_1").plan(TOOLS, tool_choice="none")):
        assert (plan.parser(), plan.kept_ids, plan.constrained) == (None, frozenset(), False)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_long_call_full_of_markers_is_read(name):
    text = "".join(f"{marker} x" for marker in detect_family(model(name).source).markers) * 5000
    prompt, reply = model(name).turn([("write", {"text": text})])
    pieces = [reply[at : at + 16] for at in range(0, len(reply), 16)]
    assert parse(model(name).plan(TOOLS, prompt=prompt), pieces)[2] == [("write", {"text": text})]


def test_parsing_does_not_import_torch():
    code = "import sys, baton_router.output.plan; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
