"""How tokens are chosen, and what is reported about each."""

from typing import cast

from msgspec import Raw, Struct, msgpack, structs

TopLogprobs = list[tuple[int, float]]  # (token id, logprob), likeliest first

_pack = msgpack.Encoder().encode
_unpack = msgpack.Decoder(TopLogprobs).decode


class ReasoningBudget(Struct, frozen=True):
    """Once the reasoning has `max_tokens` tokens, the worker writes `close_ids` in place of drawing tokens."""

    max_tokens: int
    open_ids: tuple[int, ...]  # the tokens with which the output opens its reasoning; empty if the prompt has done so
    close_ids: tuple[int, ...]


class TokenRules(Struct, kw_only=True, frozen=True, omit_defaults=True):
    """What a model's generation_config.json says about particular tokens.

    A phrase is one or more token ids. Its rule applies to its last token, when the others have just come.
    """

    biases: tuple[tuple[tuple[int, ...], float], ...] = ()  # (phrase, what to add to the logit)
    banned: tuple[tuple[int, ...], ...] = ()  # phrases
    banned_first: tuple[int, ...] = ()  # tokens that the output may not begin with
    no_repeat_ngram_size: int = 0  # over prompt and output; 0 is off
    end_of_text_ids: frozenset[int] = frozenset()  # banned until both of the following lengths are reached
    min_new_tokens: int = 0  # of the output
    min_length: int = 0  # of prompt and output


class Sampling(Struct, kw_only=True, frozen=True, omit_defaults=True):
    """Complete and checked: the router has applied the model's defaults and minted the seed."""

    max_tokens: int
    seed: int = 0  # unsigned, 64 bits
    num_choices: int = 1
    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0  # 0 is off
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0  # over prompt and output, as in transformers
    presence_penalty: float = 0.0  # over the output only, as at OpenAI
    frequency_penalty: float = 0.0
    logit_bias: dict[int, float] = {}
    stop_token_ids: frozenset[int] = frozenset()  # includes the end-of-text ids, unless the request ignores them
    min_tokens: int = 0  # no stop token is drawn before the output has this many tokens
    num_logprobs: int | None = None  # alternatives to report beside each token's own; None reports nothing
    score_prompt: bool = False  # report logprobs of the prompt's tokens too
    grammar: str | None = None  # in llguidance's format
    reasoning_budget: ReasoningBudget | None = None
    token_rules: TokenRules | None = None

    @property
    def needs_last_token(self) -> bool:
        """Whether a draw cannot be scheduled until the token before it is known."""
        return bool(self.grammar)


class Logprobs(Struct, array_like=True, frozen=True, gc=False):
    """The model's own distribution at one position, before penalties and temperature.

    The alternatives are given as a list, and are kept as they go on the wire. A request may hold a million of them. As
    Python objects they would take ten times the memory, and collecting or freeing them would pause every stream.
    """

    chosen: float
    packed_top: TopLogprobs | Raw

    def __post_init__(self) -> None:
        if isinstance(self.packed_top, list):
            structs.force_setattr(self, "packed_top", Raw(_pack(self.packed_top)))

    @property
    def top(self) -> TopLogprobs:
        return _unpack(cast(Raw, self.packed_top))
