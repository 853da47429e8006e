"""`ParsedRequest`, the form that every API's body is converted to. Later stages do not know which API was used."""

import secrets
from collections.abc import Iterable, Sequence
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from baton_router.constraints.requested import Constraints
from baton_shared.checkpoint import Checkpoint
from baton_shared.errors import RequestError, StartupError
from baton_shared.sampling import Sampling

MAX_CHOICES = 128

Count = Annotated[int, Meta(ge=0, lt=2**31)]
MaxTokens = Annotated[int, Meta(ge=1)]
NumChoices = Annotated[int, Meta(ge=1, le=MAX_CHOICES)]
NumLogprobs = Annotated[int, Meta(ge=0, le=20)]
Stop = Annotated[str, Meta(max_length=256)]
Stops = Annotated[list[Stop], Meta(max_length=64)]
_Share = Annotated[float, Meta(ge=0, le=1)]
_Penalty = Annotated[float, Meta(ge=-2, le=2)]

# A lower temperature counts as greedy: dividing logits by it overflows, and it could not change which token is drawn.
_LEAST_TEMPERATURE = 1e-5


class RequestOptions(Struct, kw_only=True):
    """The fields that have the same name in every API. None means that the model's default applies."""

    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: _Share | None = None
    top_k: Annotated[int, Meta(ge=-1, lt=2**31)] | None = None
    min_p: _Share | None = None
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] | None = None
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    logit_bias: dict[int, Annotated[float, Meta(ge=-100, le=100)]] | None = None
    seed: int | None = None
    min_tokens: Count | None = None
    ignore_eos: bool | None = None
    stop_token_ids: Annotated[list[int], Meta(max_length=256)] | None = None
    cache_salt: Annotated[str, Meta(max_length=1024)] | None = None
    priority: Annotated[int, Meta(ge=-(2**31), lt=2**31)] | None = None


class Conversation(Struct, kw_only=True):
    """The input of a chat request, before it goes through the chat template."""

    messages: list[dict[str, Any]]  # in the shape of Chat Completions, with text only
    tools: list[dict[str, Any]]
    template: str | None
    requested: dict[str, Any]  # the template controls that the caller set in chat_template_kwargs
    injected: dict[str, Any]  # the controls that the router derived from other fields, such as reasoning_effort


class RawPrompts(Struct):
    """Prompts that go through no chat template. Each is a string or a list of token ids."""

    prompts: Sequence[str | list[int]]
    add_special_tokens: bool = True


class ParsedRequest(Struct, kw_only=True):
    """A request whose body has been checked, but whose prompt has not been rendered yet."""

    source: Conversation | RawPrompts
    options: RequestOptions
    max_tokens: int | None = None  # lowered later if fewer tokens fit after the prompt
    num_choices: int = 1  # for each prompt
    stops: Sequence[str] = ()
    constraints: Constraints = Constraints()
    num_logprobs: int | None = None
    score_prompt: bool = False


class ModelDefaults(Struct, kw_only=True, frozen=True):
    """The sampling values in the model's generation_config.json. They apply where a request sets none."""

    temperature: Annotated[float, Meta(ge=0)] = 1.0
    top_p: _Share = 1.0
    top_k: Annotated[int, Meta(ge=-1)] = 0
    min_p: _Share = 0.0
    repetition_penalty: Annotated[float, Meta(gt=0)] = 1.0
    max_new_tokens: MaxTokens | None = None
    end_of_text_ids: frozenset[int] = frozenset()

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "ModelDefaults":
        config = {key: value for key, value in checkpoint.generation_config.items() if value is not None}
        if config.get("do_sample") is False:
            config["temperature"] = 0.0
        try:
            return msgspec.convert(config | {"end_of_text_ids": checkpoint.end_of_text_ids}, cls)
        except msgspec.ValidationError as error:
            raise StartupError(f"Correct the model's generation_config.json: {error}.") from error


def resolve_sampling(request: ParsedRequest, defaults: ModelDefaults, room: int, grammar: str | None) -> Sampling:
    """Combine a request's options with the model's defaults. `room` is how many tokens fit after its prompt."""
    options = request.options
    min_tokens = options.min_tokens or 0
    if request.max_tokens is not None and min_tokens > request.max_tokens:
        raise RequestError("min_tokens is more than the most tokens that the request allows.", param="min_tokens")
    if grammar and (min_tokens or options.ignore_eos):
        param = "min_tokens" if min_tokens else "ignore_eos"
        raise RequestError(f"Constrained output ends when it is complete. Remove {param}.", param=param)
    max_tokens = min(request.max_tokens or max(defaults.max_new_tokens or room, min_tokens), room)
    temperature = defaults.temperature if options.temperature is None else options.temperature
    top_p = defaults.top_p if options.top_p is None else options.top_p
    end_of_text_ids = frozenset() if options.ignore_eos else defaults.end_of_text_ids
    return Sampling(
        max_tokens=max_tokens,
        min_tokens=min(min_tokens, max_tokens),
        seed=secrets.randbits(64) if options.seed is None else options.seed % 2**64,
        num_choices=request.num_choices,
        temperature=temperature if top_p and temperature >= _LEAST_TEMPERATURE else 0.0,
        top_p=top_p or 1.0,
        top_k=max(0, defaults.top_k if options.top_k is None else options.top_k),
        min_p=defaults.min_p if options.min_p is None else options.min_p,
        repetition_penalty=options.repetition_penalty or defaults.repetition_penalty,
        presence_penalty=options.presence_penalty or 0.0,
        frequency_penalty=options.frequency_penalty or 0.0,
        logit_bias=options.logit_bias or {},
        stop_token_ids=end_of_text_ids.union(options.stop_token_ids or ()),
        num_logprobs=request.num_logprobs,
        score_prompt=request.score_prompt,
        grammar=grammar,
    )


def check_token_ids(token_ids: Iterable[int] | None, vocab_size: int, param: str) -> None:
    for token_id in token_ids or ():
        if not 0 <= token_id < vocab_size:
            raise RequestError(
                f"{param} holds a token id outside the vocabulary. Ids run from 0 to {vocab_size - 1}.", param=param
            )
