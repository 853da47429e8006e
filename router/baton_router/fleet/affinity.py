"""The router's mirror of the affinity table: which workers hold which prefixes. No I/O."""

from collections import deque
from collections.abc import Iterable, Sequence
from itertools import groupby

# Each worker has a slot, and a set of workers is an integer with their slots' bits set.
# Each entry of `Matches` is a number of blocks, and the set of workers whose match is exactly that long.
# The longest match comes first.
Matches = list[tuple[int, int]]

_EXPECTATION_TICKS = 10


class Affinity:
    def __init__(self) -> None:
        self._holders: dict[bytes, int] = {}
        self._reported: dict[int, set[bytes]] = {}  # The hints that each slot has published.
        self._expected: deque[list[tuple[int, Sequence[bytes]]]] = deque([[]])  # One list for each recent tick.

    def match(self, hints: Sequence[bytes]) -> Matches:
        """A worker's match ends at the last block that it holds. With windowed layers it may lack earlier blocks."""
        matches = []
        seen, num_blocks = 0, len(hints)
        for holders, alike in groupby(map(self._holders.get, reversed(hints))):
            if holders and (new := holders & ~seen):
                matches.append((num_blocks, new))
                seen |= new
            num_blocks -= len(list(alike))
        return matches

    def update(self, slot: int, stored: Iterable[bytes], evicted: Iterable[bytes]) -> None:
        """Take in what a worker reports."""
        reported = self._reported.setdefault(slot, set())
        reported.update(stored := list(stored))
        reported.difference_update(evicted := list(evicted))
        self._set(slot, stored)
        self._clear(slot, evicted)

    def replace(self, slot: int, hints: set[bytes]) -> None:
        reported = self._reported.get(slot, set())
        self.update(slot, hints - reported, reported - hints)

    def expect(self, slot: int, hints: Sequence[bytes]) -> None:
        """Assume that a worker will soon hold these blocks, so that similar prompts in a burst can follow the first."""
        self._set(slot, hints)
        self._expected[-1].append((slot, hints))

    def withdraw(self, slot: int, hints: Sequence[bytes]) -> None:
        """Stop expecting these blocks at a worker. Those that it has published stay."""
        self._clear(slot, set(hints).difference(self._reported.get(slot, ())))

    def tick(self) -> None:
        """Called about once a second, to drop the expectations that no report has confirmed."""
        self._expected.append([])
        if len(self._expected) > _EXPECTATION_TICKS:
            for slot, hints in self._expected.popleft():
                self.withdraw(slot, hints)

    def _set(self, slot: int, hints: Iterable[bytes]) -> None:
        holders, bit = self._holders, 1 << slot
        for hint in hints:
            holders[hint] = holders[hint] | bit if hint in holders else bit

    def _clear(self, slot: int, hints: Iterable[bytes]) -> None:
        holders, others = self._holders, ~(1 << slot)
        for hint in hints:
            if remaining := holders.pop(hint, 0) & others:
                holders[hint] = remaining
