"""The general forward path: transformers' own model runs on a packed batch, with Baton's paged attention."""

from collections.abc import Callable, Iterator
from itertools import count
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from baton_worker.kernels.paged import PagedAttention
from baton_worker.runner import transformers_private
from baton_worker.runner.forward.batch import ForwardBatch
from baton_worker.runner.forward.recurrent import packed_mixer
from baton_worker.runner.kv.layout import KVLayout, KVPlace

# No mask function is registered under this name, so transformers builds no attention masks.
_IMPLEMENTATION = "baton"


class GeneralForward:
    """This changes the model in place. The model's own forward pass no longer works afterwards."""

    def __init__(
        self, model: PreTrainedModel, layout: KVLayout, linear: Callable[[Tensor, Tensor | None], nn.Module] | None
    ) -> None:
        AttentionInterface.register(_IMPLEMENTATION, _attend)
        transformers_private.replace_attention(model, _IMPLEMENTATION)
        for index, (layer, _) in enumerate(layout.recurrent):
            if layer.module:
                mixer = model.get_submodule(layer.module)
                mixer.forward = packed_mixer(mixer.forward, layer, index)
        if linear:
            _replace_linears(model, linear)
        self._model = model

    def __call__(self, batch: ForwardBatch) -> Tensor:
        logits: Tensor = self._model(
            input_ids=batch.token_ids[None],
            position_ids=batch.positions[None],
            logits_to_keep=batch.wanted,
            use_cache=False,
            packed_batch=batch,
            paged_layers=map(batch.paged_layer, count()),
        ).logits
        return logits[0]


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    paged_layers: Iterator[tuple[KVPlace, Tensor, PagedAttention]],
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """`[1, heads, num_tokens, head_size]` in, `[1, num_tokens, heads, head_size]` out."""
    place, pages, plan = next(paged_layers)
    head_size, value_size = key.shape[-1], value.shape[-1]
    if value_size < head_size:  # as in latent attention
        value = nn.functional.pad(value, (0, head_size - value_size))
    if place.writes:
        plan.write(pages, key[0].transpose(0, 1), value[0].transpose(0, 1))
    scale = head_size**-0.5 if scaling is None else scaling
    return plan.attend(pages, query[0].transpose(0, 1), scale, softcap, s_aux)[None, :, :, :value_size], None


def _replace_linears(parent: nn.Module, linear: Callable[[Tensor, Tensor | None], nn.Module]) -> None:
    for name, child in parent.named_children():
        if type(child) is nn.Linear:  # a subclass has a forward of its own
            setattr(parent, name, linear(child.weight, child.bias))
        elif type(child) is Conv1D:
            setattr(parent, name, linear(child.weight.T, child.bias))
        else:
            _replace_linears(child, linear)
