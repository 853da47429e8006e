"""Learns a model's layers by watching one short forward pass, so that no architecture needs code of its own.

Windows come from the masks that the model asks for, evaluated at its last positions. That is exact for a window of any
size, and costs no long sequence.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, DynamicCache, PreTrainedModel

from baton_worker.runner.forward.recurrent import resume
from baton_worker.runner.kv.layout import AttentionLayer, RecurrentLayer, State
from baton_worker.runner.loading.config import UnservableError

_IMPLEMENTATION = "baton_trace"
_NUM_TOKENS = 4
# What the attention function may be given: the general path applies the first three, and the rest change nothing.
_KNOWN_ARGUMENTS = frozenset(
    {"scaling", "softcap", "s_aux", "sliding_window", "dropout", "is_causal", "position_ids", "use_cache"}
    | {"output_attentions", "output_hidden_states", "output_router_logits", "return_dict", "logits_to_keep"}
)


def trace_layers(model: PreTrainedModel, num_positions: int) -> tuple[list[AttentionLayer], list[RecurrentLayer]]:
    """The layers that keep something between tokens. Raises `UnservableError` for one that the pool cannot keep."""
    tracer = _Tracer(model, num_positions)
    AttentionInterface.register(_IMPLEMENTATION, tracer.attend)
    AttentionMaskInterface.register(_IMPLEMENTATION, tracer.mask)
    hooks = [
        module.register_forward_hook(partial(tracer.after_module, name), with_kwargs=True)
        for name, module in model.named_modules()
    ]
    own_implementation, model.config._attn_implementation = model.config._attn_implementation, _IMPLEMENTATION
    tokens = torch.arange(_NUM_TOKENS, device=model.device)[None]
    model(input_ids=tokens, position_ids=tokens, cache=tracer.cache, use_cache=True)
    model.config._attn_implementation = own_implementation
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
        """Masks ask this, and the packed path builds none."""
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
        """In place of the mask of the traced tokens, a few far rows of it."""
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
        """The first module to return with a new state in the cache is the innermost one: that layer's mixer."""
        if not any(given is self.cache for given in (*args, *kwargs.values())):
            return
        for index, cached in enumerate(self.cache.layers):
            states = tuple(
                State(field, state_index, tuple(tensor.shape[1:]), tensor.dtype)
                for field in ("conv_states", "recurrent_states")
                for state_index, tensor in getattr(cached, field, {}).items()
                if tensor is not None
            )
            if states and index not in self.recurrent:
                self.recurrent[index] = RecurrentLayer(name, index, states)
                self._check_resumes(module, self.recurrent[index], args[0] if args else kwargs["hidden_states"])

    def _window(self, mask: Any) -> int | None:
        distances = self._query_positions - self._key_positions
        if isinstance(mask, Tensor) and mask.dtype == torch.bool:
            window = int(mask[..., -1, :].sum())
            if torch.equal(mask[0, 0], (distances >= 0) & (distances < window)):
                return window if window < len(self._key_positions) else None
        raise self.refusal("its attention is neither causal nor a sliding window")

    def _check_resumes(self, mixer: nn.Module, layer: RecurrentLayer, hidden_states: Tensor) -> None:
        """A state of NaN must show in the output. Unlike a tolerance, this finds an ignored state in any dtype."""
        for poisoned in layer.states:
            states = [
                hidden_states.new_full((1, *state.shape), torch.nan if state is poisoned else 0, dtype=state.dtype)
                for state in layer.states
            ]
            if not resume(mixer.forward, layer, hidden_states, states).isnan().any():
                raise self.refusal("its recurrent layers cannot resume from a saved state, so reuse would be wrong")
