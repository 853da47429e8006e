"""The command line of the replay."""

import argparse
import gc
import sys
from pathlib import Path
from typing import get_args

import msgspec

from benchmarks.harness.client import BenchmarkError
from benchmarks.simulation.fleet import VirtualFleet
from benchmarks.simulation.policies import Policy
from benchmarks.simulation.trace import read_trace


def main() -> None:
    parser = argparse.ArgumentParser(prog="benchmarks/replay", description="Replay a trace in virtual time.")
    parser.add_argument("trace", type=Path, help="JSON lines in Mooncake's format.")
    parser.add_argument("--context", type=int, default=0, choices=range(1001), metavar="N", help="0 is unsplit.")
    parser.add_argument("--generation", type=int, default=8, choices=range(1, 1001), metavar="N")
    parser.add_argument("--kv-cache-tokens", type=int, default=1_000_000, metavar="N", help="Of each worker.")
    parser.add_argument("--placement", choices=get_args(Policy), default="baton")
    parser.add_argument("--json", action="store_true", help="Print one line of JSON.")
    options = parser.parse_args()
    try:
        arrivals = read_trace(options.trace)
    except BenchmarkError as error:
        sys.exit(f"error: {error}")
    longest = max(arrival.input_length + arrival.output_length for arrival in arrivals)
    if longest > options.kv_cache_tokens:
        sys.exit(f"error: the longest request has {longest} tokens. Raise --kv-cache-tokens.")

    fleet = VirtualFleet(
        {"context": options.context, "generation": options.generation}, options.kv_cache_tokens, options.placement
    )
    gc.set_threshold(100_000)  # The caches hold many objects and little garbage, so frequent collections are wasted.
    try:
        report = fleet.replay(arrivals)
    except BenchmarkError as error:
        sys.exit(f"error: {error}")
    if options.json:
        print(msgspec.json.encode(report).decode())
    else:
        for name, value in msgspec.structs.asdict(report).items():
            print(f"{name:<22}{value:.3f}" if isinstance(value, float) else f"{name:<22}{value}")


main()
