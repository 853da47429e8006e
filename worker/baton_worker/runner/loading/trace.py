"""Learns a model's layers by watching one short forward pass, so that no architecture needs code of its own.

A layer's sliding window is read from the mask function that the model builds for it. We evaluate that function at the
model's last positions. This finds a window of any size exactly, without running a long sequence.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, DynamicCache, PreTrainedModel

from baton_worker.runner import transformers_private
from baton_worker.runner.forward.recurrent import resume
from baton_worker.runner.kv.layout import AttentionLayer, RecurrentLayer, StateSpec
from baton_worker.runner.loading.config import UnservableError

_IMPLEMENTATION = "baton_trace"
_NUM_TOKENS = 4
# The arguments that a model may pass to its attention function. The general path applies the first three. The others do
# not change the result.
_KNOWN_ARGUMENTS = frozenset(
    {"scaling", "softcap", "s_aux", "sliding_window", "dropout", "is_causal", "position_ids", "use_cache"}
    | {"output_attentions", "output_hidden_states", "output_router_logits", "return_dict", "logits_to_keep"}
)


def trace_layers(model: PreTrainedModel, num_positions: int) -> tuple[list[AttentionLayer], list[RecurrentLayer]]:
    """The layers that cache KV or a state. Raises `UnservableError` if the pool cannot hold what one of them needs."""
    tracer = _Tracer(model, num_positions)
    AttentionInterface.register(_IMPLEMENTATION, tracer.attend)
    AttentionMaskInterface.register(_IMPLEMENTATION, tracer.mask)
    hooks = [
        module.register_forward_hook(partial(tracer.after_module, name), with_kwargs=True)
        for name, module in model.named_modules()
    ]
    own_implementation = transformers_private.replace_attention(model, _IMPLEMENTATION)
    tokens = torch.arange(_NUM_TOKENS, device=model.device)[None]
    model(input_ids=tokens, position_ids=tokens, cache=tracer.cache, use_cache=True)
    transformers_private.replace_attention(model, own_implementation)
    for hook in hooks:
        hook.remove()
    if not tracer.attention and not tracer.recurrent:
        raise tracer.refusal("it has no attention or recurrent layer that Baton can cache")
    if tracer.cache.was_measured:
        raise tracer.refusal("it takes positions from its cache's length, which packed sequences do not share")
    return tracer.attention, list(tracer.recurrent.values())


class _WatchedCache(DynamicCache):
    was_measured = False

    def get_seq_length(self, layer_idx: int = 0) -> int:
        self.was_measured = True
        return 0

    def get_query_offset(self, layer_idx: int = 0) -> int:
        """Only the building of masks calls this. The packed path builds none, so the call does not count."""
        return 0


class _Tracer:
    def __init__(self, model: PreTrainedModel, num_positions: int) -> None:
        self.refusal = partial(UnservableError, model.config.model_type)
        self.cache = _WatchedCache(config=model.config)
        self.attention: list[AttentionLayer] = []
        self.recurrent: dict[int, RecurrentLayer] = {}
        self._keys: list[Tensor] = []  # what each attention layer was given, to tell which layers share them
        self._key_positions = torch.arange(num_positions, device=model.device)
        self._query_positions = self._key_positions[[num_positions // 2, -2, -1], None]

    def mask(self, *, mask_function: Callable[..., Tensor], **_: Any) -> Tensor:
        """Return the mask's rows for a few late positions, instead of the mask for the traced tokens."""
        zero = self._key_positions[0]
        return mask_function(zero, zero, self._query_positions, self._key_positions)[None, None]

    def attend(
        self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **arguments: Any
    ) -> tuple[Tensor, None]:
        if unknown := {name for name, given in arguments.items() if given is not None} - _KNOWN_ARGUMENTS:
            raise self.refusal(f"its attention takes {', '.join(sorted(unknown))}")
        window = self._window(attention_mask)
        sources = (i for i, seen in enumerate(self._keys) if seen is key and self.attention[i].window == window)
        self.attention.append(AttentionLayer(key.shape[1], key.shape[3], window, next(sources, None)))
        self._keys.append(key)
        return query.new_zeros((1, query.shape[2], query.shape[1], value.shape[3])), None

    def after_module(
        self, name: str, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any
    ) -> None:
        """Record a recurrent layer when its state first appears in the cache.

        Inner modules return before outer ones, so the first module to return after that is the layer's mixer.
        """
        if not any(given is self.cache for given in (*args, *kwargs.values())):
            return
        for index, cached in enumerate(self.cache.layers):
            states = tuple(
                StateSpec(tuple(tensor.shape[1:]), tensor.dtype, field, state_index)
                for field in ("conv_states", "recurrent_states")
                for state_index, tensor in getattr(cached, field, {}).items()
                if tensor is not None
            )
            if states and index not in self.recurrent:
                self.recurrent[index] = RecurrentLayer(states, name, index)
                self._check_resumes(module, self.recurrent[index], args[0] if args else kwargs["hidden_states"])

    def _window(self, mask: Any) -> int | None:
        distances = self._query_positions - self._key_positions
        if isinstance(mask, Tensor) and mask.dtype == torch.bool:
            window = int(mask[..., -1, :].sum())
            if torch.equal(mask[0, 0], (distances >= 0) & (distances < window)):
                return window if window < len(self._key_positions) else None
        raise self.refusal("its attention is neither causal nor a sliding window")

    def _check_resumes(self, mixer: nn.Module, layer: RecurrentLayer, hidden_states: Tensor) -> None:
        """Check that the mixer reads each of its saved states, by setting it to NaN and looking for NaN in the output.

        A comparison within a tolerance could miss an ignored state in bfloat16. This cannot.
        """
        for poisoned in layer.states:
            states = [
                hidden_states.new_full((1, *state.shape), torch.nan if state is poisoned else 0, dtype=state.dtype)
                for state in layer.states
            ]
            if not resume(mixer.forward, layer, hidden_states, states).isnan().any():
                raise self.refusal("its recurrent layers cannot resume from a saved state, so reuse would be wrong")
