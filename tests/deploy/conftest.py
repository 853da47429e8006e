import pytest

from tests.deploy import hub as stand_in


@pytest.fixture
def hub(tmp_path):
    with stand_in.serving(tmp_path / "huggingface") as server:
        yield server
