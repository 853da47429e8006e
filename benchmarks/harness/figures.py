"""Turns replies into figures, and rounds of figures into medians and ratios."""

import math
import statistics
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import TypeVar

from msgspec import Struct

from benchmarks.harness.client import Reply

Figures = dict[str, float]
Side = TypeVar("Side")


class Result(Struct, kw_only=True):
    name: str
    headline: str
    rounds: dict[str, list[Figures]]  # by side
    medians: dict[str, Figures]  # by side
    # For each side, the first side's figure divided by this side's. It is the median of the rounds' ratios.
    ratios: dict[str, Figures]

    def __str__(self) -> str:
        lines = [f"{self.name}: {self.headline}"]
        first = next(iter(self.medians))
        for side, medians in self.medians.items():
            each = " ".join(_short(figures[self.headline]) for figures in self.rounds[side])
            ratio = self.ratios.get(side, {}).get(self.headline)
            versus = f"   {first} / {side} = {ratio:.2f}" if ratio else ""
            others = ", ".join(f"{name} {_short(value)}" for name, value in medians.items() if name != self.headline)
            lines += [f"  {side:<10} {_short(medians[self.headline]):>8}   ({each}){versus}", f"  {'':<10} {others}"]
        return "\n".join(lines)


def take_turns(sides: Sequence[Side], round_number: int) -> Iterator[Side]:
    """Each round starts with a different side, so that a drift in the machine's speed favours none."""
    return (sides[(round_number + offset) % len(sides)] for offset in range(len(sides)))


def measure(replies: list[Reply], seconds: float, cpu_seconds: float | None) -> Figures:
    prompt_tokens = sum(reply.prompt_tokens for reply in replies)
    output_tokens = sum(reply.output_tokens for reply in replies)
    figures = {
        "output_tokens_per_s": output_tokens / seconds,
        "prompt_tokens_per_s": prompt_tokens / seconds,
        "first_token_ms": 1e3 * statistics.median(reply.arrivals[0] for reply in replies),
        "prompt_tokens": prompt_tokens,
        "cached_tokens": sum(reply.cached_tokens for reply in replies),
        "output_tokens": output_tokens,
    }
    gaps = sorted(later - earlier for reply in replies for earlier, later in pairwise(reply.arrivals)) or [0.0]
    figures["gap_median_ms"] = 1e3 * statistics.median(gaps)
    figures["gap_p99_ms"] = 1e3 * gaps[math.ceil(0.99 * len(gaps)) - 1]
    if cpu_seconds is not None:
        figures["cpu_ms_per_request"] = 1e3 * cpu_seconds / len(replies)
        figures["cpu_us_per_token"] = 1e6 * cpu_seconds / output_tokens
    return figures


def summarize(name: str, headline: str, rounds: dict[str, list[Figures]]) -> Result:
    first, *others = rounds
    medians = {side: _medians(rounds[side]) for side in rounds}
    ratios = {side: _medians(list(map(_divide, rounds[first], rounds[side]))) for side in others}
    return Result(name=name, headline=headline, rounds=rounds, medians=medians, ratios=ratios)


def _divide(ours: Figures, theirs: Figures) -> Figures:
    return {name: value / theirs[name] for name, value in ours.items() if theirs.get(name)}


def _medians(rounds: list[Figures]) -> Figures:
    names = [name for name in rounds[0] if all(name in figures for figures in rounds)]
    return {name: statistics.median(figures[name] for figures in rounds) for name in names}


def _short(value: float) -> str:
    return f"{value:.3g}" if value < 100 else f"{value:,.0f}"
