import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from baton_shared.sampling import Sampling
from baton_worker.engine.step import Draw
from baton_worker.runner.sampling.reasoning import ReasoningBudgets
from tests.replies import Model, model, parse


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


def written(subject, max_tokens, wanted):
    """What a worker writes if the model wants these texts in turn, and gives one up when a token is forced."""
    sampling = Sampling(
        max_tokens=99, reasoning_budget=subject.plan(max_reasoning_tokens=max_tokens).reasoning_budget()
    )
    budgets, token_ids = ReasoningBudgets(), []

    def force():
        start = len(token_ids)
        while (forced := budgets.forced_token(Draw(sampling, 0, len(token_ids), token_ids, 0))) is not None:
            token_ids.append(forced)
        return len(token_ids) > start

    for text in wanted:
        for token_id in subject.encode(text):
            token_ids.append(token_id)
            if force():
                break
    return subject.tokenizer.decode(token_ids)


def test_a_marker_of_several_tokens_is_forced_whole():
    reply = written(model("qwen3", "spelled"), 3, ["<think>123456", "So."])
    assert reply == "<think>123</think>So."


def test_a_marker_whose_last_token_takes_in_what_follows_is_still_seen():
    subject = Model("qwen3", "spelled")
    subject.tokenizer = tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Split(" ", "isolated"), decoders.Fuse()
    tokenizer.train_from_iterator(["<th ink </ think >\n >\n\n 1 2 3 4 5 6"], trainers.BpeTrainer(show_progress=False))
    assert len(subject.encode(">\n\n")) == 1
    closed_by_the_model = "<think>\n1\n</think>\n\n" + "123456" * 3
    assert written(subject, 9, [closed_by_the_model]) == closed_by_the_model
    assert written(subject, 4, ["<think>\n123456", ">\n\n5"]) == "<think>\n123</think>\n\n5"


@pytest.mark.parametrize("form", [{"regex": "a.*"}, {"choices": ("a",)}, {"grammar": 'start: "a"'}])
def test_an_answer_under_a_grammar_may_spell_any_marker(form):
    plan = model("granite3").plan(**form)
    assert plan.constrained
    assert parse(plan, list("<think>Why</think>a<response>")) == ("Why", "a<response>", [])
