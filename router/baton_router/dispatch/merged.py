"""Reads several dispatched requests as one, for an HTTP request that has several prompts."""

import asyncio
from collections.abc import Sequence

from msgspec.structs import replace

from baton_router.dispatch.interface import DispatchedRequest
from baton_shared.messages import TokenOutput


class MergedRequests:
    """It is read like a `DispatchedRequest`. Choice `c` of request `r` becomes choice `r * num_choices + c`."""

    def __init__(self, requests: Sequence[DispatchedRequest], num_choices: int) -> None:
        self._requests = requests
        self._num_choices = num_choices
        self._reads = {asyncio.create_task(request.outputs()): index for index, request in enumerate(requests)}

    async def outputs(self) -> list[TokenOutput]:
        merged: list[TokenOutput] = []
        while self._reads and not merged:
            done, _ = await asyncio.wait(self._reads, return_when=asyncio.FIRST_COMPLETED)
            for read in done:
                index = self._reads.pop(read)
                if outputs := read.result():
                    merged += [replace(each, choice=index * self._num_choices + each.choice) for each in outputs]
                    self._reads[asyncio.create_task(self._requests[index].outputs())] = index
        return merged

    def stop(self, choice: int) -> None:
        index, own_choice = divmod(choice, self._num_choices)
        self._requests[index].stop(own_choice)

    def close(self) -> None:
        for read in self._reads:
            read.cancel()
        for request in self._requests:
            request.close()
