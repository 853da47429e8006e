"""Reads a decoder out of one of transformers' models. `families` says which can be read, and how they differ."""

from collections.abc import Iterator
from itertools import count
from typing import Any

from msgspec import structs
from transformers import PreTrainedModel

from baton_worker.runner.decoder.families import FAMILIES, RECURRENT_MIXERS, Family
from baton_worker.runner.decoder.interface import Backend, NotFusableError, Weights
from baton_worker.runner.decoder.mixers import Mixer
from baton_worker.runner.decoder.readers.attention import AttentionReader
from baton_worker.runner.decoder.readers.feed_forwards import read_feed_forwards
from baton_worker.runner.decoder.readers.modules import read_norm, weights_of
from baton_worker.runner.decoder.readers.recurrent import read_recurrent
from baton_worker.runner.decoder.readers.streams import read_memory, read_stream_gate
from baton_worker.runner.decoder.specs import Norm
from baton_worker.runner.decoder.walk import Decoder, Layer, ResidualNorm

# A layer has its mixer under one of these names.
_MIXER_NAMES = ("self_attn", "linear_attn", "conv", "mamba")


def family_of(model: PreTrainedModel) -> Family:
    if family := FAMILIES.get(model.config.model_type):
        return family
    raise NotFusableError(f"there is no fused path for {model.config.model_type} models")


def read_decoder(model: PreTrainedModel, backend: Backend, num_positions: int) -> Decoder:
    """The model with its weights in the backend's form. The model itself still works afterwards.

    Raises `NotFusableError` if it is not of a listed family, or if the backend cannot compute one of its parts.
    """
    family, config = family_of(model), model.config
    base: Any = model.model
    reader = _LayerReader(model, family, backend, num_positions)
    layers = [reader.read(layer, number) for number, layer in enumerate(base.layers)]

    norm = reader.residual_norm(getattr(base, family.final_norm))
    embedding_scale = float(base.embed_tokens.embed_scale) if family.scales_embedding else 1.0
    if family.has_multipliers and isinstance(norm, Norm):
        norm = structs.replace(norm, weight=norm.weight / config.logits_scaling)
        embedding_scale = config.embedding_multiplier / config.residual_multiplier
    head = backend.linear(weights_of(model.lm_head))
    is_tied = base.embed_tokens.weight is model.get_parameter("lm_head.weight")
    embedding = head if is_tied else backend.linear(Weights(base.embed_tokens.weight))
    softcap = config.final_logit_softcapping if family.has_logit_softcap else None
    return Decoder(embedding, embedding_scale, layers, norm, head, softcap)


class _LayerReader:
    def __init__(self, model: PreTrainedModel, family: Family, backend: Backend, num_positions: int) -> None:
        self._family = family
        self._backend = backend
        self._recurrent_indexes: Iterator[int] = count()
        self._attention = AttentionReader(model, family, backend, num_positions, self._recurrent_indexes)
        self._residual_multiplier = model.config.residual_multiplier if family.has_multipliers else 1.0

    def read(self, layer: Any, number: int) -> Layer:
        family = self._family
        before_mixer, before_feed_forward = (self.residual_norm(getattr(layer, name)) for name in family.input_norms)
        output_norms = [read_norm(getattr(layer, name), family) for name in family.output_norms or ()]
        after_mixer, after_feed_forward = output_norms or (None, None)
        feed_forwards = [
            feed_forward
            for name in family.feed_forwards
            if (module := getattr(layer, name)) is not None
            for feed_forward in read_feed_forwards(module, family, self._backend, after_feed_forward)
        ]
        memory = getattr(layer, "ple", None) if family.has_streams else None
        return Layer(
            before_mixer,
            self._read_mixer(layer, number, after_mixer),
            before_feed_forward,
            feed_forwards,
            memory and read_memory(memory, family, self._backend, self._recurrent_indexes),
        )

    def residual_norm(self, module: Any) -> ResidualNorm:
        """Granite multiplies all that it adds to the residual stream by a constant. We divide the stream by it instead.

        The stream is only read through RMS norms, and their results stay the same if their epsilon is scaled to match.
        """
        if self._family.has_streams:
            return read_stream_gate(module, self._family, self._backend)
        norm = read_norm(module, self._family)
        return structs.replace(norm, epsilon=norm.epsilon / self._residual_multiplier**2)

    def _read_mixer(self, layer: Any, number: int, output_norm: Norm | None) -> Mixer:
        module = next(module for name in _MIXER_NAMES if (module := getattr(layer, name, None)) is not None)
        if type(module).__name__ in RECURRENT_MIXERS:
            return read_recurrent(module, next(self._recurrent_indexes), self._backend)
        return self._attention.read(module, number, output_norm)
