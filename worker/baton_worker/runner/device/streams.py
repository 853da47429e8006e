"""Orders work on CUDA streams. Other devices compute synchronously, so there these functions do nothing."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache

import torch


def finish(device: torch.device) -> None:
    """Wait until the device has finished the work that this thread gave it."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


@contextmanager
def beside_steps(*devices: torch.device) -> Iterator[None]:
    """Run the enclosed work on side streams, so that it neither waits for the running step nor delays it.

    The work has finished when the block exits. Pass this worker's own device first.
    """
    gpus = [device for device in dict.fromkeys(devices) if device.type == "cuda"]
    if gpus:
        torch.cuda.set_device(gpus[0])  # otherwise this thread would allocate on the host's first GPU
    with ExitStack() as stack:
        for stream in map(_side_stream, gpus):
            stack.enter_context(torch.cuda.stream(stream))
            stack.callback(stream.synchronize)
        yield


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
