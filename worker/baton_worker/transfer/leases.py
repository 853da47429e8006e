"""Keeps a finished context phase's blocks from eviction until the generation worker has pulled them.

A lease does nothing but pin blocks. A puller asks for blocks by their content and not by their lease, so a lease that
ends early costs at most a recomputation.
"""

import asyncio
from collections.abc import Callable

from msgspec import Struct

from baton_worker.cache.block_table import BlockTable

# When waiting sequences need the room, a lease may be revoked, but only once it is this old.
GRACE_SECONDS = 1.0


class _Lease(Struct):
    owner: object
    block_tables: list[BlockTable]
    granted: float
    expiry: asyncio.TimerHandle | None = None


class Leases:
    def __init__(self, seconds: float, on_release: Callable[[], None]) -> None:
        self.seconds = seconds
        self._on_release = on_release
        self._leases: dict[str, _Lease] = {}  # By request id, the oldest first.

    def __contains__(self, request_id: str) -> bool:
        return request_id in self._leases

    def __len__(self) -> int:
        return len(self._leases)

    def grant(self, request_id: str, owner: object, block_table: BlockTable) -> None:
        lease = self._leases.setdefault(request_id, _Lease(owner, [], asyncio.get_running_loop().time()))
        lease.block_tables.append(block_table)
        self.renew(request_id)

    def renew(self, request_id: str) -> None:
        if lease := self._leases.get(request_id):
            if lease.expiry:
                lease.expiry.cancel()
            lease.expiry = asyncio.get_running_loop().call_later(self.seconds, self.release, request_id)

    def release(self, request_id: str) -> None:
        if lease := self._leases.pop(request_id, None):
            if lease.expiry:
                lease.expiry.cancel()
            for block_table in lease.block_tables:
                block_table.release()
            self._on_release()

    def release_all(self, owner: object) -> None:
        for request_id in [key for key, lease in self._leases.items() if lease.owner is owner]:
            self.release(request_id)

    def revoke_oldest(self) -> None:
        for request_id, lease in self._leases.items():
            if asyncio.get_running_loop().time() - lease.granted >= GRACE_SECONDS:
                self.release(request_id)
            return
