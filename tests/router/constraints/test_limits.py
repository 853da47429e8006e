import pytest

from baton_shared.errors import RequestError
from tests.replies import model, object_of, tool


def grammar(family, parameters):
    return model(family).plan([tool("f", parameters)], tool_choice="required").grammar()


def test_unions_that_multiply_are_refused_before_they_are_expanded():
    unions = [{"anyOf": [{"required": [f"a{number}"]}, {"required": [f"b{number}"]}]} for number in range(11)]
    with pytest.raises(RequestError, match="too many combinations"):
        grammar("qwen3", object_of(a={"type": "object", "allOf": unions}))


def test_nesting_has_a_limit():
    schema = {"type": "null"}
    for _ in range(101):
        schema = {"type": "array", "items": schema}
    with pytest.raises(RequestError, match="more than 100 deep"):
        grammar("qwen3", object_of(a=schema))


@pytest.mark.parametrize("family", ["qwen3", "qwen3_coder", "gemma4_v5"])
def test_a_grammar_grows_no_faster_than_its_schema(family):
    def size(count):
        shared = {"$defs": {"row": object_of(**{f"column{number}": {"type": "integer"} for number in range(count)})}}
        fields = {f"field{number}": {"$ref": "#/$defs/row", "maxItems": number} for number in range(count)}
        fields = {
            key: {"type": "array", "items": {"$ref": field.pop("$ref")}, **field} for key, field in fields.items()
        }
        return len(grammar(family, object_of(**fields) | shared))

    assert size(200) < 12 * size(20)


@pytest.mark.parametrize("family", ["qwen3", "qwen3_coder", "gemma4_v5"])
def test_the_longest_chain_of_objects_in_any_order_works(family):
    links = {str(n): object_of(["a", "b"], a={"$ref": f"#/$defs/{n + 1}"}, b={"type": "null"}) for n in range(195)}
    source = grammar(family, object_of(a={"$ref": "#/$defs/0"}) | {"$defs": links | {"195": {"type": "null"}}})
    assert len(model(family).allowed(model(family).grammars.compile(source)))
