"""Plays heavy requests at their limits and at a tenth of them, beside an innocent tenant's stream."""

import argparse
import asyncio
import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from itertools import groupby
from pathlib import Path

from huggingface_hub.utils.tqdm import disable_progress_bars

from baton_shared.checkpoint import Checkpoint
from baton_shared.wire.network import allow_many_connections
from benchmarks.harness.client import BenchmarkError
from benchmarks.harness.stand_in import write_stand_in
from benchmarks.neighbours import fleets
from benchmarks.neighbours.measure import heavy_process, measure
from benchmarks.neighbours.scenarios import SCENARIOS

# So small a model that a step's time is mostly the sampler's.
_CONFIG = {
    "max_position_embeddings": fleets.CONTEXT_TOKENS,
    "vocab_size": fleets.VOCAB_SIZE,
    "num_hidden_layers": 1,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "head_dim": 64,
}
_ROW = "{:19} {:>20} {:>8} {:>11} {:>11} {:>8} {:>9}  {}"


async def play_all(options: argparse.Namespace, model: str, heavy: ProcessPoolExecutor) -> None:
    print(_ROW.format("scenario", "size", "seconds", "router MiB", "worker MiB", "step ms", "pause ms", "outcome"))
    for shape, group in groupby(options.scenarios or SCENARIOS, lambda name: SCENARIOS[name].shape):
        async with fleets.running(model, shape, options.context, options.log) as fleet:
            for name in group:
                scenario = SCENARIOS[name]
                for size in (scenario.full_size // 10, scenario.full_size):
                    try:
                        got = await measure(name, size, fleet, heavy)
                    except BenchmarkError as error:
                        raise BenchmarkError(f"An innocent tenant failed beside {name} of {size:,}: {error}") from error
                    memory = f"{got.router_mib:.0f}", f"{got.worker_mib:.0f}"
                    times = f"{got.step_ms:.1f}", f"{got.pause_ms:.1f}"
                    row = name, f"{size:,} {scenario.unit}", f"{got.seconds:.2f}", *memory, *times, got.outcome
                    print(_ROW.format(*row), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.neighbours", description=__doc__)
    parser.add_argument("scenarios", nargs="*", help=f"By default all: {', '.join(SCENARIOS)}.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="Only its tokenizer is used.")
    parser.add_argument("--context", type=int, default=0, metavar="N", help="How many context workers to run.")
    parser.add_argument("--log", type=argparse.FileType("w"), default=os.devnull, help="A file for the fleet's log.")
    options = parser.parse_args()
    if unknown := [name for name in options.scenarios if name not in SCENARIOS]:
        parser.error(f"There is no scenario {unknown[0]}. Choose from: {', '.join(SCENARIOS)}.")
    allow_many_connections()
    disable_progress_bars()
    with heavy_process() as heavy, tempfile.TemporaryDirectory() as folder:
        model = write_stand_in(Checkpoint.open(options.model), Path(folder), **_CONFIG)
        try:
            asyncio.run(play_all(options, model, heavy))
        except BenchmarkError as error:
            sys.exit(str(error))


if __name__ == "__main__":
    main()
