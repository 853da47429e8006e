"""The heavy inputs. Each is made for a size, and its full size is its stated limit, where it has one."""

import random
from collections.abc import Callable
from string import ascii_lowercase
from typing import Any

from msgspec import Struct

from baton_router.apis.fields import MAX_DOCUMENTS, MAX_TOOLS
from baton_router.constraints.schemas import MAX_PARTS
from baton_router.constraints.text import MAX_GRAMMAR_LENGTH
from baton_router.intake import limits
from baton_router.intake.body import MAX_COUNTS, MAX_STRINGS
from baton_router.intake.request import MAX_CHOICES
from baton_shared.rendering.turns import MAX_MESSAGES
from benchmarks.neighbours.fleets import CLIENT_TIMEOUT_SECONDS, STEP_SECONDS, VOCAB_SIZE, Shape
from benchmarks.neighbours.plays import (
    CHAT,
    COMPLETIONS,
    Body,
    Play,
    post,
    request_bytes,
    send_and_stall,
    with_frozen_router,
    with_newcomer,
)

Make = Callable[[int], Play]

_SLACK = 100  # A count leaves this much of its limit for the rest of the body.
_BODY_BYTES = 16 * 2**20 - 1024
_MAX_CONTAINERS, _MAX_KEYS, _MAX_VALUES = (limit - _SLACK for _, limit, _ in MAX_COUNTS)
_TOP = 20
_PAST_TIMEOUT = CLIENT_TIMEOUT_SECONDS + 0.5
_ONE_WORKER = Shape()


class Scenario(Struct, frozen=True):
    make: Make
    full_size: int
    unit: str
    shape: Shape


SCENARIOS: dict[str, Scenario] = {}


def _scenario(full_size: int, unit: str, shape: Shape = _ONE_WORKER) -> Callable[[Make], Make]:
    def register(make: Make) -> Make:
        SCENARIOS[make.__name__.replace("_", "-")] = Scenario(make, full_size, unit, shape)
        return make

    return register


def _chat(text: str = "Go on.", max_tokens: int = 1, **fields: Any) -> Body:
    return {"messages": [{"role": "user", "content": text}], "max_tokens": max_tokens, **fields}


def _new_prompt(num_tokens: int, max_tokens: int = 1, **fields: Any) -> Body:
    return {"prompt": random.choices(range(100, 300), k=num_tokens), "max_tokens": max_tokens, **fields}


def _object(properties: dict[str, Any]) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def _biases(count: int) -> dict[int, float]:
    return {token_id: random.randint(-100, 100) / 100 for token_id in range(count)}


# Large bodies


@_scenario(_BODY_BYTES, "bytes")
def digits(size: int) -> Play:
    """The one letter outside ASCII keeps the text off a tokenizer's quickest path."""
    return post(CHAT, _chat("7" * size + "\N{LATIN SMALL LETTER LONG S}"))


@_scenario(_BODY_BYTES, "bytes")
def one_word(size: int) -> Play:
    return post(CHAT, _chat("a" * size))


@_scenario(_BODY_BYTES, "bytes")
def hang_ups(size: int) -> Play:
    """Eight clients ask for a count of tokens, and leave before they get it."""
    return send_and_stall(request_bytes("/tokenize", {"prompt": "7" * size}), 8, seconds=0)


@_scenario(limits.MAX_COUNTED_TOKENS, "tokens")
def tokenize(size: int) -> Play:
    return post("/tokenize", {"prompt": "7" * size, "add_special_tokens": False, "return_token_strs": True})


@_scenario(limits.MAX_COUNTED_TOKENS, "tokens")
def detokenize(size: int) -> Play:
    return post("/detokenize", {"tokens": _new_prompt(size)["prompt"]})


@_scenario(MAX_DOCUMENTS, "documents")
def documents(size: int) -> Play:
    return post(CHAT, _chat(documents=[{}] * size))


@_scenario(5_000_000, "documents")
def too_many_documents(size: int) -> Play:
    return post(CHAT, _chat(documents=[{}] * size))


@_scenario(min(MAX_MESSAGES, _MAX_CONTAINERS, _MAX_KEYS // 2), "messages")
def many_messages(size: int) -> Play:
    return post(CHAT, _chat(messages=[{"role": "user", "content": "a"}] * size))


@_scenario(_MAX_CONTAINERS, "arrays")
def many_arrays(size: int) -> Play:
    return post(CHAT, _chat(documents=[{"rows": [[]] * size}]))


@_scenario(_MAX_KEYS, "keys")
def many_keys(size: int) -> Play:
    return post(CHAT, _chat(documents=[{f"key {number}": number for number in range(size)}]))


@_scenario(_MAX_VALUES, "values")
def many_values(size: int) -> Play:
    return post(CHAT, _chat(documents=[{"numbers": [12345] * size}]))


@_scenario(MAX_STRINGS - 100, "strings")
def many_strings(size: int) -> Play:
    return post(CHAT, _chat(documents=[{"words": ["word"] * size}]))


@_scenario(MAX_TOOLS, "tools")
def many_tools(size: int) -> Play:
    functions = ({"name": f"tool_{number}"} for number in range(size))
    tools = [{"type": "function", "function": function} for function in functions]
    return post("/tokenize", _chat(tools=tools))


# Constraints


@_scenario(120, "requests")
def slow_masks(size: int) -> Play:
    """Small schemas whose lexers need many states."""

    def schema(number: int) -> dict[str, Any]:
        strings = ({"type": "string", "pattern": f"^.*[{letter}a].{{3}}$"} for letter in ascii_lowercase)
        return {"anyOf": [_object({str(number): string}) for string in strings]}

    return post(CHAT, *(_chat(max_tokens=6, structured_outputs={"json": schema(number)}) for number in range(size)))


@_scenario(MAX_PARTS // 2 - 1, "patterns")  # A property counts once more for being required.
def large_schema(size: int) -> Play:
    properties = {f"field_{number}": {"type": "string", "pattern": "^[a-z]{1,20}$"} for number in range(size)}
    return post(CHAT, _chat(max_tokens=12, structured_outputs={"json": _object(properties)}))


@_scenario(MAX_GRAMMAR_LENGTH - _SLACK, "characters")
def large_grammar(size: int) -> Play:
    words = " | ".join(f'"{number:05}"' for number in range(size // 10))
    return post(CHAT, _chat(max_tokens=12, structured_outputs={"grammar": f"start: WORD\nWORD: {words}"}))


# Large replies


@_scenario(limits.MAX_PROMPT_LOGPROBS, "logprobs")
def scored_prompt(size: int) -> Play:
    return post(COMPLETIONS, _new_prompt(size // (1 + _TOP), echo=True, logprobs=_TOP))


@_scenario(limits.MAX_PROMPT_LOGPROBS, "logprobs")
def scored_choices(size: int) -> Play:
    return post(COMPLETIONS, _new_prompt(size // (1 + _TOP) // MAX_CHOICES, echo=True, logprobs=_TOP, n=MAX_CHOICES))


@_scenario(8000, "tokens")
def too_many_scores(size: int) -> Play:
    return post(COMPLETIONS, _new_prompt(size, echo=True, logprobs=_TOP, n=MAX_CHOICES))


@_scenario(limits.MAX_REPEATED_TOKENS, "tokens")
def repeated_prompt(size: int) -> Play:
    return post(COMPLETIONS, _new_prompt(size // MAX_CHOICES, echo=True, return_token_ids=True, n=MAX_CHOICES))


@_scenario(limits.MAX_UNSTREAMED_LOGPROBS, "logprobs")
def whole_logprobs(size: int) -> Play:
    max_tokens = size // (1 + _TOP) // MAX_CHOICES
    return post(CHAT, _chat(max_tokens=max_tokens, logprobs=True, top_logprobs=_TOP, n=MAX_CHOICES))


@_scenario(MAX_CHOICES, "choices")
def streamed_logprobs(size: int) -> Play:
    return post(CHAT, _chat(max_tokens=100, logprobs=True, top_logprobs=_TOP, n=size, stream=True))


@_scenario(MAX_CHOICES, "choices")
def stop_strings(size: int) -> Play:
    return post(CHAT, _chat(max_tokens=50, stop=[f" {number:x>255}" for number in range(64)], n=size))


@_scenario(MAX_CHOICES, "prompts")
def many_prompts(size: int) -> Play:
    biases = _biases(limits.MAX_BIASES // MAX_CHOICES)
    return post(COMPLETIONS, {"prompt": ["Go on."] * size, "max_tokens": 12, "logit_bias": biases})


# Shares of a worker


@_scenario(MAX_CHOICES, "choices")
def many_choices(size: int) -> Play:
    return with_newcomer(post(CHAT, _chat(max_tokens=1000, n=size)), after_seconds=0.3)


@_scenario(1100, "steps")
def urgent_backlog(size: int) -> Play:
    """Twice as many urgent requests as can run. A newcomer arrives when they have waited for this many steps."""
    return with_newcomer(post(CHAT, *[_chat(max_tokens=2000, priority=-1000)] * 256), size * STEP_SECONDS)


@_scenario(120_000, "tokens")
def waiting_prompt(size: int) -> Play:
    """At the full size, the second prompt has to wait for the first one's blocks."""
    return post(COMPLETIONS, _new_prompt(size, 20), _new_prompt(size, 20))


# Slow clients


@_scenario(10, "clients")
def unread_replies(size: int) -> Play:
    body = _chat(max_tokens=10_000, logprobs=True, top_logprobs=_TOP, n=12, stream=True)
    return send_and_stall(request_bytes(CHAT, body), size, 2 * _PAST_TIMEOUT)


@_scenario(30, "clients")
def half_sent_bodies(size: int) -> Play:
    return send_and_stall(request_bytes(CHAT, _chat("a" * _BODY_BYTES))[:-1], size, _PAST_TIMEOUT)


@_scenario(2000, "clients")
def half_sent_headers(size: int) -> Play:
    return send_and_stall(request_bytes(CHAT, {})[:40], size, _PAST_TIMEOUT)


@_scenario(2000, "clients")
def idle_connections(size: int) -> Play:
    return send_and_stall(b"", size, _PAST_TIMEOUT)


# Two workers, and a second router

_TWO_WORKERS = Shape(num_workers=2, kv_cache_tokens=2**14, has_spare_router=True)


@_scenario(14_000, "tokens", _TWO_WORKERS)
def full_worker(size: int) -> Play:
    """Each worker has three streams, and one has a long prompt. A newcomer's prompt then fits only on the other."""
    heavy = post(COMPLETIONS, *(_new_prompt(num_tokens, 2000) for num_tokens in (size, 10, 10, 10)))
    return with_newcomer(heavy, after_seconds=1, prompt=f"{size:07}" * (4000 // 7))


@_scenario(100, "streams", _TWO_WORKERS)
def frozen_router(size: int) -> Play:
    return with_frozen_router(post(CHAT, _chat(max_tokens=10_000, n=size, stream=True)), size)


# The sampler. A real step takes longer the more rows it has, so the first of these shows the rows' own cost.

_MODEL = Shape(has_model=True)


def _rows(count: int = MAX_CHOICES, **fields: Any) -> Play:
    return post(COMPLETIONS, _new_prompt(500, 12, n=count, ignore_eos=True, **fields))


@_scenario(MAX_CHOICES, "choices", _MODEL)
def plain_rows(size: int) -> Play:
    return _rows(size)


@_scenario(MAX_CHOICES, "choices", _MODEL)
def penalized_rows(size: int) -> Play:
    return _rows(size, repetition_penalty=1.1, frequency_penalty=0.1)


@_scenario(VOCAB_SIZE, "biases", _MODEL)
def biased_rows(size: int) -> Play:
    return _rows(logit_bias=_biases(size))
