"""The schemas that pydantic and zod emit.

zod_schemas.json has an object with one field, `value`, for each type. "zod4" ones are from `z.toJSONSchema` of zod
4.7.0 for draft 7, and "zod3" ones from zod-to-json-schema 3.25.2.
"""

import datetime
import enum
import ipaddress
import json
import uuid
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
import pydantic
import pytest
from jsonschema import Draft202012Validator, validators
from pydantic import BaseModel, Field

from baton_shared.errors import RequestError
from tests.replies import model, object_of, parse, tool


class Colour(enum.Enum):
    RED = "red"
    BLUE = "dark blue"


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int = 9


class Dog(BaseModel):
    kind: Literal["dog", "puppy"]


class Tree(BaseModel):
    child: "Tree | None" = None


TYPES = {  # each with a value that has to be allowed
    "path": (Path, "/a/b"),
    "uuid4": (pydantic.UUID4, "12345678-1234-4234-8234-123456789012"),
    "decimal": (Decimal, 1.5),
    "money": (Annotated[Decimal, Field(max_digits=5, decimal_places=2)], 1.5),
    "bytes": (bytes, "ab"),
    "secret": (pydantic.SecretStr, "ab"),
    "by_enum": (dict[Colour, int], {"dark blue": 1, "red": 2}),
    "by_uuid": (dict[uuid.UUID, bool], {"12345678-1234-4234-8234-123456789012": True}),
    "pet": (Annotated[Cat | Dog, Field(discriminator="kind")], {"kind": "puppy"}),
    "int64": (Annotated[int, Field(ge=-(2**63), le=2**63 - 1)], 9 * 10**18),
    "float32": (Annotated[float, Field(ge=-3.4e38, le=3.4e38)], 2.5),
    "tuple": (tuple[int, str], [1, "a"]),
    "set": (set[bool], [True]),
    "duration": (datetime.timedelta, "P1DT2H"),
    "ipv6": (ipaddress.IPv6Address, "fe80::1"),
    "network": (pydantic.IPvAnyNetwork, "10.0.0.0/8"),
    "json": (pydantic.Json[list[int]], "[1]"),
    "tree": (Tree, {"child": {"child": None}}),
}
SCHEMAS = {name: pydantic.create_model("M", value=(kind, ...)).model_json_schema() for name, (kind, _) in TYPES.items()}
SCHEMAS |= json.loads(Path(__file__).with_name("zod_schemas.json").read_text())
# Earlier versions of zod 4 begin the pattern of email() with these lookaheads.
SCHEMAS["dots"] = object_of(value={"type": "string", "pattern": r"^(?!\.)(?!.*\.\.)[a.]{1,6}@b$"})
NOT_ENFORCED = {"set": "uniqueItems", "zod3 set": "uniqueItems"}
NOT_ENFORCED |= dict.fromkeys(["zod3 word", "zod4 word", "zod4 duration"], "pattern")
# A random walk seldom ends for these, or the validator cannot read their patterns.
EXAMPLES = {"zod3 starts": "a-/.b", "zod4 starts": "a-/.b", "zod3 emoji": "\U0001f600", "zod4 emoji": "\U0001f600"}
EXAMPLES |= {"zod3 any": [1], "zod4 any": [1], "zod4 json": {"a": [None]}}
SYNTAXES = ["qwen3", "qwen3_coder", "gemma4_v5"]


def plan_for(family, schema, strict, prompt="</think>"):
    tools = [tool("f", schema, strict=strict)]
    return model(family).plan(tools, prompt=prompt, tool_choice="required", parallel_calls=False)


@pytest.mark.slow
@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("family", SYNTAXES)
def test_calls_fit_every_generated_schema(family, strict):
    subject, rng = model(family), np.random.default_rng(0)
    for name, schema in SCHEMAS.items():
        plan = plan_for(family, schema, strict)
        if strict and name in NOT_ENFORCED:
            with pytest.raises(RequestError, match=f"in the tool 'f'.*{NOT_ENFORCED[name]}"):
                plan.grammar()
            continue
        matcher = subject.grammars.compile(plan.grammar())
        if name in EXAMPLES:
            prompt, reply = subject.turn([("f", {"value": EXAMPLES[name]})], reasoning="Why.")
            assert subject.accepts(plan_for(family, schema, strict, prompt), reply), name
            continue
        [(_, arguments)] = parse(plan, [subject.walk(plan, matcher, rng)])[2]
        if name not in NOT_ENFORCED and (strict or name != "float32"):
            assert validators.validator_for(schema, Draft202012Validator)(schema).is_valid(arguments), (name, arguments)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("family", SYNTAXES)
def test_ordinary_values_of_pydantic_types_are_allowed(family, strict):
    for name, (_, value) in TYPES.items():
        if not (strict and name in NOT_ENFORCED):
            prompt, reply = model(family).turn([("f", {"value": value})], reasoning="Why.")
            assert model(family).accepts(plan_for(family, SCHEMAS[name], strict, prompt), reply), name


def test_a_response_format_is_refused_only_if_it_is_strict():
    subject = model("smollm2")
    assert subject.accepts(subject.plan(schema=SCHEMAS["set"]), '{"value": [true]}')
    assert not subject.accepts(subject.plan(schema=SCHEMAS["set"]), '{"value": [1]}')
    with pytest.raises(RequestError, match="uniqueItems"):
        subject.plan(schema=SCHEMAS["set"], is_schema_strict=True).grammar()


def test_options_that_share_a_tag_are_not_taken_for_a_discriminated_union():
    schema = {"oneOf": [object_of(kind={"enum": ["a", "b"]}), object_of(kind={"const": "b"})]}
    with pytest.raises(RequestError, match="oneOf"):
        model("smollm2").plan(schema=schema, is_schema_strict=True).grammar()
