import pytest
import torch

from baton_worker.kernels.cpu import target
from tests.worker.kernels.shapes import SHAPES


def _cases():
    for name, shape in SHAPES.items():
        for dtype in (torch.float32, torch.bfloat16):
            is_usual = shape.wide == target.host().wide or dtype == torch.bfloat16
            yield pytest.param((shape, dtype), id=f"{name}-{dtype}", marks=() if is_usual else pytest.mark.slow)


@pytest.fixture(params=list(_cases()))
def dtype(request, monkeypatch):
    """Each dtype, with the kernels compiled in each shape."""
    chosen, dtype = request.param
    monkeypatch.setattr(target, "host", lambda: chosen)
    return dtype


@pytest.fixture(autouse=True)
def _threads():
    """An odd number, and more than a small machine has cores, so that tasks divide unevenly and threads wait."""
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)
