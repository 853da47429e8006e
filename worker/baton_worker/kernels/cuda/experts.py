"""Launches the kernels of a mixture of experts. The host never learns which experts were chosen.

torch's `grouped_mm` would not do. Where it has no kernel of its own, as on an A100, it reads the groups' sizes on the
host, which a CUDA graph cannot capture.
"""

import torch
from msgspec import Struct
from torch import Tensor
from triton import next_power_of_2

from baton_shared.arithmetic import ceil_div
from baton_worker.kernels.cuda.rowwise import Gate, dense_rows
from baton_worker.kernels.cuda.source import experts as source

_SORTED_PAIRS = 1024  # in one round of the sort
_FEW_ROWS, _MANY_ROWS = 16, 64  # the two heights of a tile
_DEPTH_BYTES = 128  # of each row, in one round of a product


class Stack(Struct, frozen=True):
    """One matrix for each expert. The kernel reads any strides, so this can be a view of the checkpoint's tensor."""

    weight: Tensor  # [num_experts, num_outputs, num_inputs]
    bias: Tensor | None  # [num_experts, num_outputs], contiguous
    has_halves: bool = False  # The outputs are all gates and then all ups. Otherwise gates and ups, if any, alternate.


def route(
    logits: Tensor,
    bias: Tensor | None,
    *,
    top_k: int,
    is_sigmoid: bool,
    num_groups: int,
    top_groups: int,
    normalizes: bool,
    epsilon: float,
    scale: float,
) -> tuple[Tensor, Tensor]:
    """Each token's chosen experts and their float32 weights, both `[num_tokens, top_k]`."""
    num_tokens, group_size = len(logits), logits.shape[1] // num_groups
    choices, weights = (logits.new_empty(num_tokens, top_k, dtype=dtype) for dtype in (torch.int32, torch.float32))
    source.route[(num_tokens,)](
        *(logits.contiguous(), bias, choices, weights, float(epsilon), float(scale)),
        *(top_k, top_groups, num_groups, group_size, is_sigmoid, normalizes),
        *map(next_power_of_2, (top_k, num_groups, group_size)),
        num_warps=1,
    )
    return choices, weights


def mix(rows: Tensor, choices: Tensor, weights: Tensor, gate_up: Stack, down: Stack, gate: Gate) -> Tensor:
    """For each token, the weighted sum of its chosen experts' results."""
    (num_tokens, top_k), num_pairs, num_experts = choices.shape, choices.numel(), len(down.weight)
    order, counts = (rows.new_empty(size, dtype=torch.int32) for size in (num_pairs, num_experts))
    source.sort_pairs[(num_experts,)](choices.contiguous(), order, counts, num_pairs, _SORTED_PAIRS)

    # An expert's tiles run side by side, so those after its first find its weights in the GPU's cache.
    height, width = (_FEW_ROWS, 64) if num_tokens <= _FEW_ROWS else (_MANY_ROWS, 256 // rows.itemsize)
    max_tiles = min(num_pairs, num_pairs // height + num_experts)

    def product(inputs: Tensor, stack: Stack, pair_weights: Tensor | None) -> Tensor:
        num_outputs = stack.weight.shape[1]
        output = inputs.new_empty(num_pairs, num_outputs // 2 if pair_weights is None else num_outputs)
        source.grouped_product[ceil_div(num_outputs, width), max_tiles](
            *(inputs, stack.weight, stack.bias, order, counts, pair_weights, output),
            *(inputs.stride(0), *stack.weight.stride(), *gate),
            *(*stack.weight.shape, num_pairs // len(inputs), stack.has_halves, next_power_of_2(num_experts)),
            *(height, width, _DEPTH_BYTES // inputs.itemsize),
            num_stages=4,
        )
        return output

    results = product(product(dense_rows(rows), gate_up, None), down, weights.contiguous())
    return results.view(num_tokens, top_k, -1).sum(dim=1)
