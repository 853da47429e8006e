"""Cuts a model down to one rank's shard, following transformers' plans for tensor and expert parallelism.

The shards remain plain tensors in the model's own modules. The forward paths and CUDA graphs can therefore treat a
shard like a whole model. The embeddings and the output head are not divided, so every rank gets the logits. Nor are the
recurrent mixers that have kernels, so that their states have the same format as in a worker with one rank.
"""

import re
from functools import partial
from typing import Any

import torch
from torch import Tensor, distributed, nn
from transformers import PreTrainedModel

from baton_shared.errors import StartupError
from baton_worker.runner import transformers_private
from baton_worker.runner.decoder.families import RECURRENT_MIXERS

_WHOLE = ("replicate", "replicated_with_grad_allreduce", "mla_kv_a_proj", "embedding_rowwise", "embedding_colwise")
_EXPERTS = "ep_dispatch_experts"


class UnshardableError(StartupError):
    def __init__(self, size: int, cause: str) -> None:
        super().__init__(f"--tensor-parallel {size} cannot divide this model: {cause}. Use another number, or 1.")


def shard(model: PreTrainedModel, rank: int, size: int) -> None:
    experts = {name: style for name, style in (model.ep_plan or {}).items() if style == _EXPERTS}
    plan = {name: style for name, style in (model.tp_plan or {}).items() if style not in _WHOLE} | experts
    plan.pop("lm_head", None)
    if not plan:
        raise UnshardableError(size, "transformers has no plan for that")
    mixers = tuple(f"{name}." for name, module in model.named_modules() if type(module).__name__ in RECURRENT_MIXERS)
    for name, module in model.named_modules():
        if not name.startswith(mixers) and (style := plan.get(re.sub(r"\.\d+(?=\.|$)", ".*", name))):
            _shard_module(name, module, style, rank, size)


def _shard_module(name: str, module: Any, style: str, rank: int, size: int) -> None:
    def keep_part(attribute: str, dim: int) -> None:
        if (parameter := getattr(module, attribute)) is not None:
            if parameter.shape[dim] % size:
                raise UnshardableError(size, f"{name} has a side of {parameter.shape[dim]}")
            part = parameter.chunk(size, dim)[rank].clone(memory_format=torch.contiguous_format)
            setattr(module, attribute, nn.Parameter(part, requires_grad=False))

    is_linear = isinstance(module, nn.Linear)
    if is_linear and style in ("colwise", "colwise_gather_output"):
        keep_part("weight", 0)
        keep_part("bias", 0)
        if style == "colwise_gather_output":
            module.register_forward_hook(_gather)
    elif is_linear and style in ("rowwise", "rowwise_split_input"):
        keep_part("weight", 1)
        if rank:
            module.register_parameter("bias", None)  # the ranks' outputs are summed, so only rank 0 adds the bias
        if style == "rowwise_split_input":
            module.register_forward_pre_hook(lambda _, inputs: inputs[0].chunk(size, -1)[rank])
        module.register_forward_hook(_sum)
    elif style == _EXPERTS and transformers_private.supports_expert_parallelism(module):
        for attribute in dict(module.named_parameters(recurse=False)):
            keep_part(attribute, 0)
        module.num_experts //= size
        transformers_private.enable_expert_parallelism(module)
        module.register_forward_pre_hook(partial(_route_here, rank * module.num_experts))
        module.register_forward_hook(_sum)
    else:
        raise UnshardableError(size, f"its plan wants {style} for {name}, which Baton does not do")


def _sum(module: nn.Module, inputs: object, output: Tensor) -> None:
    distributed.all_reduce(output)


def _gather(module: nn.Module, inputs: object, output: Tensor) -> Tensor:
    parts = [torch.empty_like(output) for _ in range(distributed.get_world_size())]
    distributed.all_gather(parts, output)
    return torch.cat(parts, dim=-1)


def _route_here(first: int, module: Any, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """Renumber the router's choices for this rank's experts.

    An expert on another rank gets the number after this rank's last one, which transformers' grouped kernels skip.
    """
    hidden_states, choices, weights = inputs
    is_elsewhere = (choices < first) | (choices >= first + module.num_experts)
    choices = (choices - first).masked_fill(is_elsewhere, module.num_experts)
    return hidden_states, choices, weights.masked_fill(is_elsewhere, 0)
