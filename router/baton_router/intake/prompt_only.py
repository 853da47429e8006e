"""The output of a request for no tokens, which only scores its prompt or puts it in the cache."""

from baton_router.output.request_output import Delta, Finish, RequestOutput


class PromptOnlyOutput(RequestOutput):
    """A worker always draws at least one token for each choice. This drops it."""

    async def deltas(self) -> list[Delta]:
        return [Delta(delta.choice, [], [], Finish("length")) for delta in await super().deltas()]

    @property
    def num_output_tokens(self) -> int:
        return 0

    @property
    def num_reasoning_tokens(self) -> int:
        return 0
