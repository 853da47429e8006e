"""Walks the request types of the official clients. Each field changes what happens, is refused, or is listed here.

A client's new field fails this test until someone has decided which of the three it is.
"""

import collections.abc
import types
import typing
from typing import Required, get_args, get_origin

import pytest
from anthropic.types import message_create_params as messages
from anthropic.types.beta import message_create_params as beta_messages
from msgspec.structs import replace
from openai.types import completion_create_params as completions
from openai.types.chat import completion_create_params as chat
from openai.types.responses import response_create_params as responses
from typing_extensions import get_type_hints, is_typeddict

from baton_router.intake.service import IntakeService
from tests.router.apis.scripted import BODIES, CHAT, COMPLETIONS, MESSAGES, RESPONSES, WEATHER, tools_for

# `name` stands for every field of that name, `Type.name` for one, and `Type` for all of a type's fields.
# Whatever lies within such a field is harmless too.
HARMLESS = {
    "Baton caches every prompt without being told how": """
        cache_control prompt_cache_breakpoint prompt_cache_key prompt_cache_retention diagnostics
        PromptCacheOptions.mode PromptCacheOptions.ttl comparison_response_id
    """,
    "It is for the vendor's accounts, routing or records": """
        user metadata safety_identifier service_tier inference_geo user_profile_id workspace_id billing_policy betas
        access_programs storage_routing CompletionCreateParamsStreaming.store include_obfuscation
    """,
    "It changes only how soon the same answer comes": "speed prediction eager_input_streaming server_timeout_minutes",
    "It applies only to something that Baton refuses or never does": """
        background_options max_tool_calls fallbacks fallback_credit_token toolset_name block_binding async caller
        ResponseCreateParamsStreaming.image
    """,
    "It describes an earlier turn, and a chat template has no place for it": """
        phase annotations citations signature encrypted_content encrypted_stdout ResponseOutputTextParam.logprobs
        Message.status ResponseOutputMessageParam.id ResponseOutputMessageParam.status ResponseReasoningItemParam.id
        ResponseReasoningItemParam.status ResponseFunctionToolCallParam.id ResponseFunctionToolCallParam.status
        FunctionCallOutput.name FunctionCallOutput.namespace FunctionCallOutput.status
        ResponseCustomToolCallParam.id ResponseCustomToolCallOutputParam.id ResponsesCustomToolCallOutputItemParam.id
        ResponsesCustomToolCallOutputItemParam.status LocalShellCall.id LocalShellCall.status
        LocalShellCallOutput.status ShellCall.id ShellCall.status ShellCall.environment ShellCallOutput.id
        ShellCallOutput.max_output_length ApplyPatchCall.id ApplyPatchCall.status ApplyPatchCallOutput.id
        McpCall.server_label McpCall.approval_request_id McpCall.status
    """,
    "It is a hint of style that only the vendor's models were trained on": "verbosity",
    "Reasoning is always returned in full": "display generate_summary Reasoning.summary",
    "A schema is enforced, and is not shown to the model": """
        JSONSchema.name JSONSchema.description
        ResponseFormatTextJSONSchemaConfigParam.name ResponseFormatTextJSONSchemaConfigParam.description
    """,
    "The model sees all of the input and all tools, and an input that does not fit is an error": """
        truncation defer_loading BetaClearToolUses20250919EditParam BetaThinkingTurnsParam ToolSearchToolParam
    """,
    "The tool is left out, and the reply's list of tools says so": "WebSearchToolParam WebSearchPreviewToolParam",
}
HARMLESS_NAMES = frozenset(" ".join(HARMLESS.values()).split())

SAMPLES = {int: [1, 2], float: [0.5, 1.0], bool: [True, False]}
LISTS = (list, collections.abc.Iterable, collections.abc.Sequence)


def members(kind):
    if get_origin(kind) in (typing.Union, types.UnionType):
        return [each for member in get_args(kind) for each in members(member)]
    return [] if kind is type(None) else [kind]


def is_list(kind):
    return get_origin(kind) in LISTS or "SequenceNotStr" in str(get_origin(kind))


def samples(union):
    """Some values of a type, in which every object has only its required fields."""
    values = []
    for kind in members(union):
        if is_typeddict(kind):
            hints, marked = get_type_hints(kind), get_type_hints(kind, include_extras=True)
            needed = [name for name in hints if get_origin(marked[name]) is Required or name == "schema"]
            values.append({name: samples(hints[name])[0] for name in needed})
        elif is_list(kind):
            values += [[each] for each in samples(get_args(kind)[0])]
        elif get_origin(kind) is typing.Literal:
            values += get_args(kind)
        elif get_origin(kind) is dict and get_args(kind)[1] is int:
            values.append({"5": 1})
        elif get_origin(kind) is dict:
            values += [{"type": "object", "title": title} for title in "ab"]
        else:
            values += SAMPLES.get(kind, ["a", "b"])
    return values


def objects_in(union, place):
    """Each kind of object that a field may hold, with the function that puts one in a body."""
    for kind in members(union):
        if is_typeddict(kind):
            yield kind, place
        elif is_list(kind):
            yield from objects_in(get_args(kind)[0], lambda item: place([item]))


class Walk:
    """Sets each field to several values, and sees whether the router does anything different."""

    def __init__(self, router, path, started):
        self.router, self.path, self.started = router, path, started
        self.visited = set()
        self.verdicts = {"honoured": set(), "refused": set(), "ignored": set()}

    async def outcome(self, body):
        """What the router made of the body, or None if it refused it."""
        reply = await self.router.http.post(self.router.url + self.path, json=body)
        if reply.status_code != 200:
            assert reply.status_code in (400, 404), reply.text
            return None
        request, sampling = self.started[-1], self.router.rendered.sampling
        seed = request.options.seed
        asked = (request.source, request.constraints, request.stops, replace(sampling, seed=seed))
        return repr((asked, [reply.text.count(text) for text in ("data: ", "Hello", '"usage"', '"store":true')]))

    async def visit(self, kind, place, least, within=""):
        """`place` puts an object of this kind in a body, and `least` is one with no optional fields."""
        if (within, kind) in self.visited or kind.__name__ in HARMLESS_NAMES:
            return
        self.visited.add((within, kind))
        plain = await self.outcome(place(least))
        if plain is None:
            return  # it is refused with all of its fields
        for name, union in get_type_hints(kind).items():
            field = f"{kind.__name__}.{name}"
            if {name, field} & HARMLESS_NAMES or name == "type":
                continue

            def with_field(value, name=name):
                return place(least | {name: value})

            values, inner = samples(union), list(objects_in(union, with_field))
            outcomes = {await self.outcome(with_field(value)) for value in values}
            if outcomes - {plain, None} or values == [least.get(name)]:
                self.verdicts["honoured"].add(field)
            elif None in outcomes:
                self.verdicts["refused"].add(field)
            elif not inner or any(isinstance(value, str) for value in values):
                self.verdicts["ignored"].add(field)
            for inner_kind, inner_place in inner:
                await self.visit(inner_kind, inner_place, samples(inner_kind)[0], field)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("path", "kind", "honoured", "refused"),
    [
        (CHAT, chat.CompletionCreateParamsStreaming, "JSONSchema.strict", "audio"),
        (COMPLETIONS, completions.CompletionCreateParamsStreaming, "CompletionCreateParamsStreaming.seed", "suffix"),
        (RESPONSES, responses.ResponseCreateParamsStreaming, "Reasoning.context", "context_management"),
        (MESSAGES, messages.MessageCreateParamsStreaming, "ToolResultBlockParam.is_error", "container"),
        (MESSAGES, beta_messages.MessageCreateParamsStreaming, "BetaToolParam.input_examples", "thread"),
    ],
    ids=["chat", "completions", "responses", "messages", "beta messages"],
)
async def test_every_field_is_honoured_refused_or_listed_as_harmless(serve, monkeypatch, path, kind, honoured, refused):
    router = await serve(served_model_name=("tiny",))
    started, start = [], IntakeService.start
    monkeypatch.setattr(IntakeService, "start", lambda *args: started.append(args[1]) or start(*args))
    least = BODIES[path] | {"stream": True, "logprobs": path == CHAT or None}
    if path != COMPLETIONS:
        least["tools"] = tools_for(path, WEATHER | {"name": "a"}, WEATHER | {"name": "b"})
    walk = Walk(router, path, started)
    await walk.visit(kind, lambda body: body, least)
    assert not walk.verdicts["ignored"], sorted(walk.verdicts["ignored"])
    assert honoured in walk.verdicts["honoured"]
    assert f"{kind.__name__}.{refused}" in walk.verdicts["refused"]
