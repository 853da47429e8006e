"""Call syntaxes that are learnt from a template, and the grammars of the families that have no real template here."""

import numpy as np
import pytest

from baton_shared.errors import RequestError
from tests.replies import model, object_of, parse, tool

SCHEMA = object_of(
    city={"type": "string"},
    days={"type": "integer"},
    tags={"type": "array", "maxItems": 2, "items": {"enum": [1, "a"]}},
)
TOOLS = [tool("get_weather", SCHEMA), tool("now", object_of())]
CALLS = [("get_weather", {"city": 'São <b> & "so"\n42', "days": 3, "tags": [1, "a"]}), ("now", {})]


def template(call, begin="", between="", end=""):
    """A template that prints each call with the Jinja expression `call`, in which `f` is the call's function."""
    return (
        "{% if tools %}{{ tools | tojson }}{% endif %}{% for message in messages %}<|im_start|>{{ message.role }}:"
        "{{ message.content }}{% for call in message.tool_calls or [] %}{% set f = call.function %}"
        f"{{{{ {begin!r} if loop.first else {between!r} }}}}{{{{ {call} }}}}{{{{ {end!r} if loop.last }}}}"
        "{% endfor %}<|im_end|>{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant:{% endif %}"
    )


TEMPLATES = {
    "tags": "minicpm5",
    "python": "olmo3_instruct",
    "json": template("'<|act|>' ~ f | tojson ~ '<|done|>'", between="\n"),
    "list": template(
        """'{"id": "' ~ call.id ~ '", "tool": "' ~ f.name ~ '", "args": ' ~ f.arguments | tojson ~ '}'""",
        "<|act|>[",
        ", ",
        "]<|done|>",
    ),
    "named": template(
        "'<use>' ~ f.name ~ '\\n```json\\n' ~ f.arguments | tojson ~ '\\n```</use>'", "<uses>", "", "</uses>"
    ),
    "words": template("'Action: ' ~ f.name ~ '\\nInput: ' ~ f.arguments | tojson", between="\n"),
}


@pytest.mark.parametrize("tokens", ["usual", "spelled"])
@pytest.mark.parametrize("kind", TEMPLATES)
def test_calls_are_read_as_an_unknown_template_prints_them(kind, tokens):
    subject = model(TEMPLATES[kind], tokens)
    prompt, reply = subject.turn(CALLS, "Let me see.")
    plan = subject.plan(TOOLS, prompt=prompt)
    for pieces in ([reply], list(reply)):
        assert parse(plan, pieces) == ("", "Let me see.", CALLS), reply
    assert parse(plan, list("Action: none <b> now")) == ("", "Action: none <b> now", [])


def test_a_call_without_a_marker_is_learnt_too():
    subject = model(template("f | tojson"))
    prompt, reply = subject.turn(CALLS[:1])
    assert parse(subject.plan(TOOLS, prompt=prompt), list(reply)) == ("", "", CALLS[:1])


def test_empty_reasoning_before_calls_is_not_taken_for_their_marker():
    subject = model(template("'<act>' ~ f | tojson ~ '</act>'", begin="<think></think>"))
    prompt, reply = subject.turn(CALLS)
    reply = reply.replace("<think>", "<think>Why.")
    assert parse(subject.plan(TOOLS, prompt=prompt), list(reply)) == ("Why.", "", CALLS)


@pytest.mark.parametrize(
    "name", ["phi4_mini", "inkling", template("'<use>' ~ f.name ~ ' with ' ~ f.arguments.values() | join(' ')")]
)
def test_auto_is_refused_where_no_syntax_can_be_learnt(name):
    with pytest.raises(RequestError, match="Set tool_choice to required") as refusal:
        model(name).plan(TOOLS)
    assert (refusal.value.status, refusal.value.param) == (400, "tool_choice")
    plan = model(name).plan(TOOLS, tool_choice="required")
    reply = '{"name": "now", "arguments": {}}'
    assert model(name).accepts(plan, reply) and parse(plan, [reply]) == ("", "", [("now", {})])


@pytest.mark.parametrize("name", ["kimi", "minimax", *TEMPLATES])
def test_a_forced_call_is_written_in_the_syntax_of_the_template(name):
    subject = model(TEMPLATES.get(name, name))
    calls = [("get_weather", {"city": "Paris", "days": 3, "tags": [1]}), ("now", {})]
    prompt, reply = subject.turn(calls)
    plan = subject.plan(TOOLS, prompt=prompt, tool_choice="required")
    assert subject.accepts(plan, reply), reply
    matcher, rng = subject.grammars.compile(plan.grammar()), np.random.default_rng(0)
    for _ in range(4):
        reply = subject.walk(plan, matcher, rng)
        _, text, calls = parse(plan, list(reply))
        assert calls and not text, reply
        assert all(
            arguments.keys() == ({"city", "days", "tags"} if called != "now" else set()) for called, arguments in calls
        )
