"""Runs transformers' own forward pass for the start-up check, and records what a forward path must reproduce."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from msgspec import Struct
from torch import Tensor, nn
from torch.func import functional_call
from torch.overrides import TorchFunctionMode
from transformers import AttentionMaskInterface, PreTrainedModel
from transformers.masking_utils import eager_mask

from baton_worker.runner import transformers_private
from baton_worker.runner.loading.deferred import DeferredTensor

# Two scores are tied if they differ by less than this share of the best score. float32 rounds by far less.
_TIE = 2e-5


class Reference(Struct, frozen=True):
    """The last tokens of a batch of sequences."""

    logits: Tensor  # [num_sequences, num_tokens, vocab_size]
    # [num_sequences, num_tokens]: True from the first token on whose choice of experts was a tie. Rounding decides a
    # tie, even in float32, so a right path may give other logits there.
    follows_tie: Tensor
    chooses: bool  # Whether the model chooses experts, or anything else, by their scores.


def dtype_of(model: PreTrainedModel) -> torch.dtype:
    return model.get_input_embeddings().get_parameter("weight").dtype


def run(model: PreTrainedModel, dtype: torch.dtype, token_ids: Tensor, positions: Tensor, num_kept: int) -> Reference:
    """Run the model in `dtype`, which is its own or float32. Only one matrix at a time is widened."""

    def widened(tensor: Tensor) -> Tensor:
        # transformers keeps some routers in float32, but a backend has one dtype for all matrices.
        if tensor.ndim == 2 and isinstance(tensor, nn.Parameter):
            tensor = DeferredTensor.of(tensor, own_dtype)
        return DeferredTensor.of(tensor, dtype)

    own_dtype = dtype_of(model)
    tensors = [*model.named_parameters(), *model.named_buffers()] if dtype != own_dtype else []
    replaced = {name: widened(tensor) for name, tensor in tensors if tensor.is_floating_point()}
    inputs = {"input_ids": token_ids, "position_ids": positions, "use_cache": False, "logits_to_keep": num_kept}
    with transformers_private.eager_experts(model), _TieWatcher(token_ids) as ties:
        logits = functional_call(model, replaced, (), inputs).logits
    return Reference(logits[:, -num_kept:].float(), ties.is_tied.cumsum(dim=1)[:, -num_kept:] > 0, ties.saw_choice)


class _TieWatcher(TorchFunctionMode):
    """Notes the tokens for which a `topk` nearly chose otherwise."""

    def __init__(self, token_ids: Tensor) -> None:
        super().__init__()
        self.is_tied = torch.zeros_like(token_ids, dtype=torch.bool)
        self.saw_choice = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if function in (torch.topk, Tensor.topk):
            self.saw_choice = True
            self._note(args[0], result.values.shape[-1])
        return result

    def _note(self, scores: Tensor, num_chosen: int) -> None:
        if num_chosen < scores.shape[-1] and scores[..., 0].numel() % self.is_tied.numel() == 0:
            best = scores.topk(num_chosen + 1).values
            is_close = best[..., -2] - best[..., -1] <= _TIE * best[..., 0].abs()
            self.is_tied |= is_close.reshape(*self.is_tied.shape, -1).any(dim=2)


@contextmanager
def watching_masks(
    layers: list[nn.Module], num_positions: int, device: torch.device
) -> Iterator[dict[int, dict[int, int]]]:
    """Learn from a forward pass how far back each layer's mask reaches, without running a long sequence.

    The result has an entry for each layer that was given a mask. It maps a few late positions to the first position
    that each of them sees.
    """
    functions: list[tuple[Tensor, Callable[..., Tensor]]] = []
    first_seen: dict[int, dict[int, int]] = {}
    queries = torch.tensor([num_positions // 2, num_positions - 2, num_positions - 1], device=device)

    def make_mask(**arguments: Any) -> Any:
        mask = eager_mask(**arguments)
        functions.append((mask, arguments["mask_function"]))
        return mask

    def before_layer(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        for mask, function in functions:
            if mask is not None and mask is kwargs.get("attention_mask"):
                keys = torch.arange(num_positions, device=device)
                firsts = function(keys[0], keys[0], queries[:, None], keys).byte().argmax(dim=1)
                first_seen[layers.index(layer)] = dict(zip(queries.tolist(), firsts.tolist(), strict=True))

    with ExitStack() as cleanup:
        AttentionMaskInterface.register("eager", make_mask)
        cleanup.callback(AttentionMaskInterface.register, "eager", eager_mask)
        for layer in layers:
            cleanup.enter_context(layer.register_forward_pre_hook(before_layer, with_kwargs=True))
        yield first_seen
