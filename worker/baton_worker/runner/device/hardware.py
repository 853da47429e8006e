"""Chooses the device and the dtype, and with them the kernels."""

import logging
import os
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext

import torch
from msgspec import Struct
from torch import Tensor, nn

from baton_shared.errors import StartupError
from baton_worker.gpus import is_gpu
from baton_worker.kernels.cpu import attention as cpu_attention
from baton_worker.kernels.cpu import sampling as cpu_sampling
from baton_worker.kernels.cpu.linear import PackedLinear
from baton_worker.kernels.cpu.program import DTYPES
from baton_worker.kernels.cpu.target import has_bfloat16
from baton_worker.kernels.cpu.threads import pinned_threads
from baton_worker.kernels.paged import PagedAttention
from baton_worker.kernels.reference import sampling
from baton_worker.kernels.reference.attention import ReferenceAttention

log = logging.getLogger(__name__)


class Kernels(Struct, frozen=True):
    attention: type[PagedAttention]
    pick: Callable[[Tensor, sampling.Picks], list[int]]
    # Builds a linear layer from a weight and a bias. If it is None, the model keeps torch's linear layers.
    linear: Callable[[Tensor, Tensor | None], nn.Module] | None = None
    around_step: Callable[[], AbstractContextManager[None]] = nullcontext


def choose_device(name: str) -> torch.device:
    """Resolve and test the device. A GPU also becomes this thread's current device, where Triton launches kernels."""
    name = _resolve(name)
    try:
        probe = torch.ones(1, device=name)
        probe.item()
    except Exception as error:  # each backend fails in its own way
        cause = str(error).partition("\n")[0]
        raise StartupError(f"The device {name!r} cannot be used ({cause}). Fix it, or pass --device cpu.") from error
    if probe.is_cuda:
        torch.cuda.set_device(probe.device)
    return probe.device


def rank_devices(name: str, size: int) -> list[str]:
    """The device of each rank: consecutive GPUs that start at `name`, or the same device for all if it is no GPU."""
    first = choose_device(name)
    if first.type != "cuda":
        return [str(first)] * size
    if first.index + size > torch.cuda.device_count():
        raise StartupError(
            f"--tensor-parallel {size} from {first} on takes more than the {torch.cuda.device_count()} GPUs here. "
            "Lower it."
        )
    return [f"cuda:{first.index + rank}" for rank in range(size)]


def _resolve(name: str) -> str:
    """`auto` picks a GPU even if torch cannot see it. The user then gets an error instead of a slow run on the CPU."""
    if name != "auto":
        return name
    return "cuda" if is_gpu(name) or torch.cuda.device_count() else "cpu"


def runs_triton(device: torch.device) -> bool:
    """Whether the worker takes the GPU code paths. Under Triton's interpreter a CPU takes them too, slowly."""
    return device.type == "cuda" or os.environ.get("TRITON_INTERPRET") == "1"


def choose_dtype(name: str, device: torch.device) -> torch.dtype:
    if name != "auto":
        dtype: torch.dtype = getattr(torch, name)
        return dtype
    if device.type == "cpu" and not runs_triton(device):
        return torch.bfloat16 if has_bfloat16() else torch.float32
    if device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False):
        return torch.bfloat16
    return torch.float32


def choose_kernels(device: torch.device, dtype: torch.dtype, head_sizes: Iterable[int]) -> Kernels:
    # Triton is imported only here, because only the CUDA builds of torch install it.
    if runs_triton(device):
        from baton_worker.kernels.cuda.attention import TritonAttention
        from baton_worker.kernels.cuda.sampling import pick

        return Kernels(TritonAttention, pick)
    if device.type != "cpu":
        return Kernels(ReferenceAttention, sampling.pick)
    cpu_sampling.load()
    fits = all(cpu_attention.supports(dtype, head_size) for head_size in head_sizes)
    if not fits:
        log.warning("The tuned attention kernel cannot read this dtype or head size, so attention will be slow")
    attention = cpu_attention.CpuAttention if fits else ReferenceAttention
    return Kernels(attention, cpu_sampling.pick, PackedLinear if dtype in DTYPES else None, pinned_threads)
