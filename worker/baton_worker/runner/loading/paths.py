"""Chooses a model's forward path: Baton's own decoder where that can read the model, and otherwise the general path."""

import logging
from collections.abc import Sequence

import torch
from msgspec import Struct, structs
from transformers import PreTrainedModel

from baton_shared.errors import StartupError
from baton_worker.kernels.cpu.attention import CpuAttention
from baton_worker.kernels.cpu.linear import prefers_onednn
from baton_worker.kernels.cpu.program import DTYPES
from baton_worker.kernels.reference.attention import ReferenceAttention
from baton_worker.runner.backends.cpu import CpuBackend
from baton_worker.runner.backends.reference import TorchBackend
from baton_worker.runner.decoder.families import FAMILIES
from baton_worker.runner.decoder.interface import Backend, NotFusableError
from baton_worker.runner.decoder.read import family_of, read_decoder
from baton_worker.runner.device import hardware
from baton_worker.runner.forward.batch import Forward
from baton_worker.runner.forward.fused_parts import fuse_feed_forwards, fuse_mixers
from baton_worker.runner.forward.general import GeneralForward
from baton_worker.runner.kv.layout import AttentionLayer, KVLayout, RecurrentLayer
from baton_worker.runner.loading.config import UnservableError
from baton_worker.runner.loading.decoder_check import verify_decoder
from baton_worker.runner.loading.deferred import compute_weights
from baton_worker.runner.loading.startup_check import StartupCheck
from baton_worker.runner.loading.trace import trace_layers

log = logging.getLogger(__name__)


class ForwardPath(Struct, frozen=True):
    """A forward pass that has passed the start-up check, and the cache and the kernels that it works with."""

    forward: Forward
    layout: KVLayout
    kernels: hardware.Kernels


class PathChooser(Struct, frozen=True, kw_only=True):
    model: PreTrainedModel  # It is on its device. Afterwards it belongs to the chosen path.
    check: StartupCheck
    device: torch.device
    dtype: torch.dtype
    num_positions: int
    block_size: int
    is_sharded: bool

    def choose(self) -> ForwardPath:
        name = "fused GPU" if hardware.runs_triton(self.device) else "fused CPU"
        family = FAMILIES.get(self.model.config.model_type)
        has_general_path = family is None or family.has_general_path
        other_name, other = ("general", self._general) if has_general_path else ("plain torch", self._plain)
        try:
            path = self._fused()
        except NotFusableError as error:
            level = logging.INFO if has_general_path else logging.WARNING
            log.log(level, "Using the %s forward path, because %s", other_name, error)
        except UnservableError:
            log.warning(
                "Using the %s forward path, which is slower, because the %s path failed its check", other_name, name
            )
        else:
            log.info("Using the %s forward path", name)
            del self.model.model.layers  # The decoder has what it needs of them, and the pool can use their memory.
            return path
        return other()

    def _fused(self) -> ForwardPath:
        family = family_of(self.model)
        if self.is_sharded and not (family.can_shard and hardware.runs_triton(self.device)):
            raise NotFusableError("tensor parallelism has no fused path for this model on this device")
        if family.has_general_path and self._prefers_onednn():
            raise NotFusableError("oneDNN multiplies bfloat16 faster on this processor")
        decoder = read_decoder(self.model, backend := self._backend(is_sharded=self.is_sharded), self.num_positions)
        path = self._path(backend.compile(decoder), *decoder.cached_layers())
        if isinstance(backend, CpuBackend) and path.kernels.attention is not CpuAttention:
            raise NotFusableError("the CPU attention kernel does not support this head size")
        verify_decoder(self.check, decoder, backend)
        return self._verified(path)

    def _plain(self) -> ForwardPath:
        """The decoder on plain torch, for a model whose own layers cannot run over Baton's cache."""
        model_type = self.model.config.model_type
        if self.is_sharded:
            raise StartupError(f"A {model_type} model cannot be divided among ranks. Leave out --tensor-parallel.")
        compute_weights(self.model)
        backend = TorchBackend(self.dtype)
        try:
            decoder = read_decoder(self.model, backend, self.num_positions)
        except NotFusableError as error:
            raise UnservableError(model_type, str(error)) from error
        forward, layout, kernels = structs.astuple(self._path(backend.compile(decoder), *decoder.cached_layers()))
        if kernels.attention is CpuAttention:  # Plain torch cannot read its order of elements.
            kernels = structs.replace(kernels, attention=ReferenceAttention)
        verify_decoder(self.check, decoder, backend)
        path = self._verified(ForwardPath(forward, layout, kernels))
        del self.model.model.layers
        return path

    def _general(self) -> ForwardPath:
        """Baton's kernels do not exchange results between ranks, so a model keeps those modules that are sharded."""
        attention, recurrent = trace_layers(self.model, self.num_positions)
        try:
            backend = self._backend(is_sharded=False)
        except NotFusableError:
            pass
        else:
            recurrent = fuse_mixers(self.model, recurrent, backend)
            if not self.is_sharded:
                is_cpu = isinstance(backend, CpuBackend)
                fuse_feed_forwards(self.model, backend, with_mlps=is_cpu and not self._prefers_onednn())
        layout = KVLayout.plan(attention, recurrent, self.block_size, self.dtype)
        kernels = self._kernels(layout)
        compute_weights(self.model)
        forward = GeneralForward(self.model, layout, None if self.is_sharded else kernels.linear)
        return self._verified(ForwardPath(forward, layout, kernels))

    def _backend(self, *, is_sharded: bool) -> Backend:
        if hardware.runs_triton(self.device):
            from baton_worker.runner.backends.gpu import GpuBackend  # This imports Triton, which a CPU host may lack.

            return GpuBackend(self.dtype, self.num_positions, is_sharded=is_sharded)
        if self.device.type != "cpu" or self.dtype not in DTYPES:
            raise NotFusableError("the CPU kernels do not support this device or dtype")
        return CpuBackend(self.dtype)

    def _prefers_onednn(self) -> bool:
        return self.device.type == "cpu" and not hardware.runs_triton(self.device) and prefers_onednn(self.dtype)

    def _path(
        self, forward: Forward, attention: Sequence[AttentionLayer], recurrent: Sequence[RecurrentLayer]
    ) -> ForwardPath:
        layout = KVLayout.plan(attention, recurrent, self.block_size, self.dtype)
        return ForwardPath(forward, layout, self._kernels(layout))

    def _kernels(self, layout: KVLayout) -> hardware.Kernels:
        return hardware.choose_kernels(self.device, self.dtype, (place.shape[-1] for place in layout.attention))

    def _verified(self, path: ForwardPath) -> ForwardPath:
        if hardware.runs_triton(self.device):
            from baton_worker.runner.loading import kernel_check  # This imports Triton too.

            kernel_check.verify(self.check, path.forward, path.layout, self.device)
        else:
            self.check.verify(path.forward, path.layout, path.kernels.attention)
        return path
