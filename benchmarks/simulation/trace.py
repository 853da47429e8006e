"""Reads a trace in Mooncake's format."""

from array import array
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from benchmarks.harness.client import BenchmarkError

TOKENS_PER_ID = 512


class Arrival(Struct):
    timestamp: Annotated[float, Meta(ge=0)]  # in milliseconds
    input_length: Annotated[int, Meta(ge=1)]
    output_length: Annotated[int, Meta(ge=1)]
    hash_ids: list[int]  # equal leading ids mean a shared prefix

    def __post_init__(self) -> None:
        if len(self.hash_ids) * TOKENS_PER_ID < self.input_length:
            raise ValueError(f"hash_ids must have an id for every {TOKENS_PER_ID} tokens of input_length")

    def prompt(self, token_of: dict[int, int]) -> "array[int]":
        """Each id stands for one token, repeated. `token_of` numbers the ids from 1, as they are met."""
        prompt = array("I")
        for hash_id in self.hash_ids:
            prompt += array("I", [token_of.setdefault(hash_id, len(token_of) + 1)]) * TOKENS_PER_ID
        return prompt[: self.input_length]


def read_trace(path: Path) -> list[Arrival]:
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except (OSError, UnicodeError) as error:
        raise BenchmarkError(f"{path} is not readable as UTF-8 text: {error}") from error
    arrivals = []
    for number, line in enumerate(lines, 1):
        try:
            arrivals += [msgspec.json.decode(line, type=Arrival)] if line.strip() else []
        except msgspec.DecodeError as error:
            raise BenchmarkError(f"{path}, line {number}: {error}") from error
    if not arrivals:
        raise BenchmarkError(f"{path} has no requests.")
    return sorted(arrivals, key=lambda arrival: arrival.timestamp)
