"""Reads the modules of Qwen4's residual streams."""

from collections.abc import Iterator
from typing import Any

from baton_worker.runner.decoder.families import Family
from baton_worker.runner.decoder.interface import Backend, Weights
from baton_worker.runner.decoder.readers.modules import read_norm, weights_of
from baton_worker.runner.decoder.specs import Convolution
from baton_worker.runner.decoder.streams import NGramEmbedding, NGramMemory, StreamGate


def read_stream_gate(module: Any, family: Family, backend: Backend) -> StreamGate:
    downs = [module.input_mix_weight_down, module.block_inject_weight]
    return StreamGate(
        norm=read_norm(module.hc_norm, family),
        down=backend.linear(*(Weights(each.weight / module.hc_count) for each in downs if each is not None)),
        up=backend.linear(weights_of(module.input_mix_weight_up)),
        rank=module.input_mix_weight_down.out_features,
        num_streams=module.hc_count,
    )


def read_memory(module: Any, family: Family, backend: Backend, recurrent_indexes: Iterator[int]) -> NGramMemory:
    ngrams = module.ple_embedding
    embedding = NGramEmbedding(
        index=next(recurrent_indexes),
        end_of_text_id=ngrams.eos_token_id,
        multipliers=ngrams.layer_multipliers.tolist(),
        table=ngrams.ngram_embedding.weight,
        offsets=ngrams.ngram_heads_offsets.view(-1, ngrams.heads_per_ngram),
        sizes=ngrams.ngram_heads_vocab_sizes.view(-1, ngrams.heads_per_ngram),
    )
    # A dilated convolution is an ordinary one with zeros between its taps.
    weight, (dilation,) = module.conv1d.weight[:, 0].T.float(), module.conv1d.dilation
    taps = weight.new_zeros((len(weight) - 1) * dilation + 1, weight.shape[1])
    taps[::dilation] = weight
    convolution = Convolution(next(recurrent_indexes), taps, None, has_silu=True)
    backend.check_recurrent(convolution, None)
    return NGramMemory(
        embedding=embedding,
        projection=backend.linear(weights_of(module.key_proj), weights_of(module.value_proj)),
        query_norm=read_norm(module.norm_query, family),
        key_norm=read_norm(module.norm_key, family),
        convolution_norm=read_norm(module.norm_conv, family),
        convolution=convolution,
    )
