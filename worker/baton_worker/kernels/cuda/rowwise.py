"""Launches the kernels that lie between a decoder's matrix products.

Tensors of tokens are `[num_tokens, width]`. They are contiguous for `add_and_normalize` and `gate`, and may otherwise
be a range of a wider tensor's columns.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from triton import next_power_of_2

from baton_shared.arithmetic import ceil_div
from baton_worker.kernels.cuda.source import rowwise as source

_COLUMNS = 2048  # that one program takes of a row
_ROTATED_NUMBERS = 4096  # that one program takes of a query or a key


class Gate(NamedTuple):
    """An MLP's gate: `(up + up_offset) * gate * sigmoid(linear * gate + cubic * gate**3)`, after clamps to `limit`."""

    linear: float = 1.0
    cubic: float = 0.0
    limit: float = math.inf
    up_offset: float = 0.0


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


def normalize(rows: Tensor, weight: Tensor, epsilon: float, group_size: int) -> None:
    """Replace each run of `group_size` columns by its RMS norm."""
    width = next_power_of_2(group_size)
    source.normalize[len(rows), rows.shape[1] // group_size](
        rows, weight, rows.stride(0), epsilon, group_size, width, num_warps=min(8, ceil_div(width, 256))
    )


def rotate_and_write(
    query: Tensor,
    key: Tensor,
    value: Tensor | None,
    slots: Tensor,
    pages: Tensor,
    *,
    rotary: tuple[Tensor, Tensor] | None = None,
    query_norm: tuple[Tensor, float] | None = None,
    key_norm: tuple[Tensor, float] | None = None,
) -> Tensor:
    """Store the keys and values in their slots, and return the queries as `[num_tokens, num_heads, head_size]`.

    Each head of a query or key first gets its norm, given as a weight and an epsilon, and then its rotary embedding.
    `rotary` is the tokens' positions, and a table with each position's cosines followed by its sines.
    """
    _, _, num_kv_heads, block_size, head_size = pages.shape
    num_heads, width = query.shape[1] // head_size, next_power_of_2(head_size)
    heads, kv_heads = (
        min(next_power_of_2(max(1, count)), ceil_div(_ROTATED_NUMBERS, width)) for count in (num_heads, num_kv_heads)
    )
    positions, angles = rotary or (None, None)
    weights, epsilons = zip(query_norm or (None, 0.0), key_norm or (None, 0.0), strict=True)
    output = query.new_empty(len(query), num_heads, head_size)
    source.rotate_and_write[len(key), max(ceil_div(num_heads, heads), ceil_div(num_kv_heads, kv_heads))](
        *(query, key, value, positions, angles, *weights, slots, output, pages),
        *(query.stride(0), key.stride(0), 0 if value is None else value.stride(0), pages.stride(0), *epsilons),
        *(num_heads, num_kv_heads, head_size, 0 if angles is None else angles.shape[1] // 2, block_size),
        *(heads, kv_heads, width),
    )
    return output


def gate(both: Tensor, constants: Gate) -> Tensor:
    """Each row of `both` holds an MLP's gates, followed by the ups that they multiply."""
    num_tokens, size = len(both), both.shape[1] // 2
    output = both.new_empty(num_tokens, size)
    source.gate[num_tokens, ceil_div(size, _COLUMNS)](both, output, *constants, size, _COLUMNS)
    return output


def multiply(rows: Tensor, factor: Tensor, function: str) -> Tensor:
    """`rows * function(factor)`, for "as is", "sigmoid" or "silu". The factor has the rows' width, or a width of 1."""
    output, size = rows.new_empty(rows.shape), rows.shape[1]
    source.multiply[len(rows), ceil_div(size, _COLUMNS)](
        rows, factor, output, rows.stride(0), factor.stride(0), size, factor.shape[1], function, _COLUMNS
    )
    return output


def dense_rows(tokens: Tensor) -> Tensor:
    """Any tensor of tokens in the form that the kernels take. It is copied only if its rows have gaps."""
    rows = tokens.flatten(1)
    return rows if rows.stride(1) == 1 else rows.contiguous()
