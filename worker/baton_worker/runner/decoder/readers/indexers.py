"""Reads transformers' indexers."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from baton_worker.runner.decoder.families import Family
from baton_worker.runner.decoder.indexers import GroupIndexer, TokenIndexer
from baton_worker.runner.decoder.interface import Backend, NotFusableError
from baton_worker.runner.decoder.readers.modules import pairs_to_halves, read_norm, weights_of
from baton_worker.runner.decoder.specs import Convolution, Index, Norm, OfPositions


class IndexerReader:
    """Reads a model's indexers in order. The iterators number the model's attention layers and its recurrent layers."""

    def __init__(
        self, family: Family, backend: Backend, indexes: Iterator[int], recurrent_indexes: Iterator[int]
    ) -> None:
        self._family = family
        self._backend = backend
        self._indexes = indexes
        self._recurrent_indexes = recurrent_indexes
        self._key_rotary: OfPositions | None = None

    def of_tokens(self, module: Any, rotary: OfPositions) -> TokenIndexer:
        """transformers also multiplies all scores by a positive constant, which does not change their order."""
        order = torch.arange(module.head_dim)
        if self._family.index_turns_pairs:
            order[: module.qk_rope_head_dim] = pairs_to_halves(module.qk_rope_head_dim)
        norm = weights_of(module.k_norm, order)
        assert norm.bias is not None
        index = Index(
            index=next(self._indexes),
            head_size=module.head_dim,
            budget=module.index_topk,
            key_norm=Norm(norm.weight.float(), module.k_norm.eps),
            key_bias=norm.bias.float(),
            query_rotary=rotary,
            key_rotary=rotary,
        )
        query_outputs = torch.arange(len(module.wq_b.weight)).view(module.n_heads, -1)[:, order]
        return TokenIndexer(
            self._backend.linear(weights_of(module.wk, order), weights_of(module.weights_proj)),
            self._backend.linear(weights_of(module.wq_b, query_outputs)),
            index,
        )

    def of_groups(self, module: Any, rotary: OfPositions) -> GroupIndexer:
        return (
            self._by_mean_key(module, rotary)
            if hasattr(module, "compress_ratio")
            else self._by_best_key(module, rotary)
        )

    def _by_best_key(self, module: Any, rotary: OfPositions) -> GroupIndexer:
        """MiniMax calls the groups blocks. Its local blocks, the query's own among them, count towards its budget."""
        if not 0 < module.local_blocks <= module.topk_blocks:
            raise NotFusableError("its index_local_blocks is not between 1 and index_topk_blocks")
        if module.num_heads != module.config.num_key_value_heads:
            raise NotFusableError("its index does not have one head for each KV head")
        if rotary(module.q_proj.weight.new_zeros(1, dtype=torch.int64)).shape[1] > module.head_dim:
            raise NotFusableError("its rotary embedding is wider than its index's heads")
        index = Index(
            index=next(self._indexes),
            head_size=module.head_dim,
            budget=(module.topk_blocks - module.local_blocks) * module.block_size,
            group_size=module.block_size,
            num_recent=(module.local_blocks - 1) * module.block_size + 1,
            is_per_head=True,
            query_norm=read_norm(module.q_norm, self._family),
            key_norm=read_norm(module.k_norm, self._family),
            query_rotary=rotary,
            key_rotary=rotary,
        )
        return GroupIndexer(self._backend.linear(weights_of(module.q_proj), weights_of(module.k_proj)), None, index)

    def _by_mean_key(self, module: Any, rotary: OfPositions) -> GroupIndexer:
        """A group's key has the rotary embedding of the group's first token."""
        size, mean = module.compress_ratio, None
        key_norm = read_norm(module.k_layernorm, self._family)
        if size > 1:
            taps = key_norm.weight.new_full((size, module.index_head_dim), 1 / size)
            mean = Convolution(next(self._recurrent_indexes), taps, None, has_silu=False)
            self._backend.check_recurrent(mean, None)
        self._key_rotary = self._key_rotary or partial(_of_earlier_position, rotary, size - 1)
        index = Index(
            index=next(self._indexes),
            head_size=module.index_head_dim,
            budget=module.token_budget,
            group_size=size,
            query_norm=read_norm(module.q_layernorm, self._family),
            key_norm=key_norm,
            query_rotary=rotary,
            key_rotary=self._key_rotary,
        )
        return GroupIndexer(self._backend.linear(weights_of(module.index_qk_proj)), mean, index)


def _of_earlier_position(function: OfPositions, distance: int, positions: Tensor) -> Tensor:
    return function(positions - distance)
