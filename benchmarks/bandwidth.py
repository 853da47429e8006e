"""How near one stream on a CPU comes to the limit that memory sets: each step must read the weights that it uses."""

import argparse
import math
import random
import statistics
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from safetensors import safe_open

from baton_shared.checkpoint import Checkpoint
from baton_shared.sampling import Sampling
from baton_worker.engine.step import Draw, Span, Step
from baton_worker.runner.loading.load import load_runner
from baton_worker.settings import WorkerSettings

_NUM_STEPS = 60  # They all fit in one block.
_BYTES_PER_WEIGHT = 2
_PROBE_BYTES = 2**30


def bytes_per_step(checkpoint: Checkpoint) -> float:
    """The weights that one token reads: none of an untied embedding, and of the routed experts only its own."""
    config, total = checkpoint.text_config, 0.0
    num_experts = next(filter(None, map(config.get, ("num_experts", "num_local_experts", "n_routed_experts"))), None)
    for path in checkpoint.folder.glob("*.safetensors"):
        with safe_open(path, "pt") as tensors:
            for name in tensors.offset_keys():
                if "embed_tokens" not in name or config.get("tie_word_embeddings"):
                    share = config["num_experts_per_tok"] / num_experts if ".experts." in name else 1
                    total += share * math.prod(tensors.get_slice(name).get_shape()) * _BYTES_PER_WEIGHT
    return total


def _seconds(action: Callable[[], object]) -> float:
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.bandwidth", description=__doc__)
    parser.add_argument("model", help="A folder or a Hugging Face name, with weights in bfloat16.")
    model = parser.parse_args().model
    checkpoint = Checkpoint.open(model)
    runner = load_runner(WorkerSettings(model=model, device="cpu", kv_cache_tokens=4096), checkpoint)
    ends = np.cumsum([kind.num_pages for kind in runner.kinds])
    tables = np.split(np.arange(ends[-1], dtype=np.int32)[None], ends[:-1], axis=1)
    probe, step_bytes = torch.rand(_PROBE_BYTES // 4), bytes_per_step(checkpoint)

    # A machine's bandwidth drifts, so each step is followed by a plain sum on the same threads.
    rates, limits = [], []
    for position in range(_NUM_STEPS):
        draw = Draw(Sampling(max_tokens=_NUM_STEPS), 0, position + 1, [], 1)
        step = Step([], [Span([random.randrange(runner.vocab_size)], position, tables, draw)])
        rates.append(step_bytes / _seconds(partial(runner.run, step)))
        limits.append(_PROBE_BYTES / _seconds(probe.sum))
    share = statistics.median(rate / limit for rate, limit in zip(rates, limits, strict=True))
    print(
        f"A step reads {step_bytes / 1e9:.2f} GB at {statistics.median(rates) / 1e9:.1f} GB/s. "
        f"A plain sum reads at {statistics.median(limits) / 1e9:.1f} GB/s. The step reaches {share:.0%} of that."
    )


if __name__ == "__main__":
    main()
