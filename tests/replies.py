"""Replies as real templates write them, and as a model that draws at random under a grammar would."""

import json
import re
from functools import cache
from itertools import pairwise

import numpy as np
from transformers.utils.chat_template_utils import render_jinja_template

from baton_router.constraints.requested import Constraints
from baton_router.output.events import Arguments, CallStart, Reasoning, Text
from baton_router.output.plan import ReplyPlan
from baton_shared.rendering.chat import Chat, Controls
from baton_worker.engine.grammar import Grammars
from tests.templates import EOS, real_template, small_tokenizer

QUESTION = {"role": "user", "content": "Go."}

# trl has no template of Granite's. This one is ours, with the markers of Granite 3.3.
GRANITE_3 = """
{%- for message in messages -%}
<|start_of_role|>{{ message.role }}<|end_of_role|>
{%- if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif -%}
{{ message.content }}
{%- if message.tool_calls -%}
<|tool_call|>{{ message.tool_calls | map(attribute="function") | list | tojson }}
{%- endif -%}
<|end_of_text|>
{%- endfor -%}
{%- if add_generation_prompt %}<|start_of_role|>assistant<|end_of_role|>{% endif -%}
{#- After reasoning, the answer is in <response></response>. -#}
"""
# These two are ours as well, and print calls as Kimi K2 and MiniMax M2 do.
KIMI = """
{%- if tools %}<|im_system|>tool_declare<|im_middle|>{{ tools | tojson }}<|im_end|>{% endif -%}
{%- for message in messages -%}
<|im_{{ message.role }}|>{{ message.role }}<|im_middle|>
{%- if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif -%}
{%- if message.role == "tool" %}For {{ message.tool_call_id }}: {% endif -%}
{{ message.content }}
{%- for call in message.tool_calls or [] -%}
{{ "<|tool_calls_section_begin|>" if loop.first }}<|tool_call_begin|>{{ call.id }}
{{- "<|tool_call_argument_begin|>" }}{{ call.function.arguments | tojson }}<|tool_call_end|>
{{- "<|tool_calls_section_end|>" if loop.last }}
{%- endfor -%}
<|im_end|>
{%- endfor -%}
{%- if add_generation_prompt %}<|im_assistant|>assistant<|im_middle|>{% endif -%}
"""
MINIMAX = """
{%- if tools %}<tools>{{ tools | tojson }}</tools>{% endif -%}
{%- for message in messages -%}
{{ "<|im_start|>" ~ message.role ~ "\\n" }}
{%- if message.reasoning_content %}{{ "<think>\\n" ~ message.reasoning_content ~ "\\n</think>\\n\\n" }}{% endif -%}
{{ message.content }}
{%- for call in message.tool_calls or [] -%}
{{ "\\n<minimax:tool_call>\\n" if loop.first }}<invoke name="{{ call.function.name }}">{{ "\\n" }}
{%- for key, value in call.function.arguments.items() -%}
<parameter name="{{ key }}">{{ value if value is string else value | tojson }}</parameter>{{ "\\n" }}
{%- endfor -%}
</invoke>{{ "\\n" }}{{ "</minimax:tool_call>" if loop.last }}
{%- endfor -%}
<|im_end|>
{%- endfor -%}
{%- if add_generation_prompt %}{{ "<|im_start|>assistant\\n" }}{% endif -%}
"""
_OURS = {"granite3": GRANITE_3, "kimi": KIMI, "minimax": MINIMAX}
_TURN_ENDS = [EOS, "<|im_end|>", "<|eot_id|>", "<|call|>", "<|return|>", "<|tool_response>", "<turn|>", "</assistant>"]
_TURN_ENDS += ["<|end_of_text|>", "<\uff5cend\u2581of\u2581sentence\uff5c>"]


def tool(name, parameters=None, **flags):
    function = {"name": name, "description": "A tool.", **flags}
    return {"type": "function", "function": function | {"parameters": parameters or {}}}


def object_of(optional=(), **properties):
    required = [key for key in properties if key not in optional]
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


def _source(name):
    if name.startswith("dsml_"):  # trl lacks DeepSeek V3.2 and V4, which differ from V4.1 in the names of these tags
        source = real_template("deepseekv4_1_flash").replace(" calls>", f"{name.removeprefix('dsml_')}>")
        return re.sub(r" (invoke|parameter)(?=>| name=)", r"\1", source)
    return _OURS.get(name) or (name if "{%" in name else real_template(name))


class Model:
    """A template, by name or source, with a small tokenizer. Its markers are "usual", "special" or "spelled" tokens."""

    def __init__(self, name, tokens):
        self.source = _source(name)
        self._takes_json_text = name.startswith("deepseekv3")
        more = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<arg_key>", "</arg_value>", "\uff5cDSML\uff5c"]
        known = "" if tokens == "spelled" else self.source + "<|constrain|>" * (name == "gptoss")
        self.tokenizer = small_tokenizer(known, special=more if tokens == "special" else ())
        self.eos = self.tokenizer.token_to_id(EOS)
        self.grammars = Grammars(self.tokenizer, self.tokenizer.get_vocab_size(), frozenset({self.eos}))
        self.special = {i for i, token in self.tokenizer.get_added_tokens_decoder().items() if token.special}

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False).ids

    def render(self, messages, **controls):
        controls |= {"bos_token": "", "eos_token": EOS}
        return render_jinja_template([messages], chat_template=self.source, **controls)[0][0]

    def plan(self, tools=(), *, prompt=None, controls=None, messages=(QUESTION,), **constraints):
        controls = controls or {}
        if prompt is None:
            is_new_turn = "continue_final_message" not in controls
            prompt = self.render(list(messages), add_generation_prompt=is_new_turn, **controls)
        chat = Chat(messages=list(messages), tools=list(tools), controls=Controls(values=controls))
        return ReplyPlan(Constraints(**constraints), self.tokenizer, self.source, chat, self.encode(prompt))

    def turn(self, calls=(), text="", reasoning=""):
        """A prompt, and the reply that follows it when the template writes the turn."""
        message = {"role": "assistant", "content": text}
        if reasoning:
            message |= {"reasoning_content": reasoning, "thinking": reasoning}
        if calls:
            message["tool_calls"] = [self._history_call(index, *call) for index, call in enumerate(calls)]
        whole = self.render([QUESTION, message])
        prompt = self.render([QUESTION], add_generation_prompt=True)
        while not whole.startswith(prompt):  # a prompt may open or close reasoning where the history does not
            prompt = prompt[: prompt.rindex("<")]
        reply = whole[len(prompt) :]
        for end in _TURN_ENDS:
            if reply.rstrip("\n").endswith(end):
                return prompt, reply.rstrip("\n").removesuffix(end)
        return prompt, reply

    def _history_call(self, index, name, arguments):
        function = {"name": name, "arguments": json.dumps(arguments) if self._takes_json_text else arguments}
        call_id = f"functions.{name}:{index}" if self.source == KIMI else f"call{index:05}"
        return {"id": call_id, "type": "function", "function": function}

    def allowed(self, matcher):
        return np.flatnonzero(np.unpackbits(matcher.allowed().view(np.uint8), bitorder="little"))

    def accepts(self, plan, reply):
        matcher = self.grammars.compile(plan.grammar())
        for token_id in [*self.encode(reply), self.eos]:
            if token_id not in self.allowed(matcher):
                return False
            matcher.consume([token_id])
        return True

    @cache  # noqa: B019 (models live as long as the test run)
    def _weights(self):
        """Tokens that end a string or a part are favoured, so that walks end."""
        texts = [self.tokenizer.decode([i], skip_special_tokens=False) for i in range(self.tokenizer.get_vocab_size())]
        is_added = self.tokenizer.get_added_tokens_decoder()
        favoured = dict.fromkeys('"]},)<>/:=\n', 25.0) | {"e": 0.02, "E": 0.02, "\ufffd": 0.05}
        return np.array([25.0 if i in is_added else favoured.get(text, 1.0) for i, text in enumerate(texts)])

    def walk(self, plan, matcher, rng):
        """A reply drawn at random under the masks, decoded as the router does."""
        matcher, token_ids, wanted = matcher.copy(), [], []
        spellings = _SPELLINGS + ["</param>"] * 3 * ("</param>" in self.source)
        while len(token_ids) < 5000:
            allowed = self.allowed(matcher)
            if not wanted and rng.random() < 0.3:  # a marker is seldom spelled by chance
                wanted = self.encode(spellings[rng.integers(len(spellings))])
            if self.eos in allowed and rng.random() < 0.3:
                token_id = self.eos
            elif wanted and wanted[0] in allowed:
                token_id = wanted.pop(0)
            else:
                weights, wanted = self._weights()[allowed], []
                token_id = int(rng.choice(allowed, p=weights / weights.sum()))
            if token_id == self.eos:
                kept = [i for i in token_ids if i not in self.special or i in plan.kept_ids]
                return self.tokenizer.decode(kept, skip_special_tokens=False)
            token_ids.append(token_id)
            matcher.consume([token_id])
        raise AssertionError(f"no end to {self.tokenizer.decode(token_ids[-500:], skip_special_tokens=False)!r}")


_SPELLINGS = [
    *("</think>", "<think>", "[/THINK]", "<channel|>", "<|end|><|start|>assistant", "<tool_call>", "</tool_call>"),
    *(
        "\n</parameter>\n",
        "</arg_value>",
        '<|"|>',
        "</\uff5cDSML\uff5c parameter>\n",
        "[TOOL_CALLS]",
        "null",
        "12",
        "True",
    ),
]


@cache
def model(name, tokens="usual"):
    return Model(name, tokens)


def parse_raw(plan, pieces, **ending):
    """The reasoning, the text and the calls of a reply. Each call's arguments are the text that a client gets."""
    parser = plan.parser()
    if parser is None:
        return "", "".join(pieces), []
    events = [event for piece in pieces for event in parser.feed(piece)] + parser.finish(**ending)
    calls = []
    for before, event in pairwise([None, *events]):
        if isinstance(event, CallStart):
            calls.append((event.name, []))
        else:
            assert event.text
        if isinstance(event, Arguments):
            assert isinstance(before, CallStart | Arguments)
            calls[-1][1].append(event.text)
    reasoning, text = ("".join(e.text for e in events if isinstance(e, kind)) for kind in (Reasoning, Text))
    return reasoning, text, [(name, "".join(arguments)) for name, arguments in calls]


def parse(plan, pieces):
    """Like `parse_raw`, for a reply whose calls are whole."""
    reasoning, text, calls = parse_raw(plan, pieces)
    return reasoning, text, [(name, json.loads(arguments)) for name, arguments in calls]
