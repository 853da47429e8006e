"""`ParsedRequest`, the form that every API's body is converted to. Later stages do not know which API was used."""

from collections.abc import Iterable, Sequence
from typing import Annotated, Any

from msgspec import Meta, Struct

from baton_router.constraints.requested import Constraints
from baton_shared.errors import RequestError

MAX_CHOICES = 128

Count = Annotated[int, Meta(ge=0, lt=2**31)]
MaxTokens = Annotated[int, Meta(ge=1)]
NumChoices = Annotated[int, Meta(ge=1, le=MAX_CHOICES)]
NumLogprobs = Annotated[int, Meta(ge=0, le=20)]
Stop = Annotated[str, Meta(max_length=256)]
Stops = Annotated[list[Stop], Meta(max_length=64)]
Share = Annotated[float, Meta(ge=0, le=1)]
_Penalty = Annotated[float, Meta(ge=-2, le=2)]


class RequestOptions(Struct, kw_only=True):
    """The fields that have the same name in every API. None means that the model's default applies."""

    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: Share | None = None
    top_k: Annotated[int, Meta(ge=-1, lt=2**31)] | None = None
    min_p: Share | None = None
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
    repeats_prompt: bool = False  # each choice of the reply holds its prompt, as text or as ids
    is_streamed: bool = False
    skip_special_tokens: bool = True  # leave special tokens out of the reply's text
    include_stop_string: bool = False  # end the reply's text after a stop string, and not before it


def check_token_ids(token_ids: Iterable[int] | None, vocab_size: int, param: str) -> None:
    for token_id in token_ids or ():
        if not 0 <= token_id < vocab_size:
            raise RequestError(
                f"{param} holds a token id outside the vocabulary. Ids run from 0 to {vocab_size - 1}.", param=param
            )
