"""From a checkpoint to a checked runner."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from baton_shared.checkpoint import Checkpoint
from baton_shared.errors import StartupError
from baton_worker.cache import capacity
from baton_worker.runner import hardware, weights
from baton_worker.runner.batch import Forward
from baton_worker.runner.check import StartupCheck
from baton_worker.runner.config import UnservableError, describe, servable_config, stable_positions
from baton_worker.runner.fused import fuse
from baton_worker.runner.general import GeneralForward
from baton_worker.runner.layout import Layout
from baton_worker.runner.model_runner import ModelRunner
from baton_worker.runner.store import BlockStore
from baton_worker.runner.trace import trace_layers
from baton_worker.settings import WorkerSettings

log = logging.getLogger(__name__)


def load_runner(settings: WorkerSettings, checkpoint: Checkpoint) -> ModelRunner:
    """Download, load and check the model, and give it a pool. Call this in the thread that will run the steps."""
    config = servable_config(checkpoint)
    num_positions = _num_positions(settings, config)
    device = hardware.choose_device(settings.device)
    dtype = hardware.choose_dtype(settings.dtype, device)
    torch.set_num_threads(settings.threads or max(1, torch.get_num_threads() // settings.device_sharers))

    checkpoint.download_weights()
    files = weights.weight_files(checkpoint.folder)
    log.info("Loading the weights as %s on %s", str(dtype).removeprefix("torch."), device)
    with _refusing_failures(config), torch.no_grad():
        model = weights.load_model(checkpoint, config, dtype).to(device)
        weight_bytes = sum(parameter.nbytes for parameter in model.parameters())
        layout = Layout.plan(*trace_layers(model, num_positions), settings.block_size, dtype)
        kernels = hardware.choose_kernels(device, dtype, (place.shape[-1] for place in layout.attention))
        check = StartupCheck(model, layout, num_positions)
        forward = _choose_forward(model, layout, kernels, check)

    total_bytes, available_bytes = hardware.memory(device)
    num_pages, max_model_len = capacity.fit(
        settings,
        layout.kinds,
        page_bytes=layout.page_bytes,
        max_positions=num_positions,
        total_bytes=total_bytes,
        available_bytes=available_bytes,
        weight_bytes=weight_bytes,
        on_host=device.type != "cuda",
    )
    return ModelRunner(
        forward,
        BlockStore(layout, num_pages, device, kernels.attention),
        kernels,
        weights=weights.fingerprint(files),
        vocab_size=check.vocab_size,
        max_model_len=max_model_len,
    )


def _choose_forward(model: PreTrainedModel, layout: Layout, kernels: hardware.Kernels, check: StartupCheck) -> Forward:
    """The fastest path that passes the check."""
    if fused := fuse(model, kernels.attention):
        try:
            check.verify(fused, kernels.attention)
            return fused
        except UnservableError:
            log.warning("The fused path does not reproduce this model, so it runs on the slower general path")
    general = GeneralForward(model, layout, kernels.linear)
    check.verify(general, kernels.attention)
    return general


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
def _refusing_failures(config: PreTrainedConfig) -> Iterator[None]:
    """A model that does not fit the packed path may fail anywhere in its own code, with any error."""
    try:
        yield
    except StartupError:
        raise
    except (torch.OutOfMemoryError, MemoryError) as error:
        raise StartupError("The model does not fit in memory. Run fewer workers or use a smaller model.") from error
    except Exception as error:
        raise UnservableError(config.model_type, f"it failed the start-up check ({describe(error)})") from error
