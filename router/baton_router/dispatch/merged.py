"""Reads several dispatched requests as one, for an HTTP request that has several prompts."""

import asyncio
from collections.abc import Sequence

from msgspec.structs import replace

from baton_router.dispatch.interface import DispatchedRequest
from baton_shared.wire.messages import TokenOutput


class MergedRequests:
    """It is read like a `DispatchedRequest`. Choice `c` of request `r` becomes choice `r * num_choices + c`."""

    def __init__(self, requests: Sequence[DispatchedRequest], num_choices: int) -> None:
        self._requests = requests
        self._num_choices = num_choices
        self._reads: dict[asyncio.Task[list[TokenOutput]], int] = {}
        # Reads report here when they are done, so that a step's work does not grow with the number of idle requests.
        self._done: asyncio.Queue[asyncio.Task[list[TokenOutput]]] = asyncio.Queue()
        for index in range(len(requests)):
            self._read(index)

    async def outputs(self) -> list[TokenOutput]:
        merged: list[TokenOutput] = []
        while self._reads and not (merged and self._done.empty()):
            read = await self._done.get()
            index = self._reads.pop(read)
            if outputs := read.result():
                merged += [replace(each, choice=index * self._num_choices + each.choice) for each in outputs]
                self._read(index)
        return merged

    def stop(self, choice: int) -> None:
        index, own_choice = divmod(choice, self._num_choices)
        self._requests[index].stop(own_choice)

    def close(self) -> None:
        for read in self._reads:
            read.cancel()
        for request in self._requests:
            request.close()

    def _read(self, index: int) -> None:
        read = asyncio.create_task(self._requests[index].outputs())
        read.add_done_callback(self._done.put_nowait)
        self._reads[read] = index
