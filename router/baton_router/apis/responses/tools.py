"""Converts the Responses API's kinds of tool to plain functions, which are all that a chat template knows."""

import re
from typing import Any

import msgspec
from msgspec import Struct

from baton_router.apis.fields import Name
from baton_router.intake.body import convert
from baton_router.intake.messages import as_json, check_callable, function_tool, with_notes
from baton_shared.errors import RequestError

# A custom tool takes free text. To the model it is a function of one string.
_CUSTOM_PARAMETERS = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}

# Codex offers its searches without being asked to, so they are left out and not refused. Only OpenAI can search the
# web, and the model needs no search for deferred tools, since it sees them from the start.
_LEFT_OUT = re.compile(r"web_search(_preview)?(_\d{4}_\d\d_\d\d)?|tool_search")


class _Grammar(Struct):
    syntax: str = ""
    definition: str = ""


class _Function(Struct, tag="function"):
    name: Name
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    output_schema: dict[str, Any] | None = None
    allowed_callers: list[str] | None = None


class _Custom(Struct, tag="custom"):
    name: Name
    description: str | None = None
    format: _Grammar | None = None
    allowed_callers: list[str] | None = None


class _Namespace(Struct):
    name: Name
    tools: list[_Function | _Custom]
    description: str | None = None


class _Typed(Struct):
    type: str


class _CustomArguments(Struct):
    input: str


class ToolOrigin(Struct, frozen=True):
    """The caller's tool that a function stands for."""

    name: str
    namespace: str | None = None
    is_custom: bool = False


class ToolSet:
    """A request's tools as functions, with a way back from a function's name to the caller's tool."""

    def __init__(self) -> None:
        self.functions: list[dict[str, Any]] = []
        self.offered: list[dict[str, Any]] = []  # the caller's tools, without those that only OpenAI can run
        self._origins: dict[str, ToolOrigin] = {}

    def offer(self, tools: list[dict[str, Any]], within: str, *, may_repeat: bool = False) -> None:
        """With `may_repeat`, a tool whose name is taken is skipped and not refused."""
        for index, tool in enumerate(tools):
            param = f"{within}[{index}]"
            match convert(tool, _Typed, param).type:
                case "function":
                    self._add(convert(tool, _Function, param), None, param, may_repeat)
                case "custom":
                    self._add(convert(tool, _Custom, param), None, param, may_repeat)
                case "namespace":
                    namespace = convert(tool, _Namespace, param)
                    for inner_tool in namespace.tools:
                        self._add(inner_tool, namespace, param, may_repeat)
                case kind if _LEFT_OUT.fullmatch(kind):
                    continue
                case kind:
                    raise RequestError(
                        f"{param} has the type {kind[:64]!r}, which Baton cannot offer. Describe it as a function.",
                        param=f"{param}.type",
                    )
            self.offered.append(tool)

    def origin(self, function_name: str) -> ToolOrigin:
        """The tool behind a function's name.

        If the model made the name up, it is passed on for the client to handle.
        """
        return self._origins.get(function_name) or ToolOrigin(function_name)

    def _add(self, tool: _Function | _Custom, namespace: _Namespace | None, param: str, may_repeat: bool) -> None:
        origin = ToolOrigin(tool.name, namespace.name if namespace else None, isinstance(tool, _Custom))
        name = function_name(origin.name, origin.namespace)
        check_callable(tool.allowed_callers, param)
        if self._origins.setdefault(name, origin) is not origin:
            if may_repeat:
                return
            raise RequestError(f"Two tools have the name {name!r}. Rename one.", param=param)
        # A template has no place for a namespace's description, so it goes in front of that of its first function.
        notes = [namespace.description if namespace and tool is namespace.tools[0] else None, tool.description]
        if isinstance(tool, _Function):
            parameters, strict = tool.parameters, tool.strict
            if tool.output_schema:
                notes.append(f"Its result has this JSON schema: {as_json(tool.output_schema)}")
        else:
            parameters, strict = _CUSTOM_PARAMETERS, None
            if tool.format and tool.format.definition:
                notes.append(f"The input must match this {tool.format.syntax} grammar:\n{tool.format.definition}")
        description = with_notes(*notes) or tool.description
        self.functions.append(function_tool(name, description, parameters, strict))


def function_name(name: str, namespace: str | None) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


def custom_input(arguments: str) -> str:
    try:
        return msgspec.json.decode(arguments, type=_CustomArguments).input
    except msgspec.DecodeError:
        return arguments  # the model made up its own parameters, and the tool will say so
