"""Keeps what the sampler has worked out about a sequence or a request from one step to the next."""

from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

from baton_worker.engine.step import Draw

Value = TypeVar("Value")


class Memo(Generic[Value]):
    """One value for each owner, such as a sequence's `token_ids`. Owners are told apart by identity.

    A value lasts for as long as its owner draws in every step, so there are never more values than rows in a step.
    It can always be made again from a draw, which is what happens after a preemption, a hand-off or a failover.
    """

    def __init__(self, owner_of: Callable[[Draw], object], make: Callable[[Draw], Value]) -> None:
        self._owner_of = owner_of
        self._make = make
        # An entry holds on to its owner, so that no other object can get the same id.
        self._entries: dict[int, tuple[object, Value]] = {}

    def __getitem__(self, draw: Draw) -> Value:
        owner = self._owner_of(draw)
        entry = self._entries.get(id(owner))
        if entry is None:
            entry = self._entries[id(owner)] = owner, self._make(draw)
        return entry[1]

    def values(self) -> list[Value]:
        return [value for _, value in self._entries.values()]

    def keep_only(self, draws: Iterable[Draw]) -> None:
        if self._entries:
            for key in self._entries.keys() - map(id, map(self._owner_of, draws)):
                del self._entries[key]
