import logging

import pytest

from baton_shared.errors import RequestError, StartupError
from baton_shared.rendering.chat import Chat, Controls
from baton_shared.rendering.guard import merge_controls
from tests.templates import small_renderer

HELLO = [{"role": "user", "content": "Hi"}]
SOURCE = "{{ bos_token }}{{ tone }}{{ reasoning_effort }}{{ messages[0].content }}{% if tools %}T{% endif %}"


@pytest.fixture(scope="module")
def renderer():
    return small_renderer(
        {"default": SOURCE, "rag": "R{{ citations }}{{ documents }}", "tool_use": "U{{ tools[0].a }}"}
    )


def merge(requested=(), injected=(), defaults=(), template=None, has_tools=False, allow_unused=False):
    return merge_controls(
        requested=dict(requested),
        injected=dict(injected),
        defaults=dict(defaults),
        template=template,
        has_tools=has_tools,
        allow_unused=allow_unused,
    )


def refusal(renderer, controls):
    with pytest.raises(RequestError) as caught:
        renderer.guard(controls)
    assert caught.value.status == 400
    return caught.value


def test_an_unread_control_is_named_with_the_nearest_and_the_readable(renderer):
    error = refusal(renderer, merge({"tonne": "dry"}))
    assert error.param == "chat_template_kwargs"
    assert error.message == (
        "The model's chat template never reads 'tonne' in chat_template_kwargs. Did you mean 'tone'? "
        "It reads reasoning_effort, tone."
    )
    assert renderer.readable_controls() == ["citations", "documents", "reasoning_effort", "tone"]


def test_injected_keys_and_defaults_are_exempt_unless_the_caller_sets_them(renderer):
    renderer.guard(merge(injected={"clear_thinking": False}, defaults={"other": 1}))
    refusal(renderer, merge({"clear_thinking": False}, injected={"clear_thinking": False}))
    refusal(renderer, merge({"other": 1}, defaults={"other": 1}))


def test_the_caller_wins_over_the_api_and_the_api_over_the_operator():
    controls = merge({"a": 1}, injected={"a": 2, "b": 2}, defaults={"a": 3, "b": 3, "c": 3})
    assert controls.values == {"a": 1, "b": 2, "c": 3}
    assert controls.injected == {"b", "c"}


def test_a_caller_cannot_declare_a_key_injected(renderer):
    refusal(renderer, merge({"typo": True, "injected_chat_template_kwargs": ["typo"], "injected": ["typo"]}))


def test_some_controls_are_always_accepted(renderer):
    values = {"enable_thinking": True, "thinking": False, "add_generation_prompt": False, "documents": [{"text": "x"}]}
    renderer.guard(merge(values | {"continue_final_message": True, "pad_token": "</s>", "chat_template": "default"}))


@pytest.mark.parametrize(
    "values",
    [
        *({key: True} for key in ("tokenize", "messages", "tools", "return_tensors", "strftime_now", "namespace")),
        {"bos_token": "not special"},
        {"bos_token": ["<s>"]},
        {"documents": "text"},
        {"add_generation_prompt": "no"},
        {"add_generation_prompt": True, "continue_final_message": True},
    ],
)
def test_renderer_options_and_bad_values_are_refused_even_where_unused_keys_pass(renderer, values):
    refusal(renderer, merge(values, allow_unused=True))


def test_a_token_override_becomes_that_token(renderer):
    ids = renderer.render(Chat(messages=HELLO, controls=merge({"bos_token": "</s>"})))
    assert ids[0] == renderer.tokenizer.token_to_id("</s>")


def test_a_template_named_inside_the_controls_is_guarded_and_rendered(renderer):
    controls = merge({"chat_template": "rag", "citations": "on"})
    assert renderer.render_text(Chat(messages=HELLO, controls=controls)) == "RonNone"
    refusal(renderer, merge({"chat_template": "rag", "tone": "dry"}))
    assert merge({"chat_template": "rag"}, template="rag").template == "rag"
    assert merge(defaults={"chat_template": "rag"}, template="default").template == "default"
    for inner in ("rag", 7):
        with pytest.raises(RequestError):
            merge({"chat_template": inner}, template="default")


def test_jinja_source_from_a_caller_is_refused(renderer):
    for controls in (merge(template="{{ 1 }}"), merge({"chat_template": "{{ 1 }}"})):
        assert refusal(renderer, controls).param == "chat_template"


def test_the_tool_template_is_used_only_with_tools(renderer):
    assert renderer.render_text(Chat(messages=HELLO, tools=[{"a": 1}])) == "U1"
    assert renderer.render_text(Chat(messages=HELLO, tools=[])) == "<s>Hi"
    assert refusal(renderer, merge(template="rag", has_tools=True)).param == "tools"


def test_allowing_unused_controls_warns_once_for_each_and_not_without_end(caplog):
    renderer = small_renderer(SOURCE)
    for key in ["typo", "typo", "line\nbreak"]:
        renderer.guard(merge({key: 1}, allow_unused=True))
    assert [record.getMessage()[-13:] for record in caplog.records] == ["ntrol 'typo'.", "line\\nbreak'."]
    renderer.guard(merge({f"key{number}": 1 for number in range(3000)}, allow_unused=True))
    assert len(caplog.records) == 1024


@pytest.mark.parametrize(
    ("source", "is_read"),
    [
        ("{% set x = x | default('d') %}{{ x }}", True),
        ("{% if x is not defined %}{% set x = 1 %}{% endif %}{{ x }}", True),
        ("{% if not messages %}{% set x = 1 %}{% endif %}{{ x }}", True),
        ("{% if not messages %}{% set x = 1 %}{% elif 1 %}{% else %}{% set x = 2 %}{% endif %}{{ x }}", True),
        ("{% for m in messages %}{% set x = 1 %}{% endfor %}{{ x }}", True),
        ("{% for x in [] %}{% else %}{{ x }}{% endfor %}", True),
        ("{% generation %}{{ x }}{% endgeneration %}", True),
        ("{% generation %}{% set x = 1 %}{% endgeneration %}{{ x }}", True),
        ("{% macro show(y=x) %}{{ y }}{% endmacro %}{{ show() }}", True),
        ("{% set y %}{{ x }}{% endset %}{{ y }}", True),
        ("{% set x = 1 %}{{ x }}", False),
        ("{% if messages %}{% set x = 1 %}{% else %}{% set x = 2 %}{% endif %}{{ x }}", False),
        ("{% if messages %}{% set x, y = 1, 2 %}{{ x }}{% endif %}", False),
        ("{% for x in [1] %}{{ x }}{% endfor %}", False),
        ("{% macro show(x) %}{{ x }}{% endmacro %}{{ show(1) }}", False),
        ("x {{ 'x' }} {{ messages[0].x }} {# x #}", False),
    ],
)
def test_a_control_is_readable_exactly_when_it_changes_the_prompt(source, is_read):
    renderer = small_renderer(source)
    changed = renderer.render_text(Chat(messages=HELLO, controls=merge(injected={"x": "changed"})))
    assert ("changed" in changed) == is_read
    assert ("x" in renderer.readable_controls()) == is_read


@pytest.mark.parametrize("tag", ["include 'other'", "import 'other' as other", "from 'other' import name"])
def test_the_guard_fails_open_on_what_it_cannot_see_and_says_so_once(tag, caplog):
    with caplog.at_level(logging.WARNING):
        renderer = small_renderer("{% if never %}{% " + tag + " %}{% endif %}ok")
        for _ in range(2):
            assert renderer.render_text(Chat(messages=HELLO, controls=merge({"anything": 1}))) == "ok"
    assert len(caplog.records) == 1
    refusal(renderer, merge({"tokenize": False}))


def test_an_operators_default_must_be_read_by_some_template(renderer):
    renderer.check_defaults({"citations": True, "enable_thinking": False})
    for defaults in ({"tonne": "dry"}, {"tokenize": True}, {"chat_template": "missing"}):
        with pytest.raises(StartupError, match="--default-chat-template-kwargs"):
            renderer.check_defaults(defaults)


@pytest.mark.parametrize(("asked", "given"), [("minimal", "none"), ("low", "high"), ("high", "high"), ("max", "high")])
def test_only_an_injected_effort_moves_to_the_nearest_accepted_level(asked, given):
    renderer = small_renderer(
        "{% if reasoning_effort not in ['none', 'high'] %}{{ raise_exception('No.') }}{% endif %}{{ reasoning_effort }}"
    )
    effort = {"reasoning_effort": asked}
    assert renderer.render_text(Chat(messages=HELLO, controls=merge(injected=effort))) == given
    if asked != given:
        with pytest.raises(RequestError, match=r"No\."):
            renderer.render(Chat(messages=HELLO, controls=Controls(values=effort)))
