"""Rich valid bodies for every route, and seeded ways to spoil them."""

import copy

from tests.router.apis.scripted import CHAT, COMPLETIONS, COUNT, MESSAGES, RESPONSES, TOKENIZE, WEATHER, tools_for

_SAMPLING = {
    **{"temperature": 0.5, "top_p": 0.9, "top_k": 5, "min_p": 0.1, "seed": 1, "logit_bias": {"5": 1}, "priority": 1},
    **{"repetition_penalty": 1.1, "presence_penalty": 1, "frequency_penalty": 1, "stop_token_ids": [7]},
    **{"model": "tiny", "stream": False, "cache_salt": "s", "min_tokens": 0, "ignore_eos": False},
}
_TEMPLATE = {"chat_template": "default", "chat_template_kwargs": {"enable_thinking": True, "documents": [{"a": 1}]}}
_TEXT, _ARGUMENTS = {"type": "text", "text": "Hi"}, '{"city": "Paris"}'
_CHOICES = {"n": 2, "stop": ["x"], "stream_options": {"include_usage": True}, "return_token_ids": True, "max_tokens": 3}

_CHAT = {
    "messages": [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": [_TEXT, _TEXT], "name": "n"},
        {
            "role": "assistant",
            "content": None,
            "reasoning": "Hm.",
            "tool_calls": [{"id": "c", "function": {"name": "get_weather", "arguments": _ARGUMENTS}}],
        },
        {"role": "tool", "tool_call_id": "c", "content": "21"},
    ],
    **{"logprobs": True, "top_logprobs": 2, "reasoning_effort": "low", "continue_final_message": False},
    **{"tool_choice": "auto", "parallel_tool_calls": True, "response_format": {"type": "text"}},
    **_CHOICES,
}
_MESSAGES = {
    "system": [_TEXT],
    "messages": [
        {"role": "user", "content": [_TEXT, {"type": "document", "source": {"type": "text", "data": "d"}}]},
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "Hm."},
                {"type": "tool_use", "id": "c", "name": "get_weather", "input": {"city": "Paris"}},
            ],
        },
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": [_TEXT]}]},
    ],
    "output_config": {"effort": "low", "format": {"type": "text", "schema": WEATHER["parameters"]}},
    "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    **{"max_tokens": 3, "stop_sequences": ["x"], "thinking": {"type": "adaptive"}},
    "tool_choice": {"type": "auto", "name": "get_weather"},
}
_RESPONSES = {
    "input": [
        {"role": "user", "content": [_TEXT]},
        {"type": "reasoning", "summary": [_TEXT]},
        {"type": "function_call", "call_id": "c", "name": "get_weather", "namespace": "n", "arguments": _ARGUMENTS},
        {"type": "function_call_output", "call_id": "c", "output": "21"},
    ],
    "text": {"format": {"type": "text", "schema": WEATHER["parameters"]}},
    **{"instructions": "Be brief.", "max_output_tokens": 3, "reasoning": {"effort": "low"}, "top_logprobs": 1},
    **{"tool_choice": "auto", "metadata": {"a": "b"}, "store": True, "previous_response_id": None},
}
_RESPONSES_TOOLS = [
    {"type": "namespace", "name": "n", "tools": tools_for(RESPONSES, WEATHER)},
    {"type": "custom", "name": "c", "format": {"syntax": "regex", "definition": "a"}},
]

_ODD_VALUES = [
    *(None, True, False, 0, 1, -1, 2, 20, 1e-300, 1e308, -0.0, 2**31 - 1, 2**63, 2**64, -(2**70), 10**400),
    *("", " ", "x", "\0", "\r\n", "🙂", "\U0010ffff", "<|im_end|>", "{{ 1 }}", "{", "[1]", "y" * 300, '"\\ud800"'),
    *("system", "assistant", "tool", "required", "any", "json_schema", "json_object", "image", "custom", "object"),
    *([], [[]], [None], [0], [""], [{}], {}, {"": ""}, {"type": None}, {"type": []}, {"$ref": "#"}, {"0": -100}),
]


def rich_bodies(*, with_tools):
    def tools(path):
        return {"tools": _RESPONSES_TOOLS if path == RESPONSES else tools_for(path, WEATHER)} if with_tools else {}

    chats = {CHAT: _CHAT, TOKENIZE: _CHAT, MESSAGES: _MESSAGES, COUNT: _MESSAGES, RESPONSES: _RESPONSES}
    return {path: body | _SAMPLING | _TEMPLATE | tools(path) for path, body in chats.items()} | {
        COMPLETIONS: {"prompt": [[5, 6], "Hi"], "echo": True, "logprobs": 1} | _CHOICES | _SAMPLING,
        "/detokenize": {"tokens": [5, 6], "model": "tiny"},
    }


def _places(value):
    """Every (container, key) within `value`."""
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    for key in keys:
        yield value, key
        yield from _places(value[key])


def spoiled(body, rng):
    body = copy.deepcopy(body)
    for _ in range(rng.choice([1, 1, 2, 3])):
        if not (places := list(_places(body))):
            break
        (container, key), (other, other_key) = rng.choice(places), rng.choice(places)
        alike = [value for value in _ODD_VALUES if type(value) is type(container[key])]
        match rng.randrange(6):
            case 0:
                del container[key]
            case 1:
                container[key] = copy.deepcopy(other[other_key])
            case 2 | 3:
                container[key] = copy.deepcopy(rng.choice(alike))  # gets past the types, and so further in
            case _:
                container[key] = copy.deepcopy(rng.choice(_ODD_VALUES))
    return body
