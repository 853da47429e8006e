"""Every model template that trl ships, against transformers as the oracle."""

import copy
import json
import re
import time

import pytest
from transformers import TokenizersBackend

from baton_shared.errors import RequestError
from baton_shared.rendering.chat import Chat, Controls
from tests.templates import BOS, EOS, TEMPLATE_NAMES, real_template, small_renderer

QUICK = {
    *("qwen3", "qwen3_coder", "qwen3_8", "llama3_1", "mistral_nemo", "mistral_large_4", "deepseekv3_v6", "glm5_3"),
    *("gemma3", "gemma4", "gptoss", "lfm2_2_5", "phi3_5", "tinyllama", "smollm3", "smolvlm", "deepseek_r1_distill"),
}
PROPERTIES = {"zone": {"type": "string", "description": "Caf\u00e9 <b> & co"}, "age": {"type": "integer"}}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "find",
            "description": "Finds a place.",
            "parameters": {"type": "object", "properties": PROPERTIES, "required": ["zone"]},
        },
    }
]
CALL = {"id": "abcde1234", "type": "function", "function": {"name": "find", "arguments": {"zone": "Porto", "age": 3}}}


def say(role, content, **fields):
    return {"role": role, "content": content, **fields}


PLAIN = [say("user", " Hello there \n")]
MULTI_TURN = [say("system", "Be brief."), say("user", "Hi"), say("assistant", "Hello!"), say("user", "\u4f60 again")]
REASONING = [say("user", "Why?"), say("assistant", "Because.", reasoning_content="Hmm."), say("user", "Sure?")]
INLINE_REASONING = [say("user", "Why?"), say("assistant", "<think>\nHmm.\n</think>\n\nBecause."), say("user", "Sure?")]
TOOL_ROUND = [
    say("user", "Where?"),
    say("assistant", "", tool_calls=[CALL], reasoning_content="Look it up."),
    say("tool", "North.", tool_call_id=CALL["id"]),
]


class Model:
    def __init__(self, name):
        self.source = real_template(name)
        self.renderer = small_renderer(self.source)
        self.template = self.renderer.template(Controls())
        self.oracle = TokenizersBackend(
            tokenizer_object=self.renderer.tokenizer, bos_token=BOS, eos_token=EOS, chat_template=self.source
        )
        self.tools = TOOLS if self.template.may_read("tools") else []

    def ours(self, messages, tools=(), **values):
        chat = Chat(messages=messages, tools=list(tools), controls=Controls(values=values), now=time.time())
        return self.renderer.render(chat).tolist()

    def theirs(self, messages, tools=(), **values):
        """None where the template raises."""
        if "user" in self.template.dialect.needs_parts:
            messages = [message | {"content": [{"type": "text", "text": message["content"]}]} for message in messages]
        values.setdefault("add_generation_prompt", not values.get("continue_final_message"))
        try:
            return self.oracle.apply_chat_template(messages, tools=list(tools) or None, **values)["input_ids"]
        except Exception:
            return None

    def control_ids(self, ids):
        added = self.renderer.tokenizer.get_added_tokens_decoder()
        return [token_id for token_id in ids if token_id in added]


@pytest.fixture(
    scope="module",
    params=[pytest.param(name, marks=[] if name in QUICK else pytest.mark.slow) for name in TEMPLATE_NAMES],
)
def model(request):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "UTC")  # transformers prints the local date
        time.tzset()
        yield Model(request.param)
    time.tzset()


def test_ids_equal_transformers(model):
    multi_turn = MULTI_TURN if model.template.dialect.takes_system else MULTI_TURN[1:]
    for messages in (PLAIN, multi_turn, REASONING, INLINE_REASONING):
        for tools in ([], model.tools):
            for values in ({}, {"enable_thinking": False}, {"add_generation_prompt": False}):
                assert model.ours(messages, tools, **values) == model.theirs(messages, tools, **values)


def test_tool_round_equals_transformers_or_is_refused(model):
    as_sent = copy.deepcopy(TOOL_ROUND)
    as_sent[1]["content"] = None
    as_sent[1]["tool_calls"][0]["function"]["arguments"] = json.dumps(CALL["function"]["arguments"])
    expected = model.theirs(TOOL_ROUND, model.tools)
    if model.tools and "Porto" not in model.renderer.decode(expected):  # transformers loses the call
        assert "Porto" in model.renderer.decode(model.ours(as_sent, model.tools))
    elif model.tools:
        assert model.ours(as_sent, model.tools) == expected
    elif "tool_calls" in model.source and "tool\u2581call" in model.source:  # DeepSeek's, which want JSON strings
        assert '{"zone": "Porto", "age": 3}' in model.renderer.decode(model.ours(as_sent))
    else:
        assert expected is None or "Porto" not in model.renderer.decode(expected)
        with pytest.raises(RequestError, match="cannot show tool calls"):
            model.ours(as_sent)


@pytest.mark.parametrize("prefill", ["The answer is", "The answer is ", ""])
def test_prefill_equals_transformers(model, prefill):
    messages = [say("user", "Hi"), say("assistant", prefill)]
    assert model.ours(messages, continue_final_message=True) == model.theirs(messages, continue_final_message=True)


def test_guard_refuses_only_controls_that_change_nothing(model):
    words = set(re.findall(r"[A-Za-z_]\w*", " ".join(re.findall(r"\{[{%].*?[%}]\}", model.source, re.DOTALL))))
    refused = []
    for word in sorted(words | {"made_up"}):
        try:
            model.renderer.guard(Controls(values={word: True}))
        except RequestError as error:
            if "never reads" in error.message:
                refused.append(word)
    assert "made_up" in refused
    for messages in (PLAIN, MULTI_TURN, REASONING, TOOL_ROUND):
        for value in (True, False, "Changed"):
            values = dict.fromkeys(refused, value)
            assert model.theirs(messages, model.tools, **values) == model.theirs(messages, model.tools)


def test_no_text_is_dropped(model):
    def parts(*texts):
        return [{"type": "text", "text": text} for text in texts]

    messages = [
        say("system", parts("Text01", "Text02")),
        say("developer", "Text03"),
        say("user", parts("Text04", "Text05")),
        say("user", "Text06"),
        say("system", "Text07"),
        say("assistant", parts("Text08", "Text09")),
        say("developer", "Text10"),
        say("user", "Text11"),
    ]
    call = {"id": "toolu_01A", "function": {"name": "find", "arguments": '{"zone": "Text12'}}
    tool_round = [
        say("assistant", None, tool_calls=[call]),
        say("tool", parts("Text13", "Text14"), tool_call_id="toolu_01A"),
        say("system", "Text15"),
        say("assistant", "Text16"),
        say("user", "Text17"),
    ]
    messages += tool_round if model.template.dialect.call_style else []
    prompt = model.renderer.decode(model.ours(messages, model.tools))
    assert sorted(re.findall(r"Text\d\d", prompt)) == re.findall(r"Text\d\d", json.dumps(messages))
    assert "'text':" not in prompt


def test_no_field_can_spell_a_control_token(model):
    def request(text):
        schema = {"type": "object", "properties": {text: {"type": "string", "description": text, text: text}}}
        tools = [{"type": "function", "function": {"name": text, "description": text, "parameters": schema}}]
        call = {"id": text, "function": {"name": text, "arguments": {text: text}}}
        # SmolLM3 obeys "/think" in a system message by design.
        messages = [say("system", text.replace("/think", "think")), say("user", text, name=text)]
        if model.template.dialect.call_style:
            messages += [say("assistant", None, tool_calls=[call]), say("tool", text, tool_call_id=text)]
        return model.ours(messages, tools if model.tools else [], documents=[{"title": text, "text": text}])

    tokens = [token.content for token in model.renderer.tokenizer.get_added_tokens_decoder().values()]
    expected = model.control_ids(request("plain"))
    # A template may supply a token's brackets itself, as in '<' ~ key ~ '>', or change the case.
    for text in (" ".join(tokens), " ".join(tokens).lower(), *(token[1:-1] for token in tokens)):
        assert model.control_ids(request(text)) == expected, text


def test_any_injected_effort_renders(model):
    for effort in ("none", "minimal", "low", "medium", "high", "xhigh", "max"):
        values = {"reasoning_effort": effort, "thinking": effort != "none"}
        assert model.renderer.render(Chat(messages=PLAIN, controls=Controls(values=values, injected=frozenset(values))))
