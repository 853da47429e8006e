"""The sizes that `baton up` needs in order to assign GPUs to workers. Finding them takes no GPU memory."""

import torch

from baton_shared.checkpoint import Checkpoint
from baton_worker.runner import transformers_private
from baton_worker.runner.loading.config import servable_config
from baton_worker.runner.loading.text_models import model_class


def gpu_bytes() -> list[int]:
    """The memory of each GPU. The list is empty if CUDA cannot be used; the workers then report why."""
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return [torch.cuda.get_device_properties(index).total_memory for index in range(count)]


def weight_bytes(checkpoint: Checkpoint, dtype: str) -> int:
    config = servable_config(checkpoint)
    with torch.device("meta"):
        model = transformers_private.new_model(model_class(config), config, torch.float32)
    lacks_bfloat16 = torch.cuda.is_available() and torch.cuda.get_device_properties(0).major < 8
    return int(model.num_parameters()) * (4 if dtype == "float32" or (dtype == "auto" and lacks_bfloat16) else 2)
