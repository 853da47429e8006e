"""KV pools that the same user's other processes on this host can map, and so copy blocks from directly.

A GPU's pool is shared through CUDA IPC, and a CPU's pool through a memory file.
"""

import logging
import mmap
import os
import secrets
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Self

import msgspec
import torch
from msgspec import Struct
from torch import Tensor

from baton_shared.errors import StartupError
from baton_worker.kernels import torch_private
from baton_worker.runner.device.streams import beside_steps, finish
from baton_worker.runner.loading.config import describe

log = logging.getLogger(__name__)

_SEAL_BYTES = 4096
# The operating system supplies a page of memory when it is first used. In a virtual machine, that slows a step by
# several percent. So an idle worker touches this much of its pool in advance.
_SHARE_AHEAD, _MAX_BYTES_AHEAD = 0.1, 2**30


class _File(Struct, tag=True):
    """A memory file. It is in no folder, so it is freed when the last process that uses it ends, even by a crash."""

    link: str
    name: str

    @classmethod
    def create(cls, num_bytes: int) -> tuple[mmap.mmap, Self]:
        name = f"baton-{secrets.token_hex(16)}"
        descriptor = os.memfd_create(name)
        os.ftruncate(descriptor, num_bytes)
        memory = mmap.mmap(descriptor, num_bytes)
        weakref.finalize(memory, os.close, descriptor)
        return memory, cls(f"/proc/{os.getpid()}/fd/{descriptor}", name)

    def is_here(self) -> bool:
        """Whether this process can open the file. On another host or container, the link is missing or wrong."""
        try:
            return Path(self.link).readlink().name == f"memfd:{self.name} (deleted)"
        except OSError:
            return False

    def open(self) -> mmap.mmap:
        with Path(self.link).open("r+b") as file:
            return mmap.mmap(file.fileno(), 0)


class _Allocation(Struct, tag=True):
    gpu: str  # its UUID, since processes may number GPUs differently
    ipc: torch_private.CudaIpcHandle

    @classmethod
    def of(cls, tensor: Tensor) -> Self:
        try:
            return cls(_uuid(tensor.device.index), torch_private.export_cuda_memory(tensor))
        except RuntimeError as error:
            raise StartupError(f"CUDA IPC does not work here ({describe(error)}). Pass --transport tcp.") from error

    def open(self) -> Tensor:
        device = torch.device("cuda", [_uuid(index) for index in range(torch.cuda.device_count())].index(self.gpu))
        return torch_private.import_cuda_memory(self.ipc, device)


def _uuid(index: int) -> str:
    return str(torch.cuda.get_device_properties(index).uuid)


class Handle(Struct):
    memory: _File | _Allocation
    page_bytes: int
    # Random bytes that are also stored after the last page. A peer that reads them there knows that it has mapped the
    # right memory, and that copies from it arrive intact.
    seal: bytes


class Mapping(Struct):
    pages: Tensor  # [num_pages, page_bytes]
    handle: Handle

    @classmethod
    def allocate(cls, num_pages: int, page_bytes: int, device: torch.device) -> Self:
        memory: _File | _Allocation
        num_bytes, seal = num_pages * page_bytes + _SEAL_BYTES, secrets.token_bytes(_SEAL_BYTES)
        if device.type == "cuda":
            whole = torch.empty(num_bytes, dtype=torch.uint8, device=device)
            memory = _Allocation.of(whole)
        else:
            buffer, memory = _File.create(num_bytes)
            whole = torch.frombuffer(buffer, dtype=torch.uint8)
        whole[-_SEAL_BYTES:] = torch.frombuffer(bytearray(seal), dtype=torch.uint8)
        finish(device)
        return cls(whole[:-_SEAL_BYTES].view(-1, page_bytes), Handle(memory, page_bytes, seal))

    @classmethod
    def open(cls, handle: Handle, reader: torch.device) -> Self:
        with beside_steps(reader):
            memory = handle.memory.open()
        whole = memory if isinstance(memory, Tensor) else torch.frombuffer(memory, dtype=torch.uint8)
        with beside_steps(reader, whole.device):
            if whole[-_SEAL_BYTES:].to(reader, copy=True).cpu().numpy().tobytes() != handle.seal:
                raise ValueError("what is copied out of it arrives altered")
        return cls(whole[:-_SEAL_BYTES].view(-1, handle.page_bytes), handle)


class _PoolDescription(Struct):
    order: str
    epochs: _File
    handles: list[Handle]


class SharedPools:
    """A worker's `SharedPool`, which has one mapping for each rank.

    Pages are copied without conversion. Two workers can therefore use each other's pools only if they have the same
    number of ranks and the same `order` of the elements within a page.
    """

    def __init__(self, mappings: Sequence[Mapping], order: str) -> None:
        self.mappings, self.order = mappings, order
        memory, file = _File.create(8 * len(mappings[0].pages))
        self.epochs = memoryview(memory).cast("Q")
        self.introduction = msgspec.msgpack.encode(_PoolDescription(order, file, [each.handle for each in mappings]))
        self._num_touched = 0

    def touch_ahead(self, num_used: int) -> bool:
        pages, page = self.mappings[0].pages, max(self._num_touched, num_used)
        num_ahead = min(len(pages) * _SHARE_AHEAD, _MAX_BYTES_AHEAD / pages.shape[1])
        if pages.is_cuda or page >= min(len(pages), num_used + num_ahead):
            return False
        for mapping in self.mappings:
            # This must only read, because a step may start to use the page at the same time.
            mapping.pages[page, :: mmap.PAGESIZE].max()
        self._num_touched = page + 1
        return True

    def open(self, introduction: bytes) -> "_PeerPools | None":
        peer = msgspec.msgpack.decode(introduction, type=_PoolDescription)
        is_alike = [handle.page_bytes for handle in peer.handles] == [own.handle.page_bytes for own in self.mappings]
        if not (is_alike and peer.order == self.order and peer.epochs.is_here()):
            return None
        try:
            pairs = [
                (Mapping.open(handle, own.pages.device).pages, own.pages)
                for handle, own in zip(peer.handles, self.mappings, strict=True)
            ]
            return _PeerPools(memoryview(peer.epochs.open()).cast("Q"), pairs)
        except (OSError, RuntimeError, ValueError) as error:
            log.warning("The pool of a worker on this host cannot be mapped, so its blocks come over TCP: %s", error)
            return None


class _PeerPools(Struct):
    epochs: memoryview
    pairs: list[tuple[Tensor, Tensor]]  # for each rank: the peer's pool, and our own

    def copy(self, pages: Sequence[tuple[int, int]]) -> None:
        with beside_steps(*(pool.device for pair in self.pairs for pool in reversed(pair))):
            for theirs, ours in self.pairs:
                for source, target in pages:
                    ours[target].copy_(theirs[source], non_blocking=True)
