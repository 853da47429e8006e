"""Measures the device's peak rates with torch's own operations."""

import time
from collections.abc import Callable

import torch


def bytes_per_second(device: torch.device, num_bytes: int) -> float:
    """The bandwidth of a copy, counting both the bytes read and the bytes written."""
    source, target = torch.ones(2, num_bytes, dtype=torch.uint8, device=device)
    return 2 * num_bytes / _seconds(device, lambda: target.copy_(source))


def operations_per_second(device: torch.device, dtype: torch.dtype, side: int) -> float:
    """The rate of a matrix product. The matrices are random, since zeros would be multiplied faster."""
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
