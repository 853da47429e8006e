"""The part of the start-up check that rounding cannot blur: it proves that the decoder was read right from the model.

A decoder's weights and constants are the same in any dtype. So we run it in float32, where a wrong constant or a
missing bias stands far above the rounding. Its windows are too long to run, so they are compared with the masks.
"""

from typing import Any

import torch
from msgspec import Struct, structs

from baton_worker.cache.kinds import first_seen
from baton_worker.kernels.cpu.attention import CpuAttention
from baton_worker.kernels.reference.attention import ReferenceAttention
from baton_worker.runner.backends.cpu import CpuBackend
from baton_worker.runner.backends.reference import TorchBackend
from baton_worker.runner.decoder.interface import Backend, Weights
from baton_worker.runner.decoder.walk import Decoder
from baton_worker.runner.kv.layout import KVLayout
from baton_worker.runner.loading.deferred import DeferredTensor
from baton_worker.runner.loading.startup_check import StartupCheck


def verify_decoder(check: StartupCheck, decoder: Decoder, backend: Backend) -> None:
    """Raises `UnservableError`. `backend` is the one that the decoder was read for."""
    _verify_windows(check, decoder)
    if check.dtype == torch.float32:  # The forward path's own check is then just as sharp.
        return
    layout = KVLayout.plan(*decoder.cached_layers(), check.block_size, torch.float32)
    if isinstance(backend, TorchBackend):
        exact = TorchBackend(torch.float32, is_sharded=backend.is_sharded)
        check.verify(exact.compile(_widened(decoder)), layout, ReferenceAttention)
    else:  # The CPU's float32 kernels read the same packed matrices.
        check.verify(CpuBackend(torch.float32).compile(decoder), layout, CpuAttention)


def _verify_windows(check: StartupCheck, decoder: Decoder) -> None:
    for number, layer in enumerate(decoder.layers):
        if heads := getattr(layer.mixer, "heads", None):
            for position, expected in check.first_seen.get(number, {}).items():
                if (actual := first_seen(position, heads.window, heads.is_chunked)) != expected:
                    raise check.refusal(
                        f"in layer {number}, position {position} attends back to {actual}, but its mask says {expected}"
                    )


def _widened(part: Any) -> Any:
    """The same part of a decoder, with each matrix converted to float32 whenever it is used."""
    if isinstance(part, Weights):
        return Weights(DeferredTensor.of(part.weight, torch.float32), None if part.bias is None else part.bias.float())
    if isinstance(part, Struct):
        return structs.replace(part, **{name: _widened(field) for name, field in structs.asdict(part).items()})
    return type(part)(map(_widened, part)) if type(part) in (list, tuple) else part
