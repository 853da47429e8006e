"""What a generation step asks of a GPU. Meta tensors stand in for it: they have no values for the host to read back."""

import numpy as np
import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

from baton_worker.engine.step import Span
from baton_worker.runner.decoder.read import read_decoder
from baton_worker.runner.forward.batch import ForwardBatch
from baton_worker.runner.kv.layout import KVLayout
from baton_worker.runner.kv.store import BlockStore
from tests import checkpoints

triton = pytest.importorskip("triton")


def launches(architecture, monkeypatch, **changes):
    """The names of the Triton kernels and of torch's computations in a step whose plans have been made."""
    from baton_worker.kernels.cuda.attention import TritonAttention
    from baton_worker.runner.backends.gpu import GpuBackend

    names = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            name = function.overloadpacket.__name__
            if not function.is_view and "empty" not in name:
                names.append(name)
            return function(*args, **kwargs or {})

    monkeypatch.setattr(triton.JITFunction, "run", lambda kernel, *_, **__: names.append(kernel.__name__))
    config = transformers.AutoConfig.for_model(architecture, **checkpoints.CONFIGS[architecture] | changes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).requires_grad_(False)
    backend = GpuBackend(torch.bfloat16, 64, is_sharded=False)
    decoder = read_decoder(model.to("meta"), backend, 64)
    layout = KVLayout.plan(*decoder.cached_layers(), 16, torch.bfloat16)
    store = BlockStore.allocate(layout, 1, torch.device("meta"), TritonAttention)
    span = Span([0], 3, [np.zeros((1, kind.num_pages), np.int32) for kind in layout.kinds])
    forward, batch = backend.compile(decoder), ForwardBatch.pack([span] * 4, range(4), store)
    forward(batch)
    names.clear()
    with Recorder():
        forward(batch)
    return names


def test_a_dense_layer_has_one_kernel_between_each_two_products(monkeypatch):
    names = launches("qwen3", monkeypatch, num_hidden_layers=1)
    assert names[names.index("mm") :] == [
        *("mm", "rotate_and_write", "attend", "mm", "add_and_normalize", "mm", "gate", "mm", "add_and_normalize"),
        *("index", "mm"),
    ]


@pytest.mark.parametrize("architecture", ["gpt_oss", "deepseek_v3", "qwen3_next", "granitemoehybrid"])
def test_a_step_with_experts_neither_copies_nor_waits_for_the_device(monkeypatch, architecture):
    names = launches(architecture, monkeypatch)
    assert names.count("grouped_product") == 2 * names.count("route") > 0
    assert not {"clone", "copy_", "cat", "lift_fresh"} & set(names)
