"""These tests take a GPU's paths: on a GPU, or with TRITON_INTERPRET=1 on the CPU. Otherwise they are left out, and
tests/worker/kernels/cuda runs them in the interpreter, which must be chosen before Triton is imported.
"""

import os

import pytest

from baton_worker.gpus import is_gpu

_IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"

collect_ignore_glob = [] if _IS_INTERPRETED or is_gpu("auto") else ["test_*.py"]


@pytest.fixture(scope="session")
def device():
    import torch

    return torch.device("cpu" if _IS_INTERPRETED else "cuda:0")


@pytest.fixture(params=["float32", "float16", "bfloat16"])
def dtype(request):
    import torch

    if _IS_INTERPRETED and request.param == "bfloat16":
        pytest.skip("The interpreter has no bfloat16.")
    return getattr(torch, request.param)


@pytest.fixture
def gpu(device):
    if device.type != "cuda":
        pytest.skip("This needs a GPU.")
    return device
