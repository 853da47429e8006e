"""Completes a request's sampling parameters from the model's defaults."""

import secrets
from typing import Annotated

import msgspec
from msgspec import Meta, Struct, structs

from baton_router.intake.generation_config import read_token_rules, refuse_unsupported
from baton_router.intake.request import MaxTokens, ParsedRequest, Share
from baton_shared.checkpoint import Checkpoint
from baton_shared.errors import RequestError, StartupError
from baton_shared.sampling import ReasoningBudget, Sampling, TokenRules

# A lower temperature counts as greedy: dividing logits by it overflows, and it could not change which token is drawn.
_LEAST_TEMPERATURE = 1e-5
_NO_RULES = TokenRules()


class ModelDefaults(Struct, kw_only=True, frozen=True):
    """The sampling values in the model's generation_config.json. They apply where a request sets none."""

    temperature: Annotated[float, Meta(ge=0)] = 1.0
    top_p: Share = 1.0
    top_k: Annotated[int, Meta(ge=-1)] = 0
    min_p: Share = 0.0
    repetition_penalty: Annotated[float, Meta(gt=0)] = 1.0
    max_new_tokens: MaxTokens | None = None
    end_of_text_ids: frozenset[int] = frozenset()
    stop_strings: tuple[Annotated[str, Meta(min_length=1)], ...] = ()
    token_rules: TokenRules = _NO_RULES

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "ModelDefaults":
        config = {key: value for key, value in checkpoint.generation_config.items() if value is not None}
        if config.get("do_sample") is False:
            config["temperature"] = 0.0
        if isinstance(config.get("stop_strings"), str):
            config["stop_strings"] = [config["stop_strings"]]
        refuse_unsupported(config)
        try:
            rules = read_token_rules(config, checkpoint.end_of_text_ids)
            return msgspec.convert(config | {"end_of_text_ids": checkpoint.end_of_text_ids, "token_rules": rules}, cls)
        except msgspec.ValidationError as error:
            raise StartupError(f"Correct the model's generation_config.json: {error}.") from error


def resolve_sampling(
    request: ParsedRequest, defaults: ModelDefaults, room: int, grammar: str | None, budget: ReasoningBudget | None
) -> Sampling:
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
    rules = defaults.token_rules
    if grammar or options.min_tokens is not None:  # The request has its own say in where the output may end.
        rules = structs.replace(rules, end_of_text_ids=frozenset(), min_new_tokens=0, min_length=0)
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
        reasoning_budget=budget,
        token_rules=None if rules == _NO_RULES else rules,
    )
