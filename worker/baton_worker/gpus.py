"""Whether this host shows a GPU, told without importing torch, which may be a build that cannot see one."""

import os
from pathlib import Path


def is_gpu(device: str, devices: Path = Path("/dev")) -> bool:
    """Whether a `--device` stands for a GPU."""
    if device != "auto":
        return device.startswith("cuda")
    return os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1") and any(devices.glob("nvidia[0-9]*"))
