"""Orders work on GPUs. On any other device an operation has ended when it returns, and these do nothing."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache

import torch


def finish(device: torch.device) -> None:
    """Wait for what this thread has given the device."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


@contextmanager
def beside_steps(*devices: torch.device) -> Iterator[None]:
    """Work that neither waits for the running step nor holds it up, and has ended on leaving. Name ours first."""
    gpus = [device for device in dict.fromkeys(devices) if device.type == "cuda"]
    if gpus:
        torch.cuda.set_device(gpus[0])  # or this thread would take memory on the host's first GPU
    with ExitStack() as stack:
        for stream in map(_side_stream, gpus):
            stack.enter_context(torch.cuda.stream(stream))
            stack.callback(stream.synchronize)
        yield


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
