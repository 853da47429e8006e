import numpy as np
import pytest

from baton_shared.checkpoint import Checkpoint
from baton_shared.rendering.renderer import Renderer
from baton_shared.sampling import ReasoningBudget, Sampling
from baton_worker.engine.step import Draw
from baton_worker.runner.sampling.reasoning import ReasoningBudgets
from baton_worker.runner.simulator import Simulator
from baton_worker.settings import WorkerSettings
from tests import checkpoints, steps
from tests.engines import generate, running

OPEN, CLOSE = (1, 2), (7, 8, 9)
PROMPT = [*OPEN, 5, *CLOSE, 5]  # An earlier turn's reasoning does not count.


@pytest.mark.parametrize(
    ("max_tokens", "open_ids", "wanted", "expected"),
    [
        (2, (), "555555", "557895"),
        (0, (), "5555", "7895"),
        (2, OPEN, "12555555", "12557895"),
        (1, OPEN, "31255555", "31257895"),
        (2, OPEN, "55555555", "55555555"),
        (1, OPEN, "555551255555", "555551255555"),
        (5, (), "578955555", "578955555"),
        (3, (), "578555", "578955"),
        (3, (), "7855555", "7857895"),
    ],
    ids=["open", "none", "opened", "after space", "no reasoning", "quoted", "closed", "closing", "false start"],
)
@pytest.mark.parametrize("is_moved", [False, True], ids=["one worker", "a new worker for each token"])
def test_a_reasoning_is_closed_once_when_its_budget_is_spent(max_tokens, open_ids, wanted, expected, is_moved):
    sampling = Sampling(max_tokens=99, reasoning_budget=ReasoningBudget(max_tokens, open_ids, CLOSE))
    budgets, token_ids = ReasoningBudgets(), list(PROMPT)
    for digit in wanted:
        budgets = ReasoningBudgets() if is_moved else budgets
        token_ids.append(budgets.forced_token(Draw(sampling, 0, len(token_ids), token_ids, len(PROMPT))) or int(digit))
    assert "".join(map(str, token_ids[len(PROMPT) :])) == expected


def test_the_close_waits_until_the_grammar_allows_it():
    sampling = Sampling(max_tokens=99, reasoning_budget=ReasoningBudget(0, (), (31,)))
    budgets, token_ids = ReasoningBudgets(), [5]
    assert budgets.forced_token(Draw(sampling, 0, 1, token_ids, 1, np.array([2**31 - 1], np.int32))) is None
    token_ids.append(5)
    assert budgets.forced_token(Draw(sampling, 0, 2, token_ids, 1, np.array([-1], np.int32))) == 31


@pytest.mark.parametrize("is_simulated", [False, True], ids=["model", "simulator"])
async def test_a_worker_closes_the_reasoning_with_or_without_a_hand_off(tmp_path, is_simulated):
    folder = checkpoints.build("llama", tmp_path)
    checkpoint = Checkpoint.open(str(folder))
    settings = WorkerSettings(model=str(folder), block_size=steps.BLOCK_SIZE, step_ms=1)

    def engine():
        runner = (
            Simulator(settings, checkpoint, Renderer.load(checkpoint, None)) if is_simulated else steps.load(folder)
        )
        return running(runner, settings)

    async with engine() as context, engine() as generation:
        free = await generate(generation, PROMPT, 12)
        budget = ReasoningBudget(4, (), CLOSE)
        whole = await generate(generation, PROMPT, 12, reasoning_budget=budget)
        split = await generate(generation, PROMPT, 12, reasoning_budget=budget, context=context)
    assert whole.tokens[:7] == [*free.tokens[:4], *CLOSE]
    assert split.tokens == whole.tokens
    if not is_simulated:
        assert whole.tokens[7:] == checkpoints.greedy(folder, PROMPT + whole.tokens[:7], 5)


def test_a_close_that_the_model_spells_with_other_tokens_is_not_written_again():
    texts = ["Hm", ".</", "</", "think", "Yes"]
    sampling = Sampling(max_tokens=99, reasoning_budget=ReasoningBudget(4, (), (2, 3)))
    budgets, token_ids = ReasoningBudgets(), [0, 0, 1, 3, 4, 4]
    budgets.decode = lambda ids: "".join(texts[each] for each in ids)
    assert budgets.forced_token(Draw(sampling, 0, len(token_ids), token_ids, 1)) is None
