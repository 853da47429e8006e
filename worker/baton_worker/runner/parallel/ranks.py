"""Tensor parallelism. The worker's own process is rank 0, and each other rank is a child that repeats its steps.

Rank 0 maps the others' pools, so it moves blocks in and out without their help, also while they compute.
"""

import logging
import os
import pickle
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from datetime import timedelta
from itertools import accumulate, pairwise
from typing import Any, NoReturn

import torch
from msgspec import Struct, structs
from torch import distributed

from baton_shared.checkpoint import Checkpoint
from baton_shared.errors import StartupError
from baton_shared.sampling import Sampling
from baton_worker.engine.step import Draw, Pages, Result, SharedPool, Step
from baton_worker.runner.device import hardware
from baton_worker.runner.kv.layout import KVLayout
from baton_worker.runner.kv.store import BlockStore
from baton_worker.runner.loading import load
from baton_worker.runner.loading.startup_check import StartupCheck
from baton_worker.runner.model_runner import ModelRunner
from baton_worker.runner.parallel.sharding import UnshardableError, shard
from baton_worker.settings import WorkerSettings
from baton_worker.transfer.mapped_pool import Mapping, SharedPools

log = logging.getLogger(__name__)

_PATIENCE = timedelta(hours=1)  # ranks load at their own pace, and a step that hangs is the watchdog's affair
_ANY_DRAW = Draw(Sampling(max_tokens=1, temperature=0), 0, 0, (), 0)


class _Briefing(Struct):
    settings: WorkerSettings  # with the rank's own device
    checkpoint: Checkpoint
    check: StartupCheck
    rank: int
    rendezvous: str


class _Channel:
    """Objects between two ranks, over a socket that no other process has."""

    def __init__(self, end: socket.socket) -> None:
        self._file = end.makefile("rwb")

    def send(self, pickled: bytes) -> None:
        self._file.write(pickled)
        self._file.flush()

    def receive(self) -> Any:
        return pickle.load(self._file)


class ParallelRunner:
    """The `Runner` of several ranks. Outside their pools, its blocks are those of a single rank."""

    def __init__(self, own: ModelRunner, channels: list[_Channel], whole: KVLayout, is_shared: bool) -> None:
        assert isinstance(own.shared, SharedPools)
        self.kinds, self.num_pages, self.max_model_len = own.kinds, own.num_pages, own.max_model_len
        self.dtype, self.weights, self.vocab_size = own.dtype, own.weights, own.vocab_size
        self._own, self._channels = own, channels
        layout, device = own.store.layout, own.store.pool.device
        mappings = [*own.shared.mappings, *(Mapping.open(channel.receive(), device) for channel in channels)]
        self.shared: SharedPool | None = SharedPools(mappings, own.shared.order) if is_shared else None
        self._stores = [BlockStore(layout, mapping.pages, own.store.kernel) for mapping in mappings]
        self._pieces = [_pieces(whole, layout, kind, len(mappings)) for kind in range(len(self.kinds))]

    def run(self, step: Step) -> list[Result]:
        spans = [structs.replace(span, draw=span.draw and _ANY_DRAW) for span in step.spans]
        pickled = pickle.dumps(Step(step.copies, spans))
        try:
            for channel in self._channels:
                channel.send(pickled)
            results = self._own.run(step)
            for channel in self._channels:
                channel.receive()
        except Exception:
            log.exception("A step failed")
            _end("The ranks are no longer in step")
        return results

    def block_bytes(self, kind: int) -> int:
        return self._own.block_bytes(kind) * (len(self._stores) if self._pieces[kind] else 1)

    def read_block(self, kind: int, pages: Pages, num_tokens: int) -> bytes:
        if not self._pieces[kind]:
            return self._own.read_block(kind, pages, num_tokens)
        parts = [memoryview(store.read_block(kind, pages, num_tokens)) for store in self._stores]
        return b"".join(part[begin:end] for begin, end in self._pieces[kind] for part in parts)

    def write_block(self, kind: int, pages: Pages, data: bytes | memoryview) -> None:
        view, size = memoryview(data), len(self._stores)
        for rank, store in enumerate(self._stores):
            spans = ((begin * size + rank * (end - begin), end - begin) for begin, end in self._pieces[kind])
            store.write_block(kind, pages, b"".join(view[at : at + length] for at, length in spans) or data)


def _pieces(whole: KVLayout, part: KVLayout, kind: int, size: int) -> list[tuple[int, int]]:
    """Where each layer's keys and its values lie in one rank's block. Empty if every rank has all of the block."""
    pairs = zip(whole.attention, part.attention, strict=True)
    layers = [(theirs.shape, own.shape) for theirs, own in pairs if own.kind == kind and own.writes]
    if whole.state_bytes == part.state_bytes and all(theirs == own for theirs, own in layers):
        return []
    if not layers or any(theirs != (2, own[1] * size, *own[2:]) for theirs, own in layers):
        raise UnshardableError(size, "its plan divides the cache other than by heads")
    halves = (heads * tokens * width * part.dtype.itemsize for _, (_, heads, tokens, width) in layers for _ in "kv")
    return list(pairwise(accumulate(halves, initial=0)))


def load_parallel(settings: WorkerSettings, checkpoint: Checkpoint) -> ParallelRunner:
    """As `load_runner`. The check's oracle is the whole model on the host, so it proves the sharding too."""
    size = settings.tensor_parallel
    if sys.platform != "linux":
        raise StartupError("--tensor-parallel needs Linux.")
    devices = hardware.rank_devices(settings.device, size)
    # The ranks talk over loopback only, unless the operator says otherwise.
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(variable, "lo")
    loaded = load.open_model(structs.replace(settings, device=devices[0]), checkpoint)
    with load.refusing_failures(loaded.model.config), torch.no_grad():
        whole = loaded.trace(settings.block_size)
        check = StartupCheck(loaded.model, whole, loaded.num_positions)
    shard(loaded.model, 0, size)
    is_by_heads = any(name.endswith("k_proj") and style == "colwise" for name, style in loaded.model.tp_plan.items())
    if is_by_heads and (odd := {place.shape[1] for place in whole.attention if place.shape[1] % size}):
        raise UnshardableError(size, f"it has {odd.pop()} key heads")

    with tempfile.TemporaryDirectory(prefix="baton-") as folder:
        briefings = [
            _Briefing(structs.replace(settings, device=device), checkpoint, check, rank, f"file://{folder}/ranks")
            for rank, device in enumerate(devices)
        ]
        channels = [_start_follower(rank) for rank in range(1, size)]
        for channel, briefing in zip(channels, briefings[1:], strict=True):
            channel.send(pickle.dumps(briefing))
        return ParallelRunner(_join(loaded, briefings[0]), channels, whole, settings.transport == "auto")


def _join(loaded: load.Loaded, briefing: _Briefing) -> ModelRunner:
    """From here on, all ranks do the same things in the same order."""
    settings, is_gpu = briefing.settings, loaded.device.type == "cuda"
    distributed.init_process_group(
        "nccl" if is_gpu else "gloo",
        briefing.rendezvous,
        _PATIENCE,
        world_size=settings.tensor_parallel,
        rank=briefing.rank,
        device_id=loaded.device if is_gpu else None,
    )
    with load.refusing_failures(loaded.model.config), torch.no_grad():
        loaded.model.to(loaded.device)
        layout = loaded.trace(settings.block_size)
    briefing.check.move(layout, loaded.device)
    return load.build_runner(loaded, layout, briefing.check, settings)


def _start_follower(rank: int) -> _Channel:
    ours, theirs = socket.socketpair()
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
            stdin=subprocess.PIPE,  # which closes however this process ends
            pass_fds=[theirs.fileno()],
            start_new_session=True,  # so that a signal to the worker's group leaves it its ranks to drain with
        )
    _end_after(process.wait, f"Rank {rank} has ended")
    return _Channel(ours)


def _end_after(wait: Callable[[], object], cause: str | None) -> None:
    def watch() -> None:
        wait()
        _end(cause)

    threading.Thread(target=watch, daemon=True).start()


def _end(cause: str | None) -> NoReturn:
    """The other ranks may be waiting for this one inside a collective, from which nothing returns."""
    if cause:
        log.error("%s, so the worker ends", cause)
    os._exit(1)


def _follow(channel: _Channel) -> None:
    _end_after(lambda: os.read(0, 1), None)
    briefing: _Briefing = channel.receive()
    loaded = load.open_model(briefing.settings, briefing.checkpoint)
    shard(loaded.model, briefing.rank, briefing.settings.tensor_parallel)
    runner = _join(loaded, briefing)
    assert isinstance(runner.shared, SharedPools)
    channel.send(pickle.dumps(runner.shared.mappings[0].handle))
    try:
        while True:
            runner.run(channel.receive())
            channel.send(pickle.dumps(None))
    except EOFError:
        _end(None)


if __name__ == "__main__":
    _follow(_Channel(socket.socket(fileno=int(sys.argv[1]))))
