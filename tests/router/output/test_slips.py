"""Mistakes that models are known to make in a call, and what a call is and is not inside the reasoning."""
# ruff: noqa: RUF001 (DeepSeek's markers have full-width bars)

import json

import pytest

from tests.replies import model, object_of, parse, parse_raw, tool

TOOLS = [tool("f", object_of(a={"type": "string"}, n={"type": "integer"})), tool("now")]
F = ("f", {"a": "x", "n": 3})
JSON = '{"a": "x", "n": 3}'
CALL = f'{{"name": "f", "arguments": {JSON}}}'
A, N = "<parameter=a>\nx\n", "<parameter=n>\n3\n"
END = "</parameter>\n"
FUNCTION = f"<function=f>\n{A}{END}{N}{END}</function>\n"
XML = f"<tool_call>\n{FUNCTION}</tool_call>"
DSML = '<｜DSML｜ invoke name="f">\n<｜DSML｜ parameter name="a" string="true">x{}\n'
DSML += '<｜DSML｜ parameter name="n" string="false">3</｜DSML｜ parameter>\n{}'
KIMI = f"<|tool_call_begin|> functions.f:12 <|tool_call_argument_begin|> {JSON} <|tool_call_end|>"


def read(name, reply, prompt="", **constraints):
    plan = model(name).plan(TOOLS, prompt=prompt, **constraints)
    assert parse(plan, [reply]) == parse(plan, list(reply))
    return parse(plan, [reply])


@pytest.mark.parametrize(
    ("name", "reply"),
    [
        ("qwen3_coder", f"<tool_call>\n<function=f>\n{A}{N}{END}</function>\n</tool_call>"),
        ("qwen3_coder", f"<tool_call>\n<function=f>\n{A}{END}{N}</function>\n</tool_call>"),
        ("qwen3_coder", f"<tool_call>\n<function=f>\n{N}{A}</function>\n</tool_call>"),
        ("qwen3_coder", f"<tool_call>\n<function=f>\n{A}{END}{N}{END}</tool_call>"),
        ("qwen3_coder", f"<tool_call>\n<function=f>\n{A}{END}{N}{END}"),
        ("qwen3_coder", f"<tool_call>\n{FUNCTION}"),
        ("qwen3_coder", f"{FUNCTION}</tool_call>"),
        ("qwen3_coder", FUNCTION),
        ("qwen3_coder", XML.replace("<function=", "<parameter=")),
        ("qwen3_coder", f"<tool_call>\n{CALL}\n</tool_call>"),
        ("qwen3", f"<tool_call>\n{CALL}"),
        ("qwen3", f"<tool_call>\n{CALL[:-1]}\n</tool_call>"),
        ("qwen3", f"<tool_call>\n{CALL[:-2]}\n</tool_call>"),
        ("qwen3", f"<tool_call>\n{CALL}}}\n</tool_call>"),
        ("qwen3", f"<tool_call>\n{{{CALL}}}\n</tool_call>"),
        ("qwen3", f"<tool_call>\n```json\n{CALL}\n```\n</tool_call>"),
        ("qwen3", f"<tool_call>[{CALL}]</tool_call>"),
        ("qwen3", "<tool_call>{'arguments': {'a': 'x', n: 3,}, 'name': 'functions.f'}</tool_call>"),
        ("glm5", "<tool_call>f<arg_key>a</arg_key><arg_value>x<arg_key>n</arg_key><arg_value>3</tool_call>"),
        (
            "glm5",
            "<tool_call>f\n<arg_key>a</arg_key> <arg_value>x</arg_value><arg_key>n</arg_key><arg_value>3</arg_value>",
        ),
        ("glm5", f"<tool_call>{CALL}</tool_call>"),
        ("deepseekv4_1_flash", DSML.replace("{}\n", "{}").format("", "</｜DSML｜ invoke>")),
        ("deepseekv4_1_flash", DSML.format("</｜DSML｜ parameter>", "")),
        ("deepseekv3_v2", f"<｜tool▁call▁begin｜>function<｜tool▁sep｜>f\n{JSON}<｜tool▁call▁end｜>"),
        ("deepseekv3_v5", f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>f<｜tool▁sep｜>{JSON}<｜tool▁calls▁end｜>"),
        ("gemma4", "<|tool_call>call:f{a='x',n:3}<tool_call|>"),
        ("gemma4", '<|tool_call>call:f(a: "x", n: 3)<tool_call|>'),
        ("gemma4", '<|tool_call>call:f{a:<|"|>x<|"|>,n:3<tool_call|>'),
        ("mistral_medium_3_5", f"[TOOL_CALLS]f{JSON}"),
        ("mistral_7b_v0_3", f"[TOOL_CALLS] [{CALL}"),
        ("llama3_1", f"<function=f>{JSON}</function>"),
        ("gptoss", f"<|channel|>commentary to=f<|channel|>commentary<|message|>{JSON}"),
        ("gptoss", f"<|channel|>analysis to=functions.f <|constrain|>json<|message|>{JSON[:-1]}"),
        ("lfm2", "<|tool_call_start|>f(a='x', n=3,)<|tool_call_end|>"),
        ("lfm2", f"<|tool_call_start|>[{CALL}]<|tool_call_end|>"),
        ("kimi", f"<|tool_call_section_begin|> {KIMI} <|tool_call_section_end|>"),
        ("kimi", KIMI.replace("functions.", "")),
        ("minimax", '<invoke name=f>\n<parameter name="a">x<parameter name="n">3</parameter>\n</invoke>'),
    ],
)
def test_a_call_with_a_known_slip_is_the_call_that_was_meant(name, reply):
    assert read(name, reply) == ("", "", [F])


@pytest.mark.parametrize(
    ("name", "reply", "text", "calls"),
    [
        ("qwen3_coder", f"Looking.\n\n{FUNCTION}</tool_call>", "Looking.", [F]),
        ("qwen3_coder", f"<tool_call>\n{FUNCTION}{FUNCTION}</tool_call>", "", [F, F]),
        ("qwen3_coder", f"<tool_call>\n<function=f>\n{N}{END}{A}</function>\n</tool_call>\n{XML}", "", [F, F]),
        ("qwen3", f"<tool_call>\n{CALL}\n{CALL}\n</tool_call>", "", [F, F]),
        ("qwen3", f"<tool_call>\n{CALL}\n<tool_call>\n{CALL}\n</tool_call>", "", [F, F]),
        ("mistral_medium_3_5", f"[TOOL_CALLS]f[ARGS]{JSON}\n\nLooking.", "Looking.", [F]),
        ("mistral_7b_v0_3", f"[TOOL_CALLS] [{CALL}]\n\nLooking.", "Looking.", [F]),
        (
            "qwen3",
            r'<tool_call>{"name": "f", "arguments": {"a": "\d\'\u00e9\ud83d\ude42"}}',
            "",
            [("f", {"a": r"\d'é🙂"})],
        ),
        ("deepseekv3_v5", "<｜tool▁call▁begin｜>now<｜tool▁sep｜><｜tool▁call▁end｜>", "", [("now", {})]),
    ],
)
def test_text_and_other_calls_survive_a_slip(name, reply, text, calls):
    assert read(name, reply) == ("", text, calls)


@pytest.mark.parametrize(
    "text", ["see <parameter=n> here", "x\n<parameter=other>\ny", "x\n<parameter=a>\ny", "x\n</function>"]
)
def test_a_string_that_only_mentions_a_tag_is_kept(text):
    assert read("qwen3_coder", XML.replace("\nx\n", f"\n{text}\n")) == ("", "", [("f", {"a": text, "n": 3})])


def test_under_a_grammar_nothing_is_taken_for_a_slip():
    text = "x\n<parameter=n>\n4"
    reply = XML.replace("\nx\n", f"\n{text}\n")
    assert read("qwen3_coder", reply, tool_choice="required")[2] == [("f", {"a": text, "n": 3})]


@pytest.mark.parametrize(
    ("name", "reply"),
    [
        ("qwen3", '<tool_call>{"name": "f", "arguments": {"a": "say "so" now", "n": 3}}</tool_call>'),
        ("qwen3", '<tool_call>{"name": "f", "arguments": {"a": "say so now'),
        ("qwen3_coder", "<tool_call>\n<function=f>\n<parameter=a>\nsay so now"),
        ("qwen3_coder", "<tool_call>\n<function=f>\n<parameter=a>\nsay\n</parameter>\nnow\n</function>\n</tool_call>"),
    ],
)
def test_a_call_that_goes_wrong_after_it_began_keeps_its_text_and_is_not_json(name, reply):
    _, text, [(called, arguments)] = parse_raw(model(name).plan(TOOLS), list(reply))
    assert (text, called) == ("", "f") and "say" in arguments and "now" in arguments
    with pytest.raises(json.JSONDecodeError):
        json.loads(arguments)


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("qwen3_6", XML),
        ("qwen3", f"<tool_call>\n{CALL}\n</tool_call>"),
        ("kimi", f"<|tool_calls_section_begin|>{KIMI}<|tool_calls_section_end|>"),
        ("deepseekv4_1_flash", DSML.format("</｜DSML｜ parameter>", "</｜DSML｜ invoke>")),
    ],
)
def test_a_call_in_the_reasoning_is_a_draft_unless_it_ends_the_turn(name, call):
    plan = model(name).plan(TOOLS, prompt="<think>")
    shown = call if name != "kimi" else "functions.f:12  " + JSON  # special tokens never reach the client

    def reasoning_of(reply, text="", calls=()):
        reasoning, *rest = read(name, reply, "<think>")
        assert rest == [text, list(calls)]
        return reasoning

    assert reasoning_of(f"Why.\n{call}\n", calls=[F]) == "Why."
    assert reasoning_of(f"Why.\n{call}\n{call}", calls=[F, F]) == "Why."
    assert read(name, f"{call}\n{call}", "<think>", parallel_calls=False) == ("", "", [F])
    assert shown in reasoning_of(f"Why.\n{call}\n</think>So.", "So.")
    assert shown in reasoning_of(f"{call}</think>")
    assert shown in reasoning_of(f"{call} No.")
    assert reasoning_of(f"{call} No, rather:\n{call}", calls=[F]).count(shown) == 1
    assert reasoning_of(f"{call[: call.index('x')]}needle</think>So.", "So.").endswith("needle")
    reasoning, _, calls = parse_raw(plan, [call], is_cut_off=True)
    assert shown in reasoning and not calls
