"""What can be known of the GPU's paths without one: they are right in Triton's interpreter, and they compile."""

import os
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from baton_worker.kernels.paged import Spans, StateSpans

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


def is_pipelined(kernel):
    return "mma" in kernel.asm["ptx"] and "cp.async" in kernel.asm["ptx"]


@pytest.mark.parametrize(
    ("head_size", "window", "softcap", "has_sinks"),
    [(128, (8192, True), None, False), pytest.param(256, (4096, False), 50.0, True, marks=pytest.mark.slow)],
)
def test_attention_compiles_to_tensor_cores_and_asynchronous_loads(compiled, head_size, window, softcap, has_sinks):
    from baton_worker.kernels.cuda.attention import TritonAttention

    pages, query = torch.empty(1, 2, 8, 64, head_size).bfloat16(), torch.empty(3, 32, head_size).bfloat16()
    spans = Spans(np.int32([0, 1, 3]), np.int32([0, 0]), np.int32([[0], [0]]), *window)
    TritonAttention(spans, pages, 64).attend(pages, query, 0.1, softcap, torch.empty(32) if has_sinks else None)
    assert [kernel.name for kernel in compiled] == ["attend", "merge"] * 2
    assert all(map(is_pipelined, compiled[::2]))


@pytest.mark.slow
def test_latent_attention_of_128_heads_compiles(compiled):
    from baton_worker.kernels.cuda.attention import TritonAttention

    pages, query = torch.empty(1, 1, 1, 64, 576).bfloat16(), torch.empty(3, 128, 576).bfloat16()
    spans = Spans(np.int32([0, 1, 3]), np.int32([0, 0]), np.int32([[0], [0]]), None)
    TritonAttention(spans, pages, 64).attend(pages, query, 0.1, None, None, 512)
    assert [kernel.name for kernel in compiled] == ["attend", "merge"] * 2
    assert all(map(is_pipelined, compiled[::2]))


@pytest.mark.slow
@pytest.mark.parametrize(("num_tokens", "is_transposed"), [(2, False), (100, True)])
def test_experts_compile(compiled, num_tokens, is_transposed):
    from baton_worker.kernels.cuda import experts, rowwise

    def stack(num_outputs, num_inputs, has_halves):
        weight = torch.empty(4, num_outputs, num_inputs).bfloat16()
        if is_transposed:
            return experts.Stack(weight.mT.contiguous().mT, torch.empty(4, num_outputs).bfloat16())
        return experts.Stack(weight, None, has_halves)

    routing = {"top_k": 8, "is_sigmoid": not is_transposed, "normalizes": True, "epsilon": 0.0, "scale": 2.5}
    routing |= {"num_groups": 1, "top_groups": 1} if is_transposed else {"num_groups": 8, "top_groups": 4}
    chosen = experts.route(torch.empty(num_tokens, 256).bfloat16(), torch.empty(256), **routing)
    rows = torch.empty(num_tokens, 720).bfloat16()
    experts.mix(rows, *chosen, stack(1024, 720, True), stack(720, 512, False), rowwise.Gate())
    assert [kernel.name for kernel in compiled] == ["route", "sort_pairs", "grouped_product", "grouped_product"]
    assert all(map(is_pipelined, compiled[2:]))


@pytest.mark.slow
@pytest.mark.parametrize("is_delta", [True, False], ids=["gated delta rule", "Mamba-2"])
def test_recurrent_layers_compile(compiled, is_delta):
    from baton_worker.kernels.cuda.recurrence import TritonRecurrence

    spans = StateSpans(np.int32([0, 1, 3]), np.int32([0, 0]), np.zeros((2, 25), np.int32))
    plan = TritonRecurrence(spans, torch.empty(1, 3 << 19, dtype=torch.uint8))
    rows, each_head = torch.empty(3, 8192).bfloat16(), torch.empty(32)
    plan.convolve(0, rows, torch.empty(4, 8192), None if is_delta else torch.empty(8192), True)
    constants = {"decay_rate": each_head, "step_bias": each_head, "skip": None if is_delta else each_head}
    plan.scan(98304, rows, rows, rows if is_delta else None, state_shape=(32, 128, 128), num_key_heads=16, **constants)
    assert [kernel.name for kernel in compiled] == ["convolve", "scan", "scan"]
    assert "ld.global.v4" in compiled[1].asm["ptx"]  # Although a state can cross pages, it is read in whole vectors.
    assert "mma" in compiled[2].asm["ptx"]


def test_the_other_kernels_compile(compiled):
    from baton_worker.kernels.cuda import rowwise, sampling

    hidden, weight, pages = torch.empty(2, 4096), torch.empty(4096), torch.empty(1, 2, 8, 64, 128).bfloat16()
    rowwise.add_and_normalize(hidden, hidden.bfloat16(), weight, weight, 1e-5, torch.bfloat16)
    heads, indexes = torch.empty(2, 48 * 128).bfloat16(), torch.zeros(2, 3, dtype=torch.int32)
    query, key, value = heads.split([4096, 1024, 1024], dim=1)
    rotary, norm = (indexes.long(), torch.empty(1, 128)), (weight, 1e-5)
    rowwise.rotate_and_write(query, key, value, indexes, pages, rotary=rotary, query_norm=norm, key_norm=norm)
    rowwise.rotate_and_write(query[:, :0], key, None, indexes, pages[:, :1])
    rowwise.gate(heads, rowwise.Gate())
    rowwise.normalize(query, weight, 1e-5, 128)
    rowwise.multiply(key, value, "silu")
    sampling._draw(hidden, hidden[:, :1], np.zeros(2, np.uint64))
    assert len(compiled) == 7
