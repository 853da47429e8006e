"""Whatever history and tools an agent sends, every real template shows each call, result and field in its place."""

import copy
import enum
import itertools
import json
import random
import re
from functools import cache
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, Field

from baton_shared.errors import RequestError
from baton_shared.rendering.chat import Chat
from tests.shared.rendering.test_real_templates import QUICK, say
from tests.templates import TEMPLATE_NAMES, real_template, small_renderer

every_template = pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in QUICK else pytest.mark.slow) for name in TEMPLATE_NAMES]
)


@cache
def renderer(name):
    return small_renderer(real_template(name))


def lists_tools(name):
    return renderer(name).template(Chat(messages=[]).controls).may_read("tools")


def prompt(name, messages, tools=()):
    chat = Chat(messages=messages, tools=list(tools))
    before = copy.deepcopy(chat)
    text = renderer(name).render_text(chat)
    assert chat == before
    return text


def tool(name, parameters=None, **fields):
    return {
        "type": "function",
        "function": {"name": name, **fields, **({"parameters": parameters} if parameters else {})},
    }


def call(call_id, name, text):
    return {
        "id": call_id,
        "type": "function",
        "function": {
            "name": name,
            "arguments": json.dumps({"text": text, "more": [None, {"a": 1.5, "b": [True]}, {}], "none": None}),
        },
    }


NAMES = ["tool_a", "tool_b", "tool_c"]
TOOLS = [tool(name, {"type": "object", "properties": {"text": {"type": "string"}}}, description="") for name in NAMES]


class History:
    """A random valid history. Each text is a numbered word, and a result has the number of its call."""

    def __init__(self, rng, has_calls):
        self.rng, self.numbers, self.messages = rng, itertools.count(100), []
        self.tool_names = {}  # by the call's number
        self.reuses_ids = rng.random() < 0.3
        for role in rng.choice([[], ["system"], ["system"], ["developer"], ["system", "developer"]]):
            self.messages.append(say(role, self.content("Rule")))
        # A history that starts with another step than the user's is one that was compacted.
        steps = [self.user, self.user, self.answer, self.note] + [self.round] * 3 * has_calls
        if has_calls and rng.random() < 0.15:
            self.messages.append(say("tool", f"Lone{next(self.numbers)}", tool_call_id="call_that_was_cut"))
        for step in rng.choices(steps, k=rng.randint(1, 7)):
            step()

    def content(self, word, may_be_empty=False):
        texts = [f"{word}{next(self.numbers)}" for _ in range(2)]
        parts = [{"type": "text", "text": text} for text in texts]
        return self.rng.choice([texts[0], texts[0], parts, *(["", [], None] if may_be_empty else [])])

    def user(self):
        self.messages.append(say("user", self.content("User", may_be_empty=True)))

    def note(self):
        self.messages.append(say(self.rng.choice(["system", "developer"]), self.content("Rule")))

    def assistant(self, content):
        fields = self.rng.choice([{}, {"reasoning_content": "Hmm."}])
        self.messages.append(say("assistant", content) | fields)
        return self.messages[-1]

    def answer(self):
        self.assistant(self.content("Answer", may_be_empty=True))

    def round(self):
        calls, results = [], []
        for index in range(self.rng.randint(1, 3)):
            number = next(self.numbers)
            call_id = f"call_{index}" if self.reuses_ids else f"toolu_{number:024}"
            self.tool_names[number] = self.rng.choice(NAMES)
            calls.append(call(call_id, self.tool_names[number], f"Call{number}"))
            results.append(say("tool", self.rng.choice([f"Result{number}"] * 5 + [""]), tool_call_id=call_id))
        self.assistant(self.rng.choice([None, "", "Let me see."]))["tool_calls"] = calls
        if self.rng.random() < 0.15:  # the user typed while the tools ran
            results.append(say("user", self.content("User")))
        self.rng.shuffle(results)
        self.messages += results


def words(kinds, text):
    return re.findall(rf"(?:{kinds})\d{{3}}", text)


@every_template
def test_each_call_result_and_text_of_a_random_history_is_in_its_place(name):
    has_calls = lists_tools(name) or name.startswith("deepseek")
    for seed in range(120):
        history = History(random.Random(seed), has_calls)
        sent = json.dumps(history.messages)
        tools = TOOLS if lists_tools(name) and seed % 4 else []
        try:
            text = prompt(name, history.messages, tools)
        except RequestError as error:
            pytest.fail(f"{error} {sent}")
        assert not tools or all(tool_name in text for tool_name in NAMES), sent
        for kinds in ("User|Lone", "Call"):
            assert words(kinds, text) == words(kinds, sent), sent
        assert sorted(words("Rule", text)) == words("Rule", sent), sent
        # Some templates leave out the text beside a call, and an answer is joined to a call that follows it.
        kept = [one for one, after in itertools.pairwise(history.messages) if after["role"] == "user"]
        assert set(words("Answer", json.dumps(kept))) <= set(words("Answer", text)), sent
        assert words("Result", text) == sorted(words("Result", sent)), sent
        for result in words("Result", text):
            number = int(result[-3:])
            assert f"Call{number}" in text[: text.index(result)], sent
            if name.startswith(("gptoss", "muse")) or "<|tool_response>response:" in text:  # results name their tool
                assert re.findall("tool_[abc]", text[: text.index(result)])[-1] == history.tool_names[number], sent


def test_a_call_without_a_result_does_not_take_the_next_calls():
    calls = [call("a", "tool_a", "A"), call("b", "tool_b", "B")]
    messages = [say("user", "Go"), say("assistant", None, tool_calls=calls), say("tool", "ForB", tool_call_id="b")]
    assert re.findall("<tool_response>\n(.*)\n", prompt("qwen3", messages)) == ["(no result)", "ForB"]


@pytest.mark.parametrize("name", ["gemma4", "mistral_nemo"])
@pytest.mark.parametrize("ids", [(None, None), ("same", "same")])
def test_calls_without_distinct_ids_are_matched_by_position(name, ids):
    def messages(first, second):
        calling = say("assistant", None, tool_calls=[call(first, "tool_a", "A"), call(second, "tool_b", "B")])
        return [say("user", "Go"), calling, say("tool", "1", tool_call_id=first), say("tool", "2", tool_call_id=second)]

    assert prompt(name, messages(*ids)) == prompt(name, messages("call_1_0", "call_1_1"))


class Color(enum.StrEnum):
    RED = "value_red"
    BLUE = "value_blue"


class Address(BaseModel):
    field_street: str
    field_floor: int | None = None
    field_color: Color = Color.RED


class Cat(BaseModel):
    field_kind: Literal["value_cat"]
    field_lives: int


class Dog(BaseModel):
    field_kind: Literal["value_dog"]
    field_bark: float | str


class Tree(BaseModel):
    field_label: str
    field_children: list["Tree"] = []


def model(annotation, default=...):
    namespace = {"__annotations__": {"field_it": annotation}, "field_it": default}
    return type("Arguments", (BaseModel,), namespace).model_json_schema()


def zod(schema, **keywords):
    properties = {"field_it": schema}
    return {
        "type": "object",
        "properties": properties,
        "required": ["field_it"],
        "additionalProperties": False,
    } | keywords


POINT = {"type": "object", "properties": {"field_x": {"type": "number"}}, "additionalProperties": False}
SCHEMAS = [
    Tree.model_json_schema(),
    *map(model, [Address, list[Address], dict[str, Address], tuple[Address, Cat], list[Color], Tree, Address | Cat]),
    model(Address | None, None),
    model(Color | None, None),
    model(list[list[Address]] | None, None),
    model(Literal[7001, 7002], 7001),
    model(Annotated[Cat | Dog, Field(discriminator="field_kind")] | None, None),
    zod({"type": ["object", "null"], "properties": POINT["properties"]}),
    zod({"type": ["string", "null"], "enum": ["value_on", None]}),
    zod({"anyOf": [{"type": "string", "const": "value_one"}, {"type": "string", "const": "value_two"}]}),
    zod({"allOf": [POINT, {"type": "object", "properties": {"field_y": {}}}]}),
    zod({"type": "array", "items": [POINT, {"type": "string"}]}),
    zod({"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": POINT}),
    zod({"$ref": "#/definitions/Point"}, definitions={"Point": POINT}),
    zod({"anyOf": [{"$ref": "#"}, {"not": {}}]}),
    zod(True),
    zod({"type": "string", "enum": None, "items": None, "anyOf": None}),
    {"anyOf": [zod(POINT), {"type": "object", "properties": {"field_other": {"type": "string"}}}]},
    {"type": "object"},
    None,
]


@every_template
def test_every_field_and_value_of_a_tool_is_in_the_prompt(name):
    if not lists_tools(name):
        with pytest.raises(RequestError, match="never reads tools"):
            prompt(name, [say("user", "Go")], TOOLS)
        return
    for schema, fields in itertools.product(SCHEMAS, [{}, {"description": "Does it."}]):
        text = prompt(name, [say("user", "Go")], [tool("the_tool", schema, **fields)])
        expected = {"the_tool", *re.findall(r"field_\w+|value_\w+|700\d", json.dumps(schema))}
        assert not {word for word in expected if word not in text}, schema


def test_an_optional_or_nested_field_is_shown_in_the_templates_own_syntax():
    tools = [tool("f", model(Address), description="")]
    gemma, gptoss = (prompt(name, [say("user", "Go")], tools) for name in ("gemma4", "gptoss"))
    assert 'field_floor:{nullable:true,type:<|"|>INTEGER<|"|>}' in gemma
    assert re.search(r"field_floor\?:\s+number", gptoss)
    assert "JSON Schema" not in gemma + gptoss


def test_references_cannot_multiply_a_schemas_size():
    level = {"type": "object", "properties": {"field_leaf": {"type": "string"}}}
    definitions = {"0": level}
    for depth in range(1, 40):
        definitions[str(depth)] = {"properties": {key: {"$ref": f"#/$defs/{depth - 1}"} for key in "ab"}}
    schema = {"$ref": "#/$defs/39", "$defs": definitions}
    text = prompt("gemma4", [say("user", "Go")], [tool("f", schema)])
    assert "field_leaf" in text
    assert len(text) < 2 * len(json.dumps(schema))
