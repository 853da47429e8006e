"""Loads a checkpoint, checks that Baton computes it correctly, and builds the runner for it."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from msgspec import Struct, structs
from transformers import PreTrainedConfig, PreTrainedModel

from baton_shared.checkpoint import Checkpoint
from baton_shared.errors import StartupError
from baton_worker.cache import capacity
from baton_worker.runner.device import hardware
from baton_worker.runner.device.cores import count_cores
from baton_worker.runner.device.heap import settle_heap
from baton_worker.runner.device.memory import Memory, largest_step, memory_of_gpu, memory_of_host
from baton_worker.runner.forward.cuda_graphs import with_graphs
from baton_worker.runner.kv.layout import KVLayout
from baton_worker.runner.kv.store import BlockStore
from baton_worker.runner.loading import weights
from baton_worker.runner.loading.config import UnservableError, describe, servable_config, stable_positions
from baton_worker.runner.loading.deferred import compute_weights
from baton_worker.runner.loading.paths import PathChooser
from baton_worker.runner.loading.startup_check import StartupCheck
from baton_worker.runner.model_runner import ModelRunner
from baton_worker.settings import WorkerSettings
from baton_worker.transfer.mapped_pool import Mapping, SharedPools

log = logging.getLogger(__name__)


class LoadedModel(Struct):
    """The model as transformers loaded it. With tensor parallelism, it is not yet sharded."""

    model: PreTrainedModel
    weights: str  # the fingerprint of the weights
    device: torch.device
    dtype: torch.dtype
    num_positions: int


def load_runner(settings: WorkerSettings, checkpoint: Checkpoint) -> ModelRunner:
    """Download, load and check the model, and give it a pool. Call this in the thread that will run the steps."""
    loaded = open_model(settings, checkpoint)
    with refusing_failures(loaded.model.config), torch.no_grad():
        check = StartupCheck(loaded.model, settings.block_size, loaded.num_positions)
    runner = build_runner(loaded, check, settings)
    del loaded, check
    settle_heap()
    return runner


def open_model(settings: WorkerSettings, checkpoint: Checkpoint) -> LoadedModel:
    config = servable_config(checkpoint)
    num_positions = _num_positions(settings, config)
    device = hardware.choose_device(settings.device)
    dtype = hardware.choose_dtype(settings.dtype, device)
    num_sharers = settings.device_sharers * settings.tensor_parallel
    torch.set_num_threads(settings.threads or max(1, count_cores() // num_sharers))

    if settings.random_weights:
        log.warning("The weights are random, so the answers are noise")
        home = device if settings.tensor_parallel == 1 else torch.device("cpu")
        with refusing_failures(config):
            return LoadedModel(*weights.random_model(config, dtype, home), device, dtype, num_positions)
    checkpoint.download_weights()
    files = weights.weight_files(checkpoint.folder)
    log.info("Loading the weights as %s on %s", str(dtype).removeprefix("torch."), device)
    with refusing_failures(config):
        model = weights.load_model(checkpoint, files, config, dtype, device)
        # The CPU's backend packs each matrix straight from its file, and a rank takes only its part of each.
        if settings.tensor_parallel == 1 and (device.type != "cpu" or hardware.runs_triton(device)):
            compute_weights(model)
    return LoadedModel(model, weights.fingerprint(files), device, dtype, num_positions)


def build_runner(loaded: LoadedModel, check: StartupCheck, settings: WorkerSettings) -> ModelRunner:
    """Choose and check a forward path for a model that is already on its device, and allocate its pool."""
    device = loaded.device
    weight_bytes = sum(parameter.nbytes for parameter in loaded.model.parameters())
    chooser = PathChooser(
        model=loaded.model,
        check=check,
        device=device,
        dtype=loaded.dtype,
        num_positions=loaded.num_positions,
        block_size=settings.block_size,
        is_sharded=settings.tensor_parallel > 1,
    )
    with refusing_failures(loaded.model.config), torch.no_grad():
        forward, layout, kernels = structs.astuple(chooser.choose())
        make_runner = partial(ModelRunner, kernels=kernels, weights=loaded.weights, vocab_size=check.vocab_size)
        if device.type == "cuda":
            num_pages = max(kind.num_pages for kind in layout.kinds)
            trial = make_runner(
                forward, BlockStore.allocate(layout, num_pages, device, kernels.attention), max_model_len=0
            )
            step = largest_step(layout.kinds, settings.step_budget, settings.max_running, loaded.num_positions)
            memory = memory_of_gpu(device, partial(trial.run, step))
        else:
            memory = memory_of_host(weight_bytes, settings.tensor_parallel)
        num_pages, max_model_len = _size_pool(settings, layout, loaded, memory)
        store, shared = _make_pool(settings, layout, num_pages, device, kernels)
        if hardware.runs_triton(device):
            forward = with_graphs(forward, store, min(settings.max_running, settings.step_budget), max_model_len)
    return make_runner(forward, store, max_model_len=max_model_len, shared=shared)


def _size_pool(settings: WorkerSettings, layout: KVLayout, loaded: LoadedModel, memory: Memory) -> tuple[int, int]:
    """The number of pages in the pool and the longest sequence to accept. All ranks agree on both."""
    num_pages, max_model_len = capacity.fit(
        settings,
        layout.kinds,
        page_bytes=layout.page_bytes,
        max_positions=loaded.num_positions,
        total_bytes=memory.total,
        available_bytes=memory.available,
        weight_bytes=memory.own,
        on_host=loaded.device.type != "cuda",
    )
    if settings.tensor_parallel > 1:
        least = torch.tensor([num_pages, max_model_len], device=loaded.device)
        torch.distributed.all_reduce(least, torch.distributed.ReduceOp.MIN)
        num_pages, max_model_len = least.tolist()
    return num_pages, max_model_len


def _make_pool(
    settings: WorkerSettings, layout: KVLayout, num_pages: int, device: torch.device, kernels: hardware.Kernels
) -> tuple[BlockStore, SharedPools | None]:
    can_share = sys.platform == "linux" and device.type in ("cpu", "cuda")
    if not can_share or (settings.transport == "tcp" and settings.tensor_parallel == 1):
        return BlockStore.allocate(layout, num_pages, device, kernels.attention), None
    mapping = Mapping.allocate(num_pages, layout.page_bytes, device)
    shared = SharedPools([mapping], order=f"{kernels.attention.__name__} on {device.type}")
    return BlockStore(layout, mapping.pages, kernels.attention), shared


def _num_positions(settings: WorkerSettings, config: PreTrainedConfig) -> int:
    stated, stable = getattr(config, "max_position_embeddings", None), stable_positions(config)
    if stated and stable and stable < stated:
        cause = f"Past {stable} tokens this model changes the rotary embedding of every token, which voids its cache"
        if settings.max_model_len is None:
            log.warning("%s, so that is the most that --max-model-len can be", cause)
        elif settings.max_model_len > stable:
            raise StartupError(f"{cause}. Lower --max-model-len to {stable}.")
    return stable or capacity.UNLIMITED_POSITIONS


@contextmanager
def refusing_failures(config: PreTrainedConfig) -> Iterator[None]:
    """Turn any error into a `StartupError`.

    A model that cannot run on a packed batch may fail anywhere in its own code, and with any type of error.
    """
    try:
        yield
    except StartupError:
        raise
    except (torch.OutOfMemoryError, MemoryError) as error:
        raise StartupError("The model does not fit in memory. Run fewer workers or use a smaller model.") from error
    except Exception as error:
        raise UnservableError(config.model_type, f"it failed the start-up check ({describe(error)})") from error
