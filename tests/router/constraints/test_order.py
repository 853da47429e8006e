import itertools
import re

import pytest

from tests.replies import model, object_of, tool

FAMILIES = ["qwen3", "llama3_1", "gptoss", "qwen3_coder", "glm5", "deepseekv4_1_flash", "gemma4_v5", "lfm2_2_5_v3"]
INTEGER = {"type": "integer"}
SCHEMA = object_of(["a", "c"], a=INTEGER, b=INTEGER, c=INTEGER)


def accepts(family, schema, arguments, strict=False):
    # Some templates sort the keys, so the call is written with keys that are in order, and these are then replaced.
    keys = [key for key, _ in arguments]
    call = ("f", {f"key{index}": value for index, (_, value) in enumerate(arguments)})
    prompt, reply = model(family).turn([call], reasoning="Why.")
    plan = model(family).plan([tool("f", schema, strict=strict)], prompt=prompt, tool_choice="required")
    return model(family).accepts(plan, re.sub(r"key(\d)", lambda found: keys[int(found[1])], reply))


@pytest.mark.parametrize("family", FAMILIES)
def test_arguments_come_in_any_order_and_each_at_most_once(family):
    for keys in [*itertools.permutations("abc"), "b", "cb"]:
        assert accepts(family, SCHEMA, [(key, 1) for key in keys]), keys
    for keys in ("", "ca", "bb", "aba", "bd"):
        assert not accepts(family, SCHEMA, [(key, 1) for key in keys]), keys


@pytest.mark.parametrize("family", ["qwen3", "qwen3_coder", "deepseekv4_1_flash"])
def test_the_keys_of_nested_objects_come_in_any_order(family):
    schema = object_of(rows={"anyOf": [{"type": "array", "items": SCHEMA}, {"type": "null"}]})
    assert accepts(family, schema, [("rows", [{"c": 1, "b": 2, "a": 3}, {"b": 1}])])
    assert not accepts(family, schema, [("rows", [{"c": 1, "a": 3}])])


@pytest.mark.parametrize("family", ["qwen3", "qwen3_coder"])
def test_a_tool_with_many_arguments_keeps_them_all(family):
    keys = [f"p{number}" for number in range(100)]
    schema = object_of(keys[:-1], **dict.fromkeys(keys, INTEGER))
    assert accepts(family, schema, [("p90", 1), ("p99", 1), ("p62", 1), ("p70", 1), ("p0", 1)])
    assert not accepts(family, schema, [("p90", 1), ("p0", 1)])


@pytest.mark.parametrize("family", FAMILIES)
def test_a_strict_tool_keeps_the_order_of_its_schema(family):
    schema = object_of(a=INTEGER, b=INTEGER)
    assert accepts(family, schema, [("a", 1), ("b", 1)], strict=True)
    assert not accepts(family, schema, [("b", 1), ("a", 1)], strict=True)


@pytest.mark.parametrize("family", ["qwen3", "qwen3_coder"])
def test_keys_that_the_schema_does_not_name_come_after_the_required_ones(family):
    schema = SCHEMA | {"additionalProperties": INTEGER}
    assert accepts(family, schema, [(key, 1) for key in "cbxyaz"])
    assert not accepts(family, schema, [(key, 1) for key in "xb"])
    assert accepts(family, schema | {"required": []}, [(key, 1) for key in "xycz"])
