"""A split fleet hands off chunked and indexed attention, and gives the tokens of transformers."""

import pytest

from tests import checkpoints
from tests.checkpoints import WINDOW
from tests.fleet import Fleet
from tests.fleets.calls import at_once, complete, prompt


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["llama4", "glm_moe_dsa", "qwen4_moe"])
def test_cold_and_warm_requests_equal_transformers(architecture, tmp_path, tmp_path_factory):
    folder = checkpoints.build(architecture, tmp_path_factory.mktemp(architecture))
    # With blocks of 64 tokens, the eighth chunk ends with a block, and the others end inside one.
    prompts = [prompt(length, length) for length in (3, WINDOW, 2 * WINDOW + 2, 8 * WINDOW, 8 * WINDOW + 1, 701)]
    expected = [checkpoints.greedy(folder, token_ids, 10) for token_ids in prompts]
    with Fleet(folder, tmp_path, dtype="float32", block_size=64) as fleet:
        fleet.start(context=1)
        for _ in range(2):
            replies = at_once(lambda token_ids: complete(fleet.router, token_ids, 10), prompts)
            assert [reply.tokens for reply in replies] == expected
