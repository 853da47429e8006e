"""Maps a checkpoint's safetensors into transformers' own model, and fingerprints them."""

import os
from pathlib import Path
from typing import Any

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.utils import logging as transformers_logging

from baton_shared.checkpoint import Checkpoint, weight_names
from baton_shared.errors import StartupError
from baton_worker.kernels.cpu.disk import cached_bytes
from baton_worker.runner import transformers_private
from baton_worker.runner.loading.config import QuantizedError, describe
from baton_worker.runner.loading.deferred import DeferredTensor, PlannedTensor, replace_weights
from baton_worker.runner.loading.text_models import TEXT_MODEL_KEYS, model_class

_QUANTIZED_DTYPES = ("F4", "F6", "F8", "I8")


def weight_files(folder: Path) -> list[Path]:
    """The files that transformers will read, each checked to be whole and unquantized."""
    files = [folder / name for name in weight_names(folder)]
    if len(files) == 1 and not files[0].is_file():
        raise StartupError(f"{folder} has no {files[0].name}. Pickled weights can run code, so convert them first.")
    try:
        for path in files:
            with safe_open(path, "pt") as tensors:
                for name in tensors.offset_keys():
                    if (dtype := tensors.get_slice(name).get_dtype()).startswith(_QUANTIZED_DTYPES):
                        raise QuantizedError(dtype)
    except (OSError, SafetensorError) as error:
        raise StartupError(f"The weights in {folder} are damaged ({describe(error)}). Fetch them again.") from error
    return files


def load_model(
    checkpoint: Checkpoint, files: list[Path], config: PreTrainedConfig, dtype: torch.dtype, device: torch.device
) -> PreTrainedModel:
    """The text model with its own eager attention. Its matrices are deferred, so they take no memory yet."""
    transformers_logging.set_verbosity_error()  # its report would list every tensor of the towers left out
    transformers_logging.disable_progress_bar()
    loaded: Any = model_class(config).from_pretrained(
        None,
        state_dict={name: PlannedTensor.of(tensor) for path in files for name, tensor in load_file(path).items()},
        config=config,
        dtype=dtype,
        attn_implementation="eager",
        key_mapping=TEXT_MODEL_KEYS if "text_config" in checkpoint.config else None,
        trust_remote_code=False,
        ignore_mismatched_sizes=True,
        output_loading_info=True,
    )
    model: PreTrainedModel = loaded[0]
    report = loaded[1]
    if unfilled := sorted({*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}):
        raise StartupError(
            f"The weights in {checkpoint.folder} do not match config.json: {unfilled[0]} and {len(unfilled) - 1} more "
            "are missing or of another shape. Use a complete checkpoint of a text-generation model."
        )
    replace_weights(model.requires_grad_(False), lambda tensor: DeferredTensor.of(tensor, device=device))
    return model


def random_model(config: PreTrainedConfig, dtype: torch.dtype, device: torch.device) -> tuple[PreTrainedModel, str]:
    """A model with transformers' initial weights, and its fingerprint.

    The fingerprint is taken from the values, because the same seed gives different values on different devices.
    """
    torch.manual_seed(0)
    with device:
        model = transformers_private.new_model(model_class(config), config, dtype)
    samples = torch.cat([parameter.flatten()[-64:].float() for parameter in model.requires_grad_(False).parameters()])
    return model.eval(), f"random-{xxhash.xxh3_64_hexdigest(samples.cpu().numpy().tobytes())}"


def fingerprint(files: list[Path]) -> str:
    """A hash of every byte of the files. It tells fine-tunes apart, but is no defence against a forged checkpoint."""
    return xxhash.xxh3_64_hexdigest(" ".join(map(_file_hash, files)).encode())


def _file_hash(path: Path) -> str:
    """The file's hash, which is cached on disk until the file changes.

    The cache key includes the inode's change time, so it notices even a rewrite that kept the size and the mtime.
    """
    stat = path.stat()
    version = f"{path.resolve()} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"
    name = xxhash.xxh3_128_hexdigest(os.fsencode(version))
    return str(cached_bytes(f"weight-hashes/{name}", lambda: _hash(path).encode()), "ascii")


def _hash(path: Path) -> str:
    hasher = xxhash.xxh3_128()
    with path.open("rb") as file:
        while chunk := file.read(1 << 22):
            hasher.update(chunk)
    return hasher.hexdigest()
