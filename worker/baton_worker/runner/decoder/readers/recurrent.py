"""Reads transformers' recurrent mixers."""

import math
from typing import Any

import torch
from torch import Tensor

from baton_worker.runner.decoder.families import RECURRENT_MIXERS
from baton_worker.runner.decoder.interface import Backend, NotFusableError
from baton_worker.runner.decoder.mixers import GatedDeltaRule, Mamba2, RecurrentMixer, ShortConvolution
from baton_worker.runner.decoder.readers.modules import weights_of
from baton_worker.runner.decoder.specs import Convolution, Norm, Recurrence

_SILU = ("silu", "swish")


def read_recurrent(module: Any, index: int, backend: Backend) -> RecurrentMixer:
    """`index` is the module's place among the model's recurrent layers. Raises `NotFusableError`."""
    kind = RECURRENT_MIXERS.get(type(module).__name__)
    if kind is None:
        raise NotFusableError(f"there is no kernel for {type(module).__name__}")
    if kind == "short convolution":
        convolution = _convolution(module.conv, index, has_silu=False)
        backend.check_recurrent(convolution, None)
        return ShortConvolution(
            backend.linear(weights_of(module.in_proj)), convolution, backend.linear(weights_of(module.out_proj))
        )
    if module.activation not in _SILU:
        raise NotFusableError(f"the recurrent kernels do not have the activation {module.activation}")
    return _mamba2(module, index, backend) if kind == "Mamba-2" else _gated_delta_rule(module, index, backend)


def _gated_delta_rule(module: Any, index: int, backend: Backend) -> GatedDeltaRule:
    if module.norm.activation not in (*_SILU, "sigmoid"):
        raise NotFusableError(f"the recurrent kernels do not have the output gate {module.norm.activation}")
    convolution = _convolution(module.conv1d, index, has_silu=True)
    recurrence = Recurrence(
        index=index,
        num_key_heads=module.num_k_heads,
        key_size=module.head_k_dim,
        value_size=module.head_v_dim,
        decay_rate=module.A_log.float().exp(),
        step_bias=module.dt_bias.float(),
    )
    backend.check_recurrent(convolution, recurrence)
    if hasattr(module, "in_proj_qkvz"):  # Qwen3-Next has the outputs of each key head together.
        values = module.value_dim // module.num_k_heads
        by_head = torch.arange(len(module.in_proj_qkvz.weight)).view(module.num_k_heads, -1)
        outputs = by_head.split([module.head_k_dim, module.head_k_dim, values, values], dim=1)
        strength, step = torch.arange(2 * module.num_v_heads).view(module.num_k_heads, -1).chunk(2, dim=1)
        parts = [weights_of(module.in_proj_qkvz, each) for each in outputs]
        parts += [weights_of(module.in_proj_ba, each) for each in (step, strength)]
    else:
        parts = [
            weights_of(each) for each in (module.in_proj_qkv, module.in_proj_z, module.in_proj_a, module.in_proj_b)
        ]
    return GatedDeltaRule(
        projection=backend.linear(*parts),
        convolution=convolution,
        recurrence=recurrence,
        norm=Norm(
            module.norm.weight.float().repeat(module.num_v_heads), module.norm.variance_epsilon, module.head_v_dim
        ),
        gate_function="sigmoid" if module.norm.activation == "sigmoid" else "silu",
        output=backend.linear(weights_of(module.out_proj)),
    )


def _mamba2(module: Any, index: int, backend: Backend) -> Mamba2:
    if tuple(module.time_step_limit) != (0, math.inf):
        raise NotFusableError("the Mamba-2 kernel does not limit the time step")
    # Mamba-2 calls the value x, the key B and the query C, and has them in that order, after the output gate.
    value_width, key_width = module.intermediate_size, module.n_groups * module.ssm_state_size
    gate, channels, step = torch.arange(len(module.in_proj.weight)).split(
        [value_width, module.conv_dim, module.num_heads]
    )
    order = torch.cat(torch.arange(module.conv_dim).split([value_width, key_width, key_width])[::-1])
    convolution = _convolution(module.conv1d, index, has_silu=True, order=order)
    recurrence = Recurrence(
        index=index,
        num_key_heads=module.n_groups,
        key_size=module.ssm_state_size,
        value_size=module.head_dim,
        decay_rate=module.A_log.float().exp(),
        step_bias=module.dt_bias.float(),
        skip=module.D.float(),
    )
    backend.check_recurrent(convolution, recurrence)
    return Mamba2(
        projection=backend.linear(weights_of(module.in_proj, torch.cat([channels[order], gate, step]))),
        convolution=convolution,
        recurrence=recurrence,
        norm=Norm(module.norm.weight.float(), module.norm.variance_epsilon, module.norm.group_size),
        output=backend.linear(weights_of(module.out_proj)),
    )


def _convolution(module: Any, index: int, *, has_silu: bool, order: Tensor | None = None) -> Convolution:
    channels = weights_of(module, order)
    bias = None if channels.bias is None else channels.bias.float()
    taps = channels.weight[:, 0].T.float()
    # Workers tell our state from transformers' own only by its size. Ours has one row less, but is always float32. With
    # two taps, it would be as large as theirs in a 16-bit dtype. So we add two taps of zeros, for older tokens.
    if len(taps) == 2:
        taps = torch.cat([torch.zeros_like(taps), taps])
    return Convolution(index, taps.contiguous(), bias, has_silu)
