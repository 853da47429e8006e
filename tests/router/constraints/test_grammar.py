import json
import re

import numpy as np
import pytest
from jsonschema import Draft202012Validator

from baton_shared.errors import RequestError
from tests.replies import QUESTION, model, object_of, parse, tool

FAMILIES = [
    *("qwen3", "qwen3_6", "llama3_1", "mistral_7b_v0_3", "mistral_medium_3_5", "deepseekv3_v2", "deepseekv3_v5"),
    *("deepseekv4_1_flash", "glm4moe", "glm5", "gemma4_v5", "gptoss", "granite3", "lfm2_2_5_v3"),
]
NOT_JSON = ["qwen3_coder", "glm5", "deepseekv4_1_flash", "gemma4_v5", "lfm2_2_5_v3"]
TOKENS = ["usual", pytest.param("special", marks=pytest.mark.slow), pytest.param("spelled", marks=pytest.mark.slow)]

STRING, NULL = {"type": "string"}, {"type": "null"}
DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}
TREE = object_of(["children"], children={"type": "array", "items": {"$ref": "#/$defs/tree"}, "maxItems": 1}, size=DIGIT)
SCHEMAS = {
    "scalars": object_of(
        ["b", "d"],
        a=STRING,
        b=DIGIT,
        c={"type": "boolean"},
        d={"type": "number", "exclusiveMinimum": 0.5, "maximum": 2},
        e={"enum": ["on", "once", "12"]},
        f={"const": 7},
    ),
    "strings": object_of(
        short={"type": "string", "minLength": 2, "maxLength": 4},
        code={"type": "string", "pattern": r"^[A-Z]{2}-\d$|^none$"},
        link={"type": "string", "pattern": "^http://", "maxLength": 12},
        id={"type": "string", "format": "uuid"},
        host={"type": "string", "format": "ipv4"},
    ),
    "unions": object_of(
        note={"anyOf": [{"type": "string", "maxLength": 5}, NULL], "description": "Optional."},
        mode={"type": ["string", "null"], "enum": ["a", None]},
        tags={"oneOf": [{"type": "string", "minLength": 2}, {"type": "array", "items": DIGIT, "minItems": 1}]},
        level={"enum": ["low", 3, True]},
        same={"$ref": "#/properties/mode"},
    ),
    "nested": object_of(
        ["tree"],
        tree={"$ref": "#/$defs/tree"},
        rows={"type": "array", "items": object_of(["y"], y=STRING, x=DIGIT), "minItems": 2, "maxItems": 3},
        counts={"type": "object", "additionalProperties": DIGIT, "propertyNames": STRING},
    )
    | {"$defs": {"tree": TREE}, "$schema": "http://json-schema.org/draft-07/schema#"},
    "free": {"type": "object", "properties": {"a": DIGIT}, "required": ["b"], "additionalProperties": NULL},
    "none": object_of(),
}
TOOLS = [tool(name, schema, strict=True) for name, schema in SCHEMAS.items()]
LOOSE_TOOLS = [tool(name, schema) for name, schema in SCHEMAS.items()]


def validate(value, schema):
    Draft202012Validator(schema, format_checker=Draft202012Validator.FORMAT_CHECKER).validate(value)


def walks(subject, plan, count):
    matcher, rng = subject.grammars.compile(plan.grammar()), np.random.default_rng(0)
    for _ in range(count):
        reply = subject.walk(plan, matcher, rng)
        yield reply, *parse(plan, list(reply))


def check_required_calls(subject, count, tools=TOOLS):
    plan = subject.plan(tools, tool_choice="required")
    for reply, _, text, calls in walks(subject, plan, count):
        assert calls and not text, reply
        for name, arguments in calls:
            validate(arguments, SCHEMAS[name])


@pytest.mark.parametrize("tokens", TOKENS)
@pytest.mark.parametrize("name", [*FAMILIES, "minicpm5"])
def test_required_calls_fit_their_schemas(name, tokens):
    check_required_calls(model(name, tokens), 8)


@pytest.mark.parametrize("name", FAMILIES)
def test_required_calls_of_tools_that_are_not_strict_fit_their_schemas(name):
    check_required_calls(model(name), 8, LOOSE_TOOLS)


@pytest.mark.slow
@pytest.mark.parametrize("name", NOT_JSON)
def test_many_required_calls_fit_their_schemas(name):
    check_required_calls(model(name), 100)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_named_tool_is_called_once(name):
    plan = model(name).plan(TOOLS, tool_choice="required", tool_names=frozenset({"unions"}))
    for reply, _, text, calls in walks(model(name), plan, 5):
        assert [call[0] for call in calls] == ["unions"] and not text, reply
        validate(calls[0][1], SCHEMAS["unions"])
    if name not in ("llama3_1", "gptoss"):
        prompt, reply = model(name).turn([("none", {})] * 2, reasoning="Why.")
        plan = model(name).plan(TOOLS, prompt=prompt, tool_choice="required", parallel_calls=False)
        assert not model(name).accepts(plan, reply)


@pytest.mark.parametrize("name", FAMILIES)
def test_strict_tools_leave_the_model_free_to_answer(name):
    plan = model(name).plan([*TOOLS[:1], tool("loose", {"type": "object", "not": {}})])
    for reply, _, _, calls in walks(model(name), plan, 8):
        for called, arguments in calls:
            assert called in ("scalars", "loose"), reply
            validate(arguments, SCHEMAS.get(called, {}))
    prompt, answer = model(name).turn(text="No tool is needed.", reasoning="Why.")
    assert model(name).accepts(model(name).plan(TOOLS, prompt=prompt), answer)
    prompt, bad_call = model(name).turn([("none", {"a": 1})], reasoning="Why.")
    assert not model(name).accepts(model(name).plan(TOOLS, prompt=prompt), bad_call)


@pytest.mark.parametrize("tokens", TOKENS)
@pytest.mark.parametrize("name", FAMILIES)
def test_the_grammar_allows_calls_as_the_template_writes_them(name, tokens):
    calls = [
        (
            "nested",
            {
                "tree": {"children": [{"size": 1}], "size": 2},
                "rows": [{"y": "a b", "x": 1}, {"x": 2}],
                "counts": {"k": 1},
            },
        ),
        ("scalars", {"a": "two\nlines <b>", "c": True, "d": 1.5, "e": "12", "f": 7}),
        ("unions", {"note": None, "mode": "a", "tags": [1, 2], "level": 3, "same": None}),
        ("unions", {"note": "nulls", "mode": None, "tags": "ab", "level": "low", "same": "a"}),
        ("none", {}),
    ]
    if name.startswith("lfm2"):  # its grammar asks for JSON values, where this template prints Python's
        calls = [calls[0], calls[-1]]
    subject = model(name, tokens)
    for some in [[call] for call in calls] if name in ("llama3_1", "gptoss") else [calls]:
        prompt, reply = subject.turn(some, reasoning="Why.")
        reply = re.sub(r', "id": "call\d+"', "", reply)  # the API mints ids
        for choice in ("required", "auto"):
            assert subject.accepts(subject.plan(TOOLS, prompt=prompt, tool_choice=choice), reply), reply
        mixed = [*LOOSE_TOOLS[::2], *TOOLS[1::2]]
        for tools in (LOOSE_TOOLS, mixed):
            assert subject.accepts(subject.plan(tools, prompt=prompt, tool_choice="required"), reply), reply


@pytest.mark.parametrize("name", [*FAMILIES, "smollm2"])
def test_the_answer_fits_the_response_format(name):
    for schema in ({"type": "object"}, SCHEMAS["nested"], {"type": "array", "items": STRING, "maxItems": 3}):
        for reply, _, text, calls in walks(model(name, "spelled"), model(name, "spelled").plan(schema=schema), 3):
            assert not calls, reply
            validate(json.loads(text), schema)


@pytest.mark.parametrize("name", FAMILIES)
def test_with_tools_and_a_format_the_reply_is_calls_or_json(name):
    subject, schema = model(name), object_of(answer=STRING)
    plan = subject.plan(TOOLS[-1:], schema=schema)
    replies = list(walks(subject, plan, 10))
    for _, _, text, calls in replies:
        assert bool(text) != bool(calls)
        if text:
            validate(json.loads(text), schema)
    for prompt, reply in (subject.turn([], '{"answer": "a"}', "Why."), subject.turn([("none", {})], "", "Why.")):
        reply = re.sub(r', "id": "call\d+"', "", reply).lstrip(" " * (name == "mistral_7b_v0_3"))
        assert subject.accepts(subject.plan(TOOLS[-1:], prompt=prompt, schema=schema), reply), reply


@pytest.mark.parametrize(
    ("name", "controls", "allowed", "refused"),
    [
        ("smollm2", {}, ["{}"], [" {}", "<think></think>{}", "{} ", "[]"]),
        ("qwen3", {}, ["{}", "<think>\nWhy {\n</think>\n\n{}"], ["Why</think>{}", "<think>Why"]),
        ("qwen3", {"enable_thinking": False}, ["{}"], ["<think></think>{}"]),
        ("qwen3", {"thinking": False}, ["{}"], ["<think></think>{}"]),
        ("qwen3", {"thinking": False, "enable_thinking": True}, ["{}", "<think></think>{}"], []),
        ("qwen3_thinking_2507", {}, ["Why\n</think>\n\n{}"], ["{}", "Why</think>\n\n\n{}"]),
    ],
)
def test_json_begins_at_once_or_after_reasoning(name, controls, allowed, refused):
    plan = model(name).plan(controls=controls, schema={"type": "object"})
    assert [reply for reply in allowed + refused if model(name).accepts(plan, reply)] == allowed


def test_whitespace_in_json_is_bounded():
    plan = model("smollm2").plan(schema={"type": "object", "x-guidance": {"whitespace_pattern": r"\s+"}})
    assert model("smollm2").accepts(plan, json.dumps({"a": {"b": [1, 2]}}, indent=4))
    for space in ("  ", "\n\n", "\n" + " " * 41, "\n \n "):
        assert not model("smollm2").accepts(plan, "{" + space + "}")


@pytest.mark.parametrize(
    ("schema", "reason"),
    [
        ({"type": "nothing"}, "nothing"),
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}, "uniqueItems"),
        ({"not": STRING}, "not"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "oneOf"),
        ({"type": "string", "pattern": "(?=a)"}, "look"),
        ({"type": "string", "minLength": 2, "maxLength": 1}, "Unsatisfiable"),
        ({"$ref": "other.json"}, "does not start with #/"),
        ({"$ref": "#/nowhere"}, "leads nowhere"),
        ({"enum": [str(number) for number in range(100_000)]}, "larger than 512 KiB"),
    ],
)
@pytest.mark.parametrize("name", ["qwen3", *NOT_JSON])
def test_a_strict_schema_that_cannot_be_enforced_in_full_is_refused(name, schema, reason):
    as_tool = model(name).plan([tool("f", object_of(a=schema), strict=True)], tool_choice="required")
    as_answer = model(name).plan(schema=schema, is_schema_strict=True)
    for plan, param in ((as_answer, "response_format"), (as_tool, "tools")):
        with pytest.raises(RequestError, match=reason) as refusal:
            plan.grammar()
        assert (refusal.value.status, refusal.value.param) == (400, param)


@pytest.mark.parametrize(
    ("name", "parameters", "reason"),
    [
        ("qwen3_coder", {"type": "object", "minProperties": 1}, "minProperties"),
        ("qwen3_coder", object_of(a={"type": ["string", "integer"], "minimum": 1}), "minimum"),
        ("gemma4_v5", object_of(a={"const": [1]}), "const"),
        ("lfm2_2_5_v3", object_of(**{"a b": STRING}), "cannot spell"),
        ("glm5", STRING, "not one object"),
    ],
)
def test_what_a_call_syntax_cannot_enforce_is_refused(name, parameters, reason):
    with pytest.raises(RequestError, match=f"in the tool 'f'.*{reason}"):
        model(name).plan([tool("f", parameters, strict=True)], tool_choice="required").grammar()


def chain(length):
    definitions = {str(number): object_of(a={"$ref": f"#/$defs/{number + 1}"}) for number in range(length)}
    return object_of(a={"$ref": "#/$defs/0"}) | {"$defs": definitions | {str(length): NULL}}


@pytest.mark.parametrize(
    ("name", "parameters", "reason"),
    [
        ("qwen3", chain(1000), "too many definitions"),
        ("qwen3", {"required": [str(number) for number in range(50_000)]}, "more than 5000 parts"),
        ("qwen3", object_of(a={"const": dict.fromkeys(map(str, range(30_000)), 1)}), "more than 5000 parts"),
        ("qwen3", object_of(a={"pattern": "a?" * 1001}), "longer than 2000"),
        ("gemma4_v5", {"properties": {f"a{number}": True for number in range(501)}}, "more than 500 properties"),
    ],
)
def test_a_schema_that_could_overflow_the_stack_is_refused(name, parameters, reason):
    with pytest.raises(RequestError, match=reason):
        model(name).plan([tool("f", parameters)], tool_choice="required").grammar()


@pytest.mark.parametrize("name", ["qwen3", "qwen3_coder", "gemma4_v5"])
def test_schemas_near_the_limits_work(name):
    subject = model(name, "spelled")
    deep = subject.plan([tool("f", chain(190))], tool_choice="required")
    assert len(subject.allowed(subject.grammars.compile(deep.grammar())))
    prompt, reply = subject.turn([("f", {"a": "short"})], reasoning="Why.")
    long_text = object_of(a={"type": "string", "minLength": 1, "maxLength": 100_000})
    assert subject.accepts(subject.plan([tool("f", long_text)], prompt=prompt, tool_choice="required"), reply)


def random_schema(rng, depth):
    """Keywords with values that are right for them or not."""
    junk = [
        None,
        True,
        False,
        0,
        -1,
        2,
        1.5,
        2.0,
        "",
        "a",
        "#",
        "^a",
        "date",
        [],
        {},
        ["a"],
        ["string", "null"],
        [1, "a"],
    ]
    junk += ["string", "object", "array", "integer", "#/properties/a", "a/\n(", 10**30]
    schema = {}
    for _ in range(rng.integers(4)):
        kind = rng.integers(5) if depth else 0
        if kind < 2:
            keywords = ["type", "type", "enum", "const", "$ref", "required", "pattern", "format", "minLength"]
            keywords += ["maxLength", "minItems", "maxItems", "minimum", "items", "properties", "anyOf", "$id"]
            schema[str(rng.choice(keywords))] = junk[rng.integers(len(junk))]
        elif kind == 2:
            schema["properties"] = {key: random_schema(rng, depth - 1) for key in "ab"}
        elif kind == 3:
            schema[str(rng.choice(["items", "additionalProperties"]))] = random_schema(rng, depth - 1)
        else:
            options = [random_schema(rng, depth - 1) for _ in range(rng.integers(3))]
            schema[str(rng.choice(["anyOf", "oneOf", "allOf"]))] = options
    return schema


@pytest.mark.parametrize("name", ["llama3_1", *NOT_JSON])
def test_any_schema_gives_a_grammar_or_a_refusal(name):
    rng, outcomes = np.random.default_rng(1), set()
    for _ in range(150):
        parameters = random_schema(rng, 2) if rng.random() < 0.3 else object_of(a=random_schema(rng, 2))
        try:
            model(name).plan([tool("f", parameters)], tool_choice="required", prompt="").grammar()
            outcomes.add("grammar")
        except RequestError:
            outcomes.add("refusal")
    assert outcomes == {"grammar", "refusal"}


def valid_schema(rng, depth):
    def pick(options):
        return options[rng.integers(len(options))]

    values = ["a", "1", "null", "", " 2", "[", 1, 1.5, True, None, [1], {"a": 1}]
    makers = {
        "enum": lambda: [pick(values) for _ in range(3)],
        "required": lambda: [pick("ac")],
        **dict.fromkeys(["maxLength", "minimum", "minItems", "maxItems"], lambda: pick([1, 2])),
    }
    if depth:
        makers["properties"] = lambda: {key: valid_schema(rng, depth - 1) for key in "ab"}
        makers |= dict.fromkeys(["items", "additionalProperties"], lambda: valid_schema(rng, depth - 1))
        makers |= dict.fromkeys(["anyOf", "oneOf"], lambda: [valid_schema(rng, depth - 1) for _ in range(2)])
    types = sorted({pick(["string", "string", "null", "boolean", "integer", "array", "object"]) for _ in range(2)})
    keyword = pick(list(makers))
    return {"type": types, keyword: makers[keyword]()}


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("name", ["qwen3", *NOT_JSON])
def test_calls_fit_random_schemas(name, strict):
    rng, num_checked = np.random.default_rng(2), 0
    for _ in range(40):
        schema = object_of(a=valid_schema(rng, 2))
        options = {"prompt": "</think>", "tool_choice": "required", "parallel_calls": False}
        try:
            model(name).plan([tool("f", schema, strict=True)], **options).grammar()
        except RequestError:
            continue
        plan = model(name).plan([tool("f", schema, strict=strict)], **options)
        for reply, _, _, calls in walks(model(name), plan, 2):
            assert calls, reply
            validate(calls[0][1], schema)
            num_checked += 1
    assert num_checked > 30


@pytest.mark.parametrize(
    ("tools", "options", "reason"),
    [
        ([], {"tool_choice": "required"}, "no tool to call"),
        (TOOLS, {"tool_choice": "required", "tool_names": frozenset({"other"})}, "'other', which is not in tools"),
        (
            [],
            {
                "schema": {},
                "messages": [QUESTION, {"role": "assistant", "content": "{"}],
                "controls": {"continue_final_message": True},
            },
            "prefilled answer",
        ),
    ],
)
def test_constraints_that_cannot_be_met_are_refused(tools, options, reason):
    with pytest.raises(RequestError, match=reason):
        model("qwen3").plan(tools, **options)
