"""Remembers the token ids of text that was seen lately."""

import sys
import threading

_ENTRY_BYTES = 200  # the key's tuple, the value's header and the slot in the dict


class PieceCache:
    """An approximate LRU cache, in which a hit usually costs one look-up and takes no lock.

    It has two dicts, each with half of the budget. When the young one is full, the old one is dropped and the young one
    takes its place. A piece that is found in the old one is copied to the young one.

    Entries are keyed by tenant, so timing cannot reveal what another tenant has sent.
    """

    def __init__(self, max_bytes: int) -> None:
        self._generation_bytes = max_bytes // 2
        self._young: dict[tuple[str, str], bytes] = {}
        self._old: dict[tuple[str, str], bytes] = {}
        self._young_bytes = 0
        self._lock = threading.Lock()

    def get(self, tenant: str, piece: str) -> bytes | None:
        ids = self._young.get((tenant, piece))
        if ids is None and (ids := self._old.get((tenant, piece))) is not None:
            self.put(tenant, piece, ids)
        return ids

    def put(self, tenant: str, piece: str, ids: bytes) -> None:
        size = sys.getsizeof(tenant) + sys.getsizeof(piece) + len(ids) + _ENTRY_BYTES
        if size > self._generation_bytes:
            return
        with self._lock:
            if self._young_bytes + size > self._generation_bytes:
                self._old, self._young, self._young_bytes = self._young, {}, 0
            self._young[tenant, piece] = ids
            self._young_bytes += size
