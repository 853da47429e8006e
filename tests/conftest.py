"""Models and fleets that tests share."""

import pytest

from tests.fleet import Fleet


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a random-weight Llama with a ChatML template."""
    from tests.checkpoints import build

    return build("llama", tmp_path_factory.mktemp("tiny-model"))


@pytest.fixture
def fleet(tiny_model, tmp_path):
    """An empty fleet of the test's own. Its workers simulate, unless given `simulate=False`."""
    with Fleet(tiny_model, tmp_path, simulate=True, step_ms=2, block_size=16) as fleet:
        yield fleet


@pytest.fixture(scope="session")
def simulated_fleet(tiny_model, tmp_path_factory):
    """A running split fleet of simulated workers, for tests that leave it as it is."""
    with Fleet(tiny_model, tmp_path_factory.mktemp("fleet"), simulate=True, step_ms=1) as fleet:
        yield fleet.start(rerender_share=1)


@pytest.fixture(scope="session")
def real_fleet(tiny_model, tmp_path_factory):
    """The same, running the tiny model in float32."""
    with Fleet(tiny_model, tmp_path_factory.mktemp("fleet"), dtype="float32", kv_cache_tokens=16384) as fleet:
        yield fleet.start(rerender_share=1)
