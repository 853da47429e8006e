"""Reads transformers' attention modules, ordinary and latent."""

from collections.abc import Iterator
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from baton_worker.runner.decoder.families import Family
from baton_worker.runner.decoder.interface import Backend, NotFusableError, OfBatch, Weights
from baton_worker.runner.decoder.mixers import Attention, LatentAttention
from baton_worker.runner.decoder.readers.indexers import IndexerReader
from baton_worker.runner.decoder.readers.modules import pairs_to_halves, read_norm, weights_of
from baton_worker.runner.decoder.specs import Heads, Norm, OfPositions
from baton_worker.runner.forward.batch import ForwardBatch


class AttentionReader:
    """Reads a model's attention layers in order. Layers with the same rotary embedding share one function for it."""

    def __init__(
        self,
        model: PreTrainedModel,
        family: Family,
        backend: Backend,
        num_positions: int,
        recurrent_indexes: Iterator[int],
    ) -> None:
        self._config = model.config
        self._rotary_module: Any = getattr(model.model, "rotary_emb", None)
        self._family = family
        self._backend = backend
        self._num_positions = num_positions
        self._indexes: Iterator[int] = count()
        self._indexers = IndexerReader(family, backend, self._indexes, recurrent_indexes)
        self._rotaries: dict[str | None, OfPositions] = {}
        self._query_scale: OfBatch | None = None
        if family.scales_far_queries:
            self._query_scale = partial(_log_scale, self._config.rope_parameters)
        self._temperature = partial(_temperature, self._config)

    def read(self, module: Any, number: int, output_norm: Norm | None) -> Attention | LatentAttention:
        """`number` is the layer's place among all of the model's layers."""
        if self._family.has_latent_attention:
            return self._read_latent(module, number)
        family = self._family
        projections = [getattr(module, name) for name in family.qkv_projections]
        parts = [weights_of(projection) for projection in projections]
        if family.has_output_gate:  # The query's projection gives each head's query and then its gate.
            outputs = torch.arange(len(parts[0].weight)).view(-1, 2, module.head_dim)
            parts = [weights_of(projections[0], outputs[:, 0]), *parts[1:], weights_of(projections[0], outputs[:, 1])]
        if family.angles == "complex":
            for at, projection in enumerate(projections[:2]):
                by_head = torch.arange(len(projection.weight)).view(-1, module.head_dim)
                parts[at] = weights_of(projection, by_head[:, pairs_to_halves(module.head_dim)])
        norms = self._qk_norms(module)
        # Some of Llama 4's layers have no rotary embedding. They tell far positions apart by a temperature.
        has_rotary = getattr(module, "use_rope", True)
        has_temperature = not has_rotary and module.attn_temperature_tuning
        window, is_chunked = self._window(number)
        heads = Heads(
            index=next(self._indexes),
            # A sharded model has fewer heads than its config says.
            num_kv_heads=len(parts[1].weight) // module.head_dim
            if len(parts) > 1
            else self._config.num_key_value_heads,
            head_size=module.head_dim,
            scale=module.scaling,
            window=window,
            is_chunked=is_chunked,
            rotary=self._rotary(number) if has_rotary else None,
            query_norm=norms[0],
            key_norm=norms[1],
            softcap=module.attn_logit_softcapping if family.has_attention_softcap else None,
            sinks=module.sinks.float() if hasattr(module, "sinks") else None,
            is_indexed=getattr(module, "indexer", None) is not None,
        )
        return Attention(
            projection=self._backend.linear(*parts),
            heads=heads,
            output=self._backend.linear(weights_of(getattr(module, family.output_projection))),
            has_output_gate=family.has_output_gate,
            query_scale=self._temperature if has_temperature else self._query_scale,
            output_norm=output_norm,
            indexer=self._indexers.of_groups(module.indexer, heads.rotary)
            if heads.is_indexed and heads.rotary
            else None,
        )

    def _read_latent(self, module: Any, number: int) -> LatentAttention:
        linear, family = self._backend.linear, self._family
        plain_size, rotary_size, latent_size = module.qk_nope_head_dim, module.qk_rope_head_dim, module.kv_lora_rank
        # The checkpoint has the rotary part at the end of a query or key, often in adjacent pairs. The ops want it in
        # front, in two halves.
        is_indexed = hasattr(module, "indexer")
        is_in_pairs = is_indexed or getattr(self._config, "rope_interleave", True)
        rotary = pairs_to_halves(rotary_size) if is_in_pairs else torch.arange(rotary_size)
        key = weights_of(module.kv_a_proj_with_mqa, torch.cat([latent_size + rotary, torch.arange(latent_size)]))
        within_head = torch.cat([plain_size + rotary, torch.arange(plain_size)])
        query_outputs = torch.arange(module.num_heads)[:, None] * len(within_head) + within_head
        is_low_rank = getattr(module, "q_proj", None) is None
        query = weights_of(module.q_b_proj if is_low_rank else module.q_proj, query_outputs)

        expansion = module.kv_b_proj.weight.unflatten(0, (module.num_heads, -1))
        to_key, to_value = expansion[:, :plain_size], expansion[:, plain_size:]
        keep_rotary = torch.eye(rotary_size, dtype=expansion.dtype, device=expansion.device)
        heads = Heads(
            index=next(self._indexes),
            num_kv_heads=1,
            head_size=rotary_size + latent_size,
            scale=module.scaling,
            rotary=self._rotary(number),
            latent_size=latent_size,
            is_indexed=is_indexed,
        )
        indexer = getattr(module, "indexer", None)  # It is None in a layer that shares an earlier layer's selection.
        return LatentAttention(
            projection=linear(weights_of(module.q_a_proj) if is_low_rank else query, key),
            query_norm=read_norm(module.q_a_layernorm, family) if is_low_rank else None,
            query_up=linear(query) if is_low_rank else None,
            query_to_latent=linear(Weights(torch.stack([torch.block_diag(keep_rotary, head.T) for head in to_key]))),
            latent_norm=read_norm(module.kv_a_layernorm, family),
            heads=heads,
            latent_to_value=linear(Weights(to_value)),
            output=linear(weights_of(module.o_proj)),
            query_scale=self._query_scale,
            indexer=self._indexers.of_tokens(indexer, heads.rotary) if indexer and heads.rotary else None,
        )

    def _qk_norms(self, module: Any) -> list[Norm | None]:
        if hasattr(module, "qk_norm"):
            # Llama 4's has no weight, and follows the rotary embedding. A rotation keeps lengths, so it may go first.
            if self._rotary_module.attention_scaling != 1:
                raise NotFusableError("its queries are normalized after a rotary embedding that scales them")
            ones = module.q_proj.weight.new_ones(module.head_dim, dtype=torch.float32)
            return [Norm(ones, module.qk_norm.variance_epsilon)] * 2
        family = self._family
        return [read_norm(getattr(module, name), family) if hasattr(module, name) else None for name in family.qk_norms]

    def _window(self, number: int) -> tuple[int | None, bool]:
        """The layer's window, and whether it is chunked."""
        config, windows = self._config, self._family.windows
        layer_type = config.layer_types[number] if windows == "by layer type" else None
        is_chunked = layer_type == "chunked_attention"
        if is_chunked or windows == "all" or layer_type == "sliding_attention":
            window: int | None = config.attention_chunk_size if is_chunked else config.sliding_window
            if window and window < self._num_positions:
                return window, is_chunked
        return None, False

    def _rotary(self, number: int) -> OfPositions | None:
        if self._rotary_module is None:
            return None
        layer_type = self._config.layer_types[number] if self._family.has_rotary_per_layer_type else None
        rotary = partial(self._rotary_module, layer_type=layer_type) if layer_type else self._rotary_module
        return self._rotaries.setdefault(layer_type, partial(_angles, rotary, self._family.angles))


def _angles(rotary: Any, form: str, positions: Tensor) -> Tensor:
    """transformers' rotary embedding takes only the dtype and the device from its first argument."""
    angles = rotary(positions.new_empty(0, dtype=torch.float32), positions[None])
    cosines, sines = (angles.real, angles.imag) if form == "complex" else angles
    num_angles = cosines.shape[-1] // (2 if form == "twice" else 1)
    return torch.cat([cosines[0, :, :num_angles], sines[0, :, :num_angles]], dim=1)


def _log_scale(rope: dict[str, Any], batch: ForwardBatch) -> Tensor:
    """Mistral's factor for a query, which grows with each multiple of the model's original context length."""
    multiples = batch.positions[:, None] // rope["original_max_position_embeddings"]
    scale: Tensor = 1 + rope["llama_4_scaling_beta"] * multiples.float().log1p()
    return scale


def _temperature(config: Any, batch: ForwardBatch) -> Tensor:
    """Llama 4's factor for a query. transformers takes it from the length of the cache, not from the position ids."""
    multiples = (batch.cache_positions[:, None] + 1) // config.floor_scale
    scale: Tensor = 1 + config.attn_scale * multiples.float().log1p()
    return scale
