"""Launches the kernels that lie between a decoder's matrix products. All tensors but `pages` are contiguous."""

import torch
from torch import Tensor
from triton import next_power_of_2

from baton_shared.arithmetic import ceil_div
from baton_worker.kernels.cuda.source import rowwise as source

_GATE_COLUMNS = 2048


def add_and_normalize(
    hidden: Tensor,
    update: Tensor | None,
    update_weight: Tensor | None,
    weight: Tensor,
    epsilon: float,
    dtype: torch.dtype,
) -> Tensor:
    """Add `update` to the float32 `hidden` in place, and return the RMS norm of the sum.

    If `update_weight` is given, `update` is normalized with it first.
    """
    num_tokens, size = hidden.shape
    output, width = torch.empty_like(hidden, dtype=dtype), next_power_of_2(size)
    source.add_and_normalize[(num_tokens,)](
        hidden, update, update_weight, weight, output, epsilon, size, width, num_warps=8 if width > 2048 else 4
    )
    return output


def rotate_and_write(
    heads: Tensor,
    positions: Tensor,
    angles: Tensor,
    weights: tuple[Tensor | None, Tensor | None],
    epsilon: float,
    slots: Tensor,
    pages: Tensor,
) -> Tensor:
    """Store a projection's keys and values in their slots, and return its queries, `[num_tokens, heads, head_size]`.

    Queries and keys are normalized by `weights`, if there are any, and get their rotary embedding.
    """
    _, _, num_kv_heads, block_size, head_size = pages.shape
    sizes = heads.shape[1] // head_size - 2 * num_kv_heads, num_kv_heads, head_size
    query = heads.new_empty(len(heads), sizes[0], head_size)
    source.rotate_and_write[(len(heads),)](
        *(heads, positions, angles, *weights, slots, query, pages, pages.stride(0), epsilon),
        *(*sizes, angles.shape[1] // 2, block_size, *map(next_power_of_2, sizes)),
    )
    return query


def gate(both: Tensor, activation: tuple[float, float]) -> Tensor:
    """An MLP's gate. Each row of `both` holds the gates, followed by the values that they multiply.

    A gate `x` becomes the factor `x * sigmoid(a * x + b * x**3)`, where `a, b` is the `activation`.
    """
    num_tokens, size = len(both), both.shape[1] // 2
    output = both.new_empty(num_tokens, size)
    source.gate[num_tokens, ceil_div(size, _GATE_COLUMNS)](both, output, *activation, size, _GATE_COLUMNS)
    return output
