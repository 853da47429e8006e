"""The indexers, which select the tokens that an attention layer reads."""

from msgspec import Struct
from torch import Tensor

from baton_worker.runner.decoder.interface import Linear, Ops
from baton_worker.runner.decoder.specs import Convolution, Index


class TokenIndexer(Struct, frozen=True):
    """DeepSeek's, which selects single tokens. Its query comes from the low-rank form of the attention's query."""

    projection: Linear  # It gives the key, and then each head's weight.
    query_up: Linear
    index: Index

    def __call__(self, ops: Ops, source: Tensor, low_rank_query: Tensor) -> None:
        key, weights = ops.project(source, self.projection).tensor_split([self.index.head_size], dim=1)
        ops.select(ops.project(low_rank_query, self.query_up), key, weights, self.index)


class GroupIndexer(Struct, frozen=True):
    """Selects groups of tokens: MiniMax's by their best key, and Qwen4's by the mean of their keys.

    For the mean, every token caches that of the keys which end with its own. That is a convolution, so the keys of an
    unfinished group wait in a recurrent state, and nothing in the cache depends on a later token.
    """

    projection: Linear  # It gives the query and then the key.
    mean: Convolution | None
    index: Index

    def __call__(self, ops: Ops, source: Tensor) -> None:
        query, key = ops.project(source, self.projection).tensor_split([-self.index.head_size], dim=1)
        ops.select(query, ops.convolve(key, self.mean) if self.mean else key, None, self.index)
