"""Reads the rules about tokens in a model's generation_config.json, and refuses what Baton cannot do.

Each field means what it means to transformers' `generate`. A `config` here has no null values.
"""

from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from baton_shared.errors import StartupError
from baton_shared.sampling import TokenRules

_Count = Annotated[int, Meta(ge=0, lt=2**31)]
_Phrase = Annotated[tuple[_Count, ...], Meta(min_length=1)]

# The fields that ask for a way of decoding that Baton lacks, each with the values that turn it off.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "num_beams": (1,),
    "constraints": ([],),
    "force_words_ids": ([],),
    "dola_layers": (),
    "guidance_scale": (1,),
    "encoder_repetition_penalty": (1,),
    "encoder_no_repeat_ngram_size": (0,),
    "exponential_decay_length_penalty": (),
    "forced_bos_token_id": (),
    "forced_eos_token_id": (),
    "token_healing": (False,),
    "watermarking_config": (),
}
# transformers reads the first of these only with `do_sample: true`, and the second only without it.
_UNSUPPORTED_IF_SAMPLING = {"typical_p": (1,), "epsilon_cutoff": (0,), "eta_cutoff": (0,), "top_h": ()}
_UNSUPPORTED_IF_GREEDY = {"penalty_alpha": (0,)}


class _RuleFields(Struct):
    sequence_bias: tuple[tuple[_Phrase, float], ...] = ()
    bad_words_ids: tuple[_Phrase, ...] = ()
    suppress_tokens: tuple[_Count, ...] = ()
    begin_suppress_tokens: tuple[_Count, ...] = ()
    no_repeat_ngram_size: _Count = 0
    min_new_tokens: _Count | None = None
    min_length: _Count = 0


def refuse_unsupported(config: dict[str, Any]) -> None:
    unsupported = _UNSUPPORTED | (_UNSUPPORTED_IF_SAMPLING if config.get("do_sample") else _UNSUPPORTED_IF_GREEDY)
    if names := [name for name, off in unsupported.items() if name in config and config[name] not in off]:
        raise StartupError(
            f"The model's generation_config.json sets {', '.join(names)}, which Baton cannot apply. "
            "Remove that from a copy of the model's folder, and serve the copy."
        )


def read_token_rules(config: dict[str, Any], end_of_text_ids: frozenset[int]) -> TokenRules:
    fields = msgspec.convert(config, _RuleFields)
    # As in transformers, end-of-text cannot be a bad word, and `min_new_tokens` replaces `min_length`.
    bad_words = [phrase for phrase in fields.bad_words_ids if len(phrase) > 1 or phrase[0] not in end_of_text_ids]
    min_length = fields.min_length if fields.min_new_tokens is None else 0
    return TokenRules(
        biases=fields.sequence_bias,
        banned=(*bad_words, *((token_id,) for token_id in fields.suppress_tokens)),
        banned_first=fields.begin_suppress_tokens,
        no_repeat_ngram_size=fields.no_repeat_ngram_size,
        end_of_text_ids=end_of_text_ids if fields.min_new_tokens or min_length else frozenset(),
        min_new_tokens=fields.min_new_tokens or 0,
        min_length=min_length,
    )
