"""Qwen4's residual streams: the gate through which a layer reads them, and the n-gram memory that adds to them."""

from itertools import accumulate

import torch
from msgspec import Struct
from torch import Tensor

from baton_shared.arithmetic import ceil_div
from baton_worker.runner.decoder.interface import Linear, Ops
from baton_worker.runner.decoder.specs import Convolution, Norm
from baton_worker.runner.forward.batch import ForwardBatch
from baton_worker.runner.kv.layout import StateSpec

_STATE_ALIGNMENT = 16  # The CPU kernels need each recurrent state to begin at a whole vector.


class StreamGate(Struct, frozen=True):
    """Mixes the streams into one input, and decides how much of the result goes back to each."""

    norm: Norm
    down: Linear  # It gives the gates' low-rank form and then each stream's injection. The last gate has no injection.
    up: Linear
    rank: int
    num_streams: int

    def __call__(self, ops: Ops) -> Tensor:
        normed = ops.read_streams(self.norm)
        low_rank, injection = ops.project(normed, self.down).tensor_split([self.rank], dim=1)
        gates = ops.project(ops.multiply(low_rank, low_rank, "sigmoid"), self.up)
        return ops.mix_streams(normed, gates, injection, self.num_streams)


class NGramEmbedding(Struct, frozen=True, eq=False, kw_only=True):
    """Looks up hashes of the last 2, 3, ... token ids. Tokens before the start or an end-of-text count as end-of-text.

    Its state is the last token ids, less the end-of-text id, so that a fresh state of zeros is right.
    """

    index: int  # Its state's place among the model's recurrent layers.
    end_of_text_id: int
    multipliers: list[int]  # One for each token of the longest n-gram, the newest first.
    table: Tensor
    offsets: Tensor  # [num_lengths, num_heads]: where each head's rows begin in the table
    sizes: Tensor  # The same shape: how many rows each head has.

    @property
    def width(self) -> int:
        return self.sizes.numel() * self.table.shape[1]

    def state(self) -> StateSpec:
        return StateSpec((ceil_div(len(self.multipliers), _STATE_ALIGNMENT) * _STATE_ALIGNMENT,), torch.int32)

    def __call__(self, batch: ForwardBatch) -> Tensor:
        length = len(self.multipliers)
        recent = batch.token_ids.new_empty(len(batch.token_ids), length)
        for rows, (state,) in batch.recurrent_states(self.index):
            token_ids = torch.cat([state[:, : length - 1], batch.token_ids[rows] - self.end_of_text_id], dim=1)
            state[:, : length - 1] = token_ids[:, 1 - length :]
            recent[rows] = token_ids.unfold(1, length, 1).flip(2)
        recent[:, 1:] *= (recent[:, 1:] != 0).cumprod(dim=1)
        terms = [(recent[:, back] + self.end_of_text_id) * factor for back, factor in enumerate(self.multipliers)]
        hashes = torch.stack(list(accumulate(terms, torch.bitwise_xor))[1:], dim=1)
        return self.table[hashes[..., None] % self.sizes + self.offsets].flatten(1).to(batch.store.layout.dtype)


class NGramMemory(Struct, frozen=True, kw_only=True):
    """Adds what a table knows of the last few tokens to each stream that it matches, and then a convolution of that."""

    embedding: NGramEmbedding
    projection: Linear  # It gives a key for each stream, and then one value.
    query_norm: Norm
    key_norm: Norm
    convolution_norm: Norm
    convolution: Convolution

    def __call__(self, ops: Ops) -> None:
        query = ops.read_streams(self.query_norm)
        embedded = ops.of_batch(self.embedding, self.embedding.width)
        key, value = ops.project(embedded, self.projection).tensor_split([query.shape[1]], dim=1)
        ops.normalize(key, self.key_norm)
        matched = ops.match_streams(query, key, value)
        ops.add_to_streams(matched)
        ops.normalize(matched, self.convolution_norm)
        ops.add_to_streams(ops.convolve(matched, self.convolution))
