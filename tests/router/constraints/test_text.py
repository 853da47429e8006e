"""Regexes, choices and grammars that constrain an answer as plain text."""

import numpy as np
import pytest

from baton_router.constraints.requested import Constraints
from baton_router.output.plan import ReplyPlan
from baton_shared.errors import RequestError
from tests.replies import model, parse

ANSWERS = ["a/1", "a/2", "<b>"]
CONSTRAINTS = [
    {"regex": r"^(a\/[12]|<b>)$"},
    {"choices": tuple(ANSWERS)},
    {"grammar": '?start: "a/" r1 | TAG  // <x> }\nr1: "1".."2"\nTAG: /<b{1}>/'},
    {"grammar": '# <x>\nroot ::= "a/" digit | "<b>"\ndigit ::= [12]'},
]


@pytest.mark.parametrize("constraint", CONSTRAINTS)
@pytest.mark.parametrize("name", ["smollm2", "qwen3", "qwen3_thinking_2507", "gptoss", None])
def test_the_answer_is_one_that_the_constraint_allows(name, constraint):
    subject, rng = model(name or "qwen3"), np.random.default_rng(0)
    bare_completion = ReplyPlan(Constraints(**constraint), subject.tokenizer, "", None, [1])
    plan = subject.plan(**constraint) if name else bare_completion
    matcher = subject.grammars.compile(plan.grammar())
    assert {parse(plan, list(subject.walk(plan, matcher, rng)))[1] for _ in range(10)} <= set(ANSWERS)


@pytest.mark.parametrize("constraint", CONSTRAINTS)
def test_the_model_may_reason_first(constraint):
    for answer in ANSWERS:
        assert model("qwen3").accepts(model("qwen3").plan(**constraint), f"<think>\nWhy.\n</think>\n\n{answer}")


def test_a_grammar_may_import_ignore_and_hold_json():
    grammar = '%import common.INT\n%ignore " "\nstart: INT "=" value\nvalue: %json {"type": "boolean"}'
    assert model("smollm2").accepts(model("smollm2").plan(grammar=grammar), "12 =true")


@pytest.mark.parametrize("constraint", [{"regex": "(?s:.*)"}, {"regex": "a/ | <[1]> | /b"}, {"regex": r"\\/ <[1]> /"}])
def test_a_regex_matches_no_special_token(constraint):
    subject = model("smollm2")
    source = subject.plan(**constraint).grammar()
    assert not set(subject.allowed(subject.grammars.compile(source))) & (subject.special - {subject.eos})


@pytest.mark.parametrize(
    ("constraint", "reason"),
    [
        ({"grammar": "start: <|im_start|>"}, "special tokens"),
        ({"grammar": "start: <[1]>"}, "special tokens"),
        ({"grammar": 'start: "a"\n}\nother: %lark {\nstart: "b"'}, "not plain Lark"),
        ({"grammar": '%llguidance {"allow_invalid_utf8": true}\nstart: "a"'}, "options"),
        ({"grammar": "start: a\na[max_tokens=2]: /.*/"}, "options"),
        ({"grammar": 'start: A\nA: ~"a"'}, "negation"),
        ({"grammar": "start: missing"}, "missing"),
        ({"grammar": "root ::= missing"}, "not valid GBNF"),
        ({"grammar": "".join(f"r{n}: r{n + 1}\n" for n in range(501))}, "more than 500 rules"),
        ({"grammar": "start: " + '("a")' * 1501}, "more than 1500 groups"),
        ({"grammar": "start: " + '"a"?' * 1001}, "written out in full"),
        ({"grammar": 'A0: "a"\n' + "".join(f"A{n + 1}: A{n} A{n}\n" for n in range(40))}, "written out in full"),
        ({"grammar": " " * 70_000}, "longer than 65536"),
        ({"regex": "a\\"}, "regex"),
        ({"regex": r"(?-u:\xFF)"}, "UTF-8"),
        ({"regex": "a" * 2001}, "longer than 2000"),
        ({"choices": ()}, "1 to 5000 choices"),
    ],
)
def test_what_is_not_plain_text_or_is_over_a_limit_is_refused(constraint, reason):
    with pytest.raises(RequestError, match=reason) as refusal:
        model("smollm2").plan(**constraint).grammar()
    assert refusal.value.param == "structured_outputs"


@pytest.mark.parametrize("rule", ["r", "T"])
def test_the_longest_chain_of_rules_works(rule):
    chain = "".join(f"{rule}{n}: {'(' * 3}{rule}{n + 1}{' | x)'.replace('x', 'X') * 3}\n" for n in range(497))
    plan = model("smollm2").plan(grammar=f'start: {rule}0\n{chain}{rule}497: "a"\nX: "b"')
    assert model("smollm2").accepts(plan, "a")
