"""The ways in which the APIs ask for an answer of some form: a JSON schema, a regex, a choice or a grammar."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from baton_router.constraints.requested import Constraints
from baton_router.constraints.schemas import MAX_PARTS
from baton_router.intake.body import Unsupported, decode
from baton_shared.errors import RequestError

Choices = Annotated[list[str], Meta(min_length=1, max_length=MAX_PARTS)]

_ANY_OBJECT = {"type": "object"}


class SchemaFormat(Struct):
    """The requested format of the answer, in the shape that the Responses and Messages APIs use."""

    type: Literal["text", "json_object", "json_schema"]
    schema: dict[str, Any] | None = None
    strict: bool | None = None

    def constraints(self, param: str) -> Constraints | None:
        if self.type != "json_schema":
            return Constraints(schema=dict(_ANY_OBJECT)) if self.type == "json_object" else None
        if self.schema is None:
            raise RequestError(f"{param} needs a schema.", param=f"{param}.schema")
        return Constraints(schema=self.schema, is_schema_strict=bool(self.strict))


class StructuredOutputs(Struct):
    """vLLM's `structured_outputs`. Its older `guided_*` fields mean the same."""

    json: dict[str, Any] | str | None = None  # a schema, or its text
    json_object: bool | None = None
    regex: str | None = None
    choice: Choices | None = None
    grammar: str | None = None
    structural_tag: Unsupported | None = None
    whitespace_pattern: Unsupported | None = None
    disable_any_whitespace: Unsupported | None = None
    disable_additional_properties: Unsupported | None = None

    def forms(self, prefix: str) -> dict[str, Constraints]:
        """Each form that is set, under the name of its field. `prefix` is what comes before that name in the body."""
        forms = {}
        if self.json is not None:
            forms["json"] = Constraints(schema=_schema_of(self.json, f"{prefix}json"))
        if self.json_object:
            forms["json_object"] = Constraints(schema=dict(_ANY_OBJECT))
        if self.regex is not None:
            forms["regex"] = Constraints(regex=self.regex)
        if self.choice is not None:
            forms["choice"] = Constraints(choices=tuple(self.choice))
        if self.grammar is not None:
            forms["grammar"] = Constraints(grammar=self.grammar)
        return {prefix + name: form for name, form in forms.items()}


def _schema_of(given: dict[str, Any] | str, param: str) -> dict[str, Any]:
    if isinstance(given, dict):
        return given
    try:
        return decode(given.encode(), dict[str, Any])
    except RequestError as error:
        raise RequestError(f"{param} must be a JSON schema, within the limits of a body.", param=param) from error
