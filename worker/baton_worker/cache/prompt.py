"""A request's prompt, which is kept once however many choices continue it."""

from array import array
from collections.abc import Iterator, Sequence
from typing import overload

from baton_shared.block_keys import Chain
from baton_shared.sampling import Logprobs


class Prompt:
    def __init__(self, root: bytes, token_bytes: bytes, block_size: int) -> None:
        self.token_ids = array("I", token_bytes)
        self.chain = Chain(root, self.token_ids, block_size)
        self.scores: list[Logprobs] = []  # The logprobs of its tokens after the first, as far as they are computed.


class TokenIds(Sequence[int]):
    """A shared prompt, followed by one choice's output. A slice of it is an array."""

    def __init__(self, prompt: "array[int]", output: list[int]) -> None:
        self._prompt = prompt
        self.output = array("I", output)

    def __len__(self) -> int:
        return len(self._prompt) + len(self.output)

    def __iter__(self) -> Iterator[int]:
        yield from self._prompt
        yield from self.output

    @overload
    def __getitem__(self, index: int) -> int: ...

    @overload
    def __getitem__(self, index: slice) -> "array[int]": ...

    def __getitem__(self, index: int | slice) -> "int | array[int]":
        border = len(self._prompt)
        length = border + len(self.output)
        if not isinstance(index, slice):
            position = range(length)[index]
            return self._prompt[position] if position < border else self.output[position - border]
        start, stop, stride = index.indices(length)
        if stride != 1:
            return self[:][index]
        if border <= start <= stop:
            return self.output[start - border : stop - border]
        return self._prompt[start:stop] + self.output[max(0, start - border) : max(0, stop - border)]
