import pytest
import torch
from msgspec import structs

from baton_worker.kernels.cpu import target

_HOST = target.host()
# On any processor: the tiles and bfloat16 operands of AVX-512, and the tiles and float32 operands of AVX2 and NEON.
_SHAPES = {"wide": {"wide": True, "pairs": True}, "narrow": {"wide": False, "pairs": False}}


def _cases():
    for name, shape in _SHAPES.items():
        for dtype in (torch.float32, torch.bfloat16):
            is_usual = _HOST.wide == shape["wide"] or dtype == torch.bfloat16
            marks = () if is_usual else pytest.mark.slow
            yield pytest.param((structs.replace(_HOST, **shape), dtype), id=f"{name}-{dtype}", marks=marks)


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
