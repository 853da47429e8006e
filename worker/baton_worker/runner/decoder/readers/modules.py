"""Reads the smallest of transformers' modules: linear layers and norms."""

from typing import Any

import torch
from torch import Tensor

from baton_worker.runner.decoder.families import Family
from baton_worker.runner.decoder.interface import Weights
from baton_worker.runner.decoder.specs import Norm


def weights_of(module: Any, outputs: Tensor | None = None) -> Weights:
    """With `outputs`, the layer gives only the outputs with these indexes, in this order."""
    weight, bias = module.weight, getattr(module, "bias", None)
    if outputs is None:
        return Weights(weight, bias)
    outputs = outputs.flatten()
    return Weights(weight[outputs], None if bias is None else bias[outputs])


def pairs_to_halves(size: int) -> Tensor:
    """The order of outputs that makes the adjacent pairs of a rotary embedding into two halves, as the ops want."""
    return torch.arange(size).view(-1, 2).T.flatten()


def read_norm(module: Any, family: Family) -> Norm:
    epsilon, group_size = getattr(module, family.epsilon_attribute), getattr(module, "group_size", None)
    return Norm(module.weight.float() + family.norm_offset, epsilon, group_size)
