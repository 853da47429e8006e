"""What the device can do at best, as torch's own operations show it."""

import time
from collections.abc import Callable

import torch


def bytes_per_second(device: torch.device, num_bytes: int) -> float:
    """Of a copy, counting what it reads and what it writes."""
    source, target = torch.ones(2, num_bytes, dtype=torch.uint8, device=device)
    return 2 * num_bytes / _seconds(device, lambda: target.copy_(source))


def operations_per_second(device: torch.device, dtype: torch.dtype, side: int) -> float:
    """Of a product of random matrices, since zeros would be faster."""
    left, right = torch.randn(2, side, side, dtype=dtype, device=device)
    return 2 * side**3 / _seconds(device, lambda: left @ right)


def _seconds(device: torch.device, action: Callable[[], object]) -> float:
    def mean_of(count: int) -> float:
        began = time.perf_counter()
        for _ in range(count):
            action()
        torch.get_device_module(device).synchronize(device)
        return (time.perf_counter() - began) / count

    return min(mean_of(10) for _ in range(3))
