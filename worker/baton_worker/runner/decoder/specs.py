"""The small weights and the constants that a decoder's ops take. All tensors are float32, on the model's device."""

import math
from collections.abc import Callable

from msgspec import Struct
from torch import Tensor

# A function of each token's position, from `[num_tokens]` to float32 `[num_tokens, width]`.
OfPositions = Callable[[Tensor], Tensor]


class Norm(Struct, frozen=True):
    """An RMS norm. With a `group_size`, each run of that many columns is normalized by itself."""

    weight: Tensor
    epsilon: float
    group_size: int | None = None


class Activation(Struct, frozen=True):
    """The gate of an MLP: `(up + up_offset) * gate * sigmoid(linear * gate + cubic * gate**3)`.

    Before that, the gate is clamped to at most `limit`, and the up to between `-limit` and `limit`.
    """

    linear: float = 1.0
    cubic: float = 0.0
    limit: float = math.inf
    up_offset: float = 0.0


class Routing(Struct, frozen=True):
    """How a token's experts and their weights follow from its router logits."""

    top_k: int
    is_sigmoid: bool = False  # An expert's score is the sigmoid of its logit, and otherwise a softmax over all.
    bias: Tensor | None = None  # This is added to the scores for choosing experts, but not for weighting them.
    # Experts are chosen only from the `top_groups` groups whose two best experts score highest together.
    num_groups: int = 1
    top_groups: int = 1
    normalizes: bool = True  # The chosen scores are divided by their sum plus `epsilon`.
    epsilon: float = 0.0
    scale: float = 1.0


class Heads(Struct, frozen=True, kw_only=True):
    """What attention does between its projections: norms, rotary embedding, and attention over the KV cache."""

    index: int  # The layer's place among the model's attention layers.
    num_kv_heads: int
    head_size: int
    scale: float
    window: int | None = None
    is_chunked: bool = False  # The window does not slide, but starts afresh at each multiple of `window`.
    # Gives the cosines and then the sines that turn the two halves of each head's front against each other.
    rotary: OfPositions | None = None
    query_norm: Norm | None = None  # This and `key_norm` apply to each head, before the rotary embedding.
    key_norm: Norm | None = None
    softcap: float | None = None
    sinks: Tensor | None = None
    # If this is set, only keys are cached, and a token's value is the last `latent_size` numbers of its key.
    latent_size: int | None = None
    # A token attends only to the tokens that the latest `Index` has selected for it, in this layer or an earlier one.
    is_indexed: bool = False


class Index(Struct, frozen=True, kw_only=True):
    """Selects the tokens that indexed attention reads. It caches one small key for each token.

    Tokens are selected in whole groups. The best groups fill the budget, and earlier groups win ties. A query's *tail*
    is selected outside the budget: all that follows the last whole group before its `num_recent` latest tokens.

    A group's score is the sum over the query's heads of `weight * relu(query @ key)`, with the key of its last token.
    If `is_per_head`, each head instead selects for one KV head, by the largest `query @ key` in a group.
    """

    index: int  # Its keys' place among the model's attention layers.
    head_size: int
    budget: int  # in tokens
    group_size: int = 1
    num_recent: int = 0
    is_per_head: bool = False
    query_norm: Norm | None = None  # It applies to each head. The norms come before the rotary embeddings.
    key_norm: Norm
    key_bias: Tensor | None = None  # If this is set, `key_norm` is a layer norm, which first subtracts the mean.
    query_rotary: OfPositions
    key_rotary: OfPositions

    @property
    def max_selected(self) -> int:
        """A token that has no more than this many tokens to choose from, itself included, attends to them all."""
        return self.budget + self.num_recent + self.group_size - 1

    def num_selected(self, position: int) -> int:
        """For a token that has more than `max_selected` to choose from."""
        return self.budget + self.num_recent + (position + 1 - self.num_recent) % self.group_size


class Convolution(Struct, frozen=True):
    """A causal convolution of each channel by itself. Its state is the last rows of its input."""

    index: int  # The layer's place among the model's recurrent layers.
    weight: Tensor  # [num_taps, width], for the oldest token first
    bias: Tensor | None
    has_silu: bool

    @property
    def state_shape(self) -> tuple[int, ...]:
        return len(self.weight) - 1, self.weight.shape[1]


class Recurrence(Struct, frozen=True, kw_only=True):
    """A matrix for each head, which decays with each token, is written under the token's key, and is read by its query.

    With `step = softplus(step + step_bias)`, the state first decays by `exp(-decay_rate * step)`.
    Mamba-2 then adds `outer(key, step * value)`, and its result is `query @ state + skip * value`.
    The gated delta rule adds `outer(key, sigmoid(strength) * (value - key @ state))`. Its result is `query @ state`.
    It scales the key to length 1 and the query to length `key_size ** -0.5`.
    """

    index: int  # As in `Convolution`. In a layer's block, this state follows that of its convolution.
    num_key_heads: int
    key_size: int
    value_size: int
    decay_rate: Tensor  # [num_heads], like the next two
    step_bias: Tensor
    skip: Tensor | None = None

    @property
    def state_shape(self) -> tuple[int, ...]:
        return len(self.decay_rate), self.key_size, self.value_size

    @property
    def input_widths(self) -> list[int]:
        """Of the query, the key and the value."""
        return [self.num_key_heads * self.key_size] * 2 + [len(self.decay_rate) * self.value_size]
