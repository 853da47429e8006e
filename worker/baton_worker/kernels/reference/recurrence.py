"""Recurrent layers in plain torch, a token at a time.

Each function takes spans of equal length, as `[num_spans, length, ...]`, and updates their states in place.
"""

import torch
from torch import Tensor
from torch.nn.functional import rms_norm

_UNIT_EPSILON = 1e-6


def convolve(source: Tensor, state: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`state` is `[num_spans, num_taps - 1, width]`, and `weight` is `[num_taps, width]`."""
    inputs = torch.cat([state.to(source.dtype), source], dim=1)
    state.copy_(inputs[:, source.shape[1] :])
    result = (inputs.unfold(1, len(weight), 1) * weight.T).sum(dim=-1)
    return result if bias is None else result + bias


def gated_delta_rule(
    state: Tensor, query: Tensor, key: Tensor, value: Tensor, decay: Tensor, strength: Tensor
) -> Tensor:
    """`state` is `[num_spans, num_heads, key_size, value_size]`. `decay` and `strength` have a number a head."""
    size = key.shape[-1]
    query, key = (rms_norm(each, [size], eps=_UNIT_EPSILON / size) / size**0.5 for each in (query, key))
    current, results = state.to(value.dtype), []
    for token in range(value.shape[1]):
        current = current * decay[:, token, :, None, None]
        correction = strength[:, token, :, None] * (value[:, token] - _read(current, key[:, token]))
        current = current + key[:, token, :, :, None] * correction[:, :, None]
        results.append(_read(current, query[:, token]) / size**0.5)
    state.copy_(current)
    return torch.stack(results, dim=1)


def mamba2(
    state: Tensor, query: Tensor, key: Tensor, value: Tensor, decay: Tensor, step: Tensor, skip: Tensor | None
) -> Tensor:
    """The shapes are as in `gated_delta_rule`."""
    current, results = state.to(value.dtype), []
    for token in range(value.shape[1]):
        written = step[:, token, :, None] * value[:, token]
        current = current * decay[:, token, :, None, None] + key[:, token, :, :, None] * written[:, :, None]
        results.append(_read(current, query[:, token]))
    state.copy_(current)
    result = torch.stack(results, dim=1)
    return result if skip is None else result + skip[:, None] * value


def _read(state: Tensor, vector: Tensor) -> Tensor:
    return (vector[:, :, None] @ state)[:, :, 0]
