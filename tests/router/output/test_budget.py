import pytest

from baton_shared.errors import RequestError
from tests.replies import model, parse


@pytest.mark.parametrize("name", ["qwen3", "qwen3_thinking_2507", "gemma4", "mistral_medium_3_5", "kimi", "gptoss"])
def test_the_forced_close_ends_the_reasoning_for_the_grammar_and_the_parser(name):
    subject = model(name)
    plan = subject.plan(controls={"enable_thinking": True}, schema={"type": "object"}, max_reasoning_tokens=5)
    budget = plan.reasoning_budget()
    token_ids = [*budget.open_ids, *subject.encode("Why"), *budget.close_ids, *subject.encode("{}")]
    reply = subject.tokenizer.decode(token_ids, skip_special_tokens=False)
    assert budget.max_tokens == 5 and subject.accepts(plan, reply)
    assert parse(plan, [reply]) == ("Why", "{}", [])


def test_there_is_no_budget_where_there_is_no_reasoning():
    assert model("qwen3").plan().reasoning_budget() is None
    assert model("llama3_1").plan(max_reasoning_tokens=5).reasoning_budget() is None
    assert model("qwen3").plan(controls={"enable_thinking": False}, max_reasoning_tokens=5).reasoning_budget() is None


def test_a_budget_is_refused_if_the_end_of_the_reasoning_is_not_a_token():
    with pytest.raises(RequestError, match="no token for </think>"):
        model("qwen3", "spelled").plan(max_reasoning_tokens=5).reasoning_budget()


@pytest.mark.parametrize("form", [{"regex": "a.*"}, {"choices": ("a",)}, {"grammar": 'start: "a"'}])
def test_an_answer_under_a_grammar_may_spell_any_marker(form):
    plan = model("granite3").plan(**form)
    assert plan.constrained
    assert parse(plan, list("<think>Why</think>a<response>")) == ("Why", "a<response>", [])
