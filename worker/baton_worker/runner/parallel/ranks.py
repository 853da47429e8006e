"""Tensor parallelism. The worker's own process is rank 0. Each other rank is a child process that runs the same steps.

Rank 0 maps the pools of the other ranks. It can therefore read and write their blocks without their help, even while
they compute.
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
from baton_worker.runner.loading.deferred import computed, replace_weights
from baton_worker.runner.loading.startup_check import StartupCheck
from baton_worker.runner.loading.trace import trace_layers
from baton_worker.runner.model_runner import ModelRunner
from baton_worker.runner.parallel.sharding import UnshardableError, shard
from baton_worker.settings import WorkerSettings
from baton_worker.transfer.mapped_pool import Mapping, SharedPools

log = logging.getLogger(__name__)

# The timeout is long because ranks may load at very different speeds. A step that hangs is caught by the watchdog.
_COLLECTIVE_TIMEOUT = timedelta(hours=1)
_ANY_DRAW = Draw(Sampling(max_tokens=1, temperature=0), 0, 0, (), 0)


class _RankSetup(Struct):
    """What a rank needs in order to load its shard and to find the other ranks."""

    settings: WorkerSettings  # with the rank's own device
    checkpoint: Checkpoint
    check: StartupCheck
    rank: int
    rendezvous: str


class _Channel:
    """Carries pickled objects between two ranks, over a socket pair that no other process holds."""

    def __init__(self, end: socket.socket) -> None:
        self._file = end.makefile("rwb")

    def send(self, pickled: bytes) -> None:
        self._file.write(pickled)
        self._file.flush()

    def receive(self) -> Any:
        return pickle.load(self._file)


class ParallelRunner:
    """The `Runner` for several ranks. It reads and writes blocks in the same format as a worker with one rank."""

    def __init__(self, own: ModelRunner, channels: list[_Channel], whole: KVLayout, is_shared: bool) -> None:
        assert isinstance(own.shared, SharedPools)
        self.kinds, self.num_pages, self.max_model_len = own.kinds, own.num_pages, own.max_model_len
        self.dtype, self.weights, self.vocab_size = own.dtype, own.weights, own.vocab_size
        self.sampler = own.sampler  # Only rank 0 samples in earnest. The others get `_ANY_DRAW`.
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
            _exit_worker("The ranks are no longer in step")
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
    """The byte ranges of each layer's keys, and of its values, in one rank's part of a block.

    The list is empty if blocks of this kind are not divided, so that every rank holds the whole block.
    """
    pairs = zip(whole.attention, part.attention, strict=True)
    layers = [(theirs.shape, own.shape) for theirs, own in pairs if own.kind == kind and own.writes]
    # `whole` has the states of transformers' own mixers. Those of the kernels have another size, but are never divided.
    has_whole_states = whole.state_bytes == part.state_bytes or not any(layer.module for layer, _ in part.recurrent)
    if has_whole_states and all(theirs == own for theirs, own in layers):
        return []
    if not layers or any(theirs != (2, own[1] * size, *own[2:]) for theirs, own in layers):
        raise UnshardableError(size, "its plan divides the cache other than by heads")
    halves = (heads * tokens * width * part.dtype.itemsize for _, (_, heads, tokens, width) in layers for _ in "kv")
    return list(pairwise(accumulate(halves, initial=0)))


def load_parallel(settings: WorkerSettings, checkpoint: Checkpoint) -> ParallelRunner:
    """Like `load_runner`, for several ranks.

    The start-up check compares with the whole model, which rank 0 runs one matrix at a time. So it also checks the
    sharding.
    """
    size = settings.tensor_parallel
    if sys.platform != "linux":
        raise StartupError("--tensor-parallel needs Linux.")
    devices = hardware.rank_devices(settings.device, size)
    # The ranks talk over loopback only, unless the operator says otherwise.
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(variable, "lo")
    loaded = load.open_model(structs.replace(settings, device=devices[0]), checkpoint)
    with load.refusing_failures(loaded.model.config), torch.no_grad():
        whole = KVLayout.plan(*trace_layers(loaded.model, loaded.num_positions), settings.block_size, loaded.dtype)
        check = StartupCheck(loaded.model, settings.block_size, loaded.num_positions)
    check.move(torch.device("cpu"))  # Unpickling must not put anything on rank 0's device.
    shard(loaded.model, 0, size)
    is_by_heads = any(name.endswith("k_proj") and style == "colwise" for name, style in loaded.model.tp_plan.items())
    if is_by_heads and (odd := {place.shape[1] for place in whole.attention if place.shape[1] % size}):
        raise UnshardableError(size, f"it has {odd.pop()} key heads")

    with tempfile.TemporaryDirectory(prefix="baton-") as folder:
        setups = [
            _RankSetup(structs.replace(settings, device=device), checkpoint, check, rank, f"file://{folder}/ranks")
            for rank, device in enumerate(devices)
        ]
        channels = [_start_follower(rank) for rank in range(1, size)]
        for channel, setup in zip(channels, setups[1:], strict=True):
            channel.send(pickle.dumps(setup))
        return ParallelRunner(_join(loaded, setups[0]), channels, whole, settings.transport == "auto")


def _join(loaded: load.LoadedModel, setup: _RankSetup) -> ModelRunner:
    """Join the process group and build this rank's runner. All ranks must do the same things in the same order here."""
    settings, is_gpu = setup.settings, loaded.device.type == "cuda"
    distributed.init_process_group(
        "nccl" if is_gpu else "gloo",
        setup.rendezvous,
        _COLLECTIVE_TIMEOUT,
        world_size=settings.tensor_parallel,
        rank=setup.rank,
        device_id=loaded.device if is_gpu else None,
    )
    with load.refusing_failures(loaded.model.config), torch.no_grad():
        replace_weights(loaded.model, lambda tensor: computed(tensor).to(loaded.device))
    setup.check.move(loaded.device)
    return load.build_runner(loaded, setup.check, settings)


def _start_follower(rank: int) -> _Channel:
    ours, theirs = socket.socketpair()
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
            stdin=subprocess.PIPE,  # the rank exits when this pipe closes, which it does however we end
            pass_fds=[theirs.fileno()],
            # A signal to the worker's process group must not stop the ranks, because the worker needs them to drain.
            start_new_session=True,
        )
    _exit_after(process.wait, f"Rank {rank} has ended")
    return _Channel(ours)


def _exit_after(wait: Callable[[], object], cause: str | None) -> None:
    def watch() -> None:
        wait()
        _exit_worker(cause)

    threading.Thread(target=watch, daemon=True).start()


def _exit_worker(cause: str | None) -> NoReturn:
    """Exit at once, without cleaning up. Another thread may be in a collective operation that will never return."""
    if cause:
        log.error("%s, so the worker ends", cause)
    os._exit(1)


def _follow(channel: _Channel) -> None:
    _exit_after(lambda: os.read(0, 1), None)
    setup: _RankSetup = channel.receive()
    loaded = load.open_model(setup.settings, setup.checkpoint)
    shard(loaded.model, setup.rank, setup.settings.tensor_parallel)
    runner = _join(loaded, setup)
    assert isinstance(runner.shared, SharedPools)
    channel.send(pickle.dumps(runner.shared.mappings[0].handle))
    try:
        while True:
            runner.run(channel.receive())
            channel.send(pickle.dumps(None))
    except EOFError:
        _exit_worker(None)


if __name__ == "__main__":
    _follow(_Channel(socket.socket(fileno=int(sys.argv[1]))))
