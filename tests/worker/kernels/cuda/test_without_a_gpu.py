"""What can be known of the GPU's paths without one: they are right in Triton's interpreter, and they compile."""

import os
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from baton_worker.kernels.paged import Spans

triton = pytest.importorskip("triton")

SHARED_BYTES = {80: 163 << 10, 90: 227 << 10}


@pytest.mark.parametrize(
    "tests",
    [
        pytest.param(["-m", "not slow", "tests/gpu"], id="quick"),
        pytest.param(["-m", "slow", "tests/gpu"], id="slow", marks=pytest.mark.slow),
    ],
)
def test_the_gpu_tests_pass_in_the_interpreter(tests, pytestconfig):
    variables = os.environ | {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    subprocess.run([sys.executable, "-m", "pytest", "-q", *tests], env=variables, cwd=pytestconfig.rootpath, check=True)


@pytest.fixture(params=SHARED_BYTES, ids="sm_{}".format)
def compiled(request, monkeypatch):
    """Launches compile for a GPU of this generation and run nothing. This lists the kernels that they made."""
    from triton.backends.compiler import GPUTarget
    from triton.runtime import jit

    kernels, run = [], jit.JITFunction.run
    driver = SimpleNamespace(
        get_current_device=lambda: request.param,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", request.param, 32),
    )
    monkeypatch.setattr(jit, "driver", SimpleNamespace(active=driver))
    monkeypatch.setattr(
        jit.JITFunction, "run", lambda *args, **kwargs: kernels.append(run(*args, **kwargs | {"warmup": True}))
    )
    yield kernels
    assert all(kernel.asm["cubin"] and kernel.metadata.shared <= SHARED_BYTES[request.param] for kernel in kernels)


@pytest.mark.parametrize(
    ("head_size", "window", "softcap", "has_sinks"),
    [(128, None, None, False), pytest.param(256, 4096, 50.0, True, marks=pytest.mark.slow)],
)
def test_attention_compiles_to_tensor_cores_and_asynchronous_loads(compiled, head_size, window, softcap, has_sinks):
    from baton_worker.kernels.cuda.attention import TritonAttention

    pages, query = torch.empty(1, 2, 8, 64, head_size).bfloat16(), torch.empty(3, 32, head_size).bfloat16()
    spans = Spans(np.int32([0, 1, 3]), np.int32([0, 0]), np.int32([[0], [0]]), window)
    TritonAttention(spans, pages, 64).attend(pages, query, 0.1, softcap, torch.empty(32) if has_sinks else None)
    assert [kernel.name for kernel in compiled] == ["attend", "merge"] * 2
    assert all("mma" in kernel.asm["ptx"] and "cp.async" in kernel.asm["ptx"] for kernel in compiled[::2])


def test_the_other_kernels_compile(compiled):
    from baton_worker.kernels.cuda import rowwise, sampling

    hidden, weight, pages = torch.empty(2, 4096), torch.empty(4096), torch.empty(1, 2, 8, 64, 128).bfloat16()
    rowwise.add_and_normalize(hidden, hidden.bfloat16(), weight, weight, 1e-5, torch.bfloat16)
    heads, indexes = torch.empty(2, 48 * 128).bfloat16(), torch.zeros(2, 2, dtype=torch.int32)
    rowwise.rotate_and_write(heads, indexes.long(), torch.empty(1, 256), (weight, weight), 1e-5, indexes, pages)
    rowwise.gate(heads, (1.0, 0.0))
    sampling._draw(hidden, hidden[:, :1], np.zeros(2, np.uint64))
    assert len(compiled) == 4
