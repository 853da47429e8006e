# ruff: noqa: RUF001 (DeepSeek's markers have full-width bars)
"""How each family of models writes reasoning and tool calls, and how to recognize it by its chat template."""

import json
import re
from typing import Any

from msgspec.structs import replace

from baton_router.families.syntax import CallSyntax, Family, PairSyntax, ReasoningSyntax

NAME = r"""[^\s<>\[\]{}()"\\]+"""  # a tool's name, as any family can write it
_NAMED = rf"(?P<name>(?>{NAME}))"
_AS_CALL = {"name": "{name}", "arguments": "{content}"}
_JSON_CALL = '{"name": "NAME", "arguments": ARGUMENTS}'
_TAG_KEY = r'[^<>"\n]+'

_JSON_STRING = re.compile(r'(?P<quote>")[^"\\]*(?:\\.?[^"\\]*)*(?P<end>")?', re.DOTALL)
_PYTHON_STRING = re.compile(r"""(?P<quote>["'])(?:\\.?|(?!(?P=quote))[^\\])*(?P<end>(?P=quote))?""", re.DOTALL)
_ESCAPED_BREAKS = str.maketrans({"\n": r"\n", "\r": r"\r", "\t": r"\t"})


def _escaped(strings: re.Pattern[str]) -> dict[str, Any]:
    """The `CallSyntax` fields for reading quoted strings. They escape raw line breaks, which models often write."""
    return {"strings": strings, "tidy": lambda text: strings.sub(lambda s: s[0].translate(_ESCAPED_BREAKS), text)}


def _json(head: str | None = None, tail: str | None = None) -> dict[str, Any]:
    """The `CallSyntax` fields for reading JSON.

    Without `head`, the JSON holds whole calls. With it, `head` matches the tool's name, and the JSON is the arguments.
    """
    field: dict[str, Any] = {"content": "json"}
    if head:
        field |= {"open_pattern": rf"\A{head}", "transform": _AS_CALL}
    if tail:
        field["close_pattern"] = rf"{tail}\s*\Z"
    return {"field": field, **_escaped(_JSON_STRING)}


def _verbatim_string(quote: str, end: str) -> re.Pattern[str]:
    return re.compile(rf"(?P<quote>{quote}).*?(?:(?P<end>{end})|\Z)", re.DOTALL)


def _tags(head: str, tag: str, **content_args: Any) -> dict[str, Any]:
    """A `CallSyntax.field` for arguments in tags. Stray text between tags matches without a key, so it is refused."""
    return {
        "open_pattern": rf"\A\s*{head}",
        "content": "xml-inline",
        "content_args": {"tag_pattern": rf"{tag}|\S", **content_args},
        "transform": _AS_CALL,
    }


QWEN_JSON = CallSyntax(
    name="Qwen JSON",
    signs=("<tool_call>", "arguments", "<tools>"),
    opens=("<tool_call>",),
    close="</tool_call>",
    **_json(),
    begin="<tool_call>",
    forms=(f"\n{_JSON_CALL}\n</tool_call>",),
    between="\n<tool_call>",
)

QWEN_XML = CallSyntax(
    name="Qwen XML",
    signs=("<tool_call>", "<function=", "<parameter="),
    opens=("<tool_call>",),
    close="</tool_call>",
    strings=_verbatim_string("<parameter=", r"</parameter>(?=\s*(?:<parameter=|</function>))"),
    field=_tags(
        f"<function={_NAMED}>",
        rf"<parameter=(?P<key>{_TAG_KEY})>\n?(?P<value>.*?)\n?</parameter>(?=\s*(?:<parameter=|\Z))",
    )
    | {"close_pattern": r"</function>\s*\Z"},
    begin="<tool_call>",
    forms=("\n<function=NAME>\nARGUMENTS</function>\n</tool_call>",),
    between="\n<tool_call>",
    pairs=PairSyntax(
        key="<parameter=KEY>\n", key_pattern=_TAG_KEY, value="VALUE\n</parameter>\n", string="VALUE\n</parameter>\n"
    ),
)


def _glm(sign: str, gap: str) -> CallSyntax:
    value_end = r"</arg_value>(?=\s*(?:<arg_key>|\Z))"
    value = f"VALUE</arg_value>{gap}"
    return CallSyntax(
        name="GLM",
        signs=("<tool_call>", sign),
        opens=("<tool_call>",),
        close="</tool_call>",
        strings=_verbatim_string("<arg_value>", value_end),
        field=_tags(_NAMED, rf"<arg_key>(?P<key>{_TAG_KEY})</arg_key>\s*<arg_value>(?P<value>.*?){value_end}"),
        begin="<tool_call>",
        forms=(f"NAME{gap}ARGUMENTS</tool_call>",),
        between=f"{gap}<tool_call>",
        pairs=PairSyntax(
            key=f"<arg_key>KEY</arg_key>{gap}<arg_value>", key_pattern=_TAG_KEY, value=value, string=value
        ),
    )


LLAMA = CallSyntax(
    name="Llama 3",
    signs=("<|start_header_id|>", '"parameters": '),
    opens=("<|python_tag|>",),
    close=None,
    **_json(),
    bare="parameters",
    forms=("ARGUMENTS", "<|python_tag|>ARGUMENTS"),
)

MISTRAL = CallSyntax(
    name="Mistral",
    signs=("[TOOL_CALLS]", "[ARGS]"),
    opens=("[TOOL_CALLS]",),
    close=None,
    wrappers=("[CALL_ID]",),  # a special token that has to reach the parser, or the id would join the name
    **_json(rf"\s*{_NAMED}(?:\[CALL_ID\]\w*)?\[ARGS\]"),
    begin="[TOOL_CALLS]",
    forms=("NAME[ARGS]ARGUMENTS",),
    between="[TOOL_CALLS]",
)


def _json_list(name: str, signs: tuple[str, ...], marker: str, gap: str = "") -> CallSyntax:
    return CallSyntax(
        name=name,
        signs=signs,
        opens=(marker,),
        close=None,
        **_json(),
        begin=f"{marker}{gap}[",
        forms=(_JSON_CALL,),
        between=", ",
        end="]",
    )


DEEPSEEK_V3_1 = CallSyntax(
    name="DeepSeek V3.1",
    signs=("<｜tool▁call▁begin｜>",),
    opens=("<｜tool▁call▁begin｜>",),
    close="<｜tool▁call▁end｜>",
    wrappers=("<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"),
    **_json(f"{_NAMED}<｜tool▁sep｜>"),
    begin="<｜tool▁calls▁begin｜>",
    forms=("<｜tool▁call▁begin｜>NAME<｜tool▁sep｜>ARGUMENTS<｜tool▁call▁end｜>",),
    between="",
    end="<｜tool▁calls▁end｜>",
)

DEEPSEEK_V3 = replace(
    DEEPSEEK_V3_1,
    name="DeepSeek V3",
    signs=("<｜tool▁call▁begin｜>", "```json"),
    **_json(rf"function<｜tool▁sep｜>{_NAMED}\s*```json", "```"),
    forms=("<｜tool▁call▁begin｜>function<｜tool▁sep｜>NAME\n```json\nARGUMENTS\n```<｜tool▁call▁end｜>",),
    between="\n",
)


def _dsml(block: str, gap: str = "") -> CallSyntax:
    block, invoke, parameter = (f"｜DSML｜{gap}{tag}" for tag in (block, "invoke", "parameter"))
    value_end = rf"</{parameter}>(?=\s*(?:<{parameter}|\Z))"
    return CallSyntax(
        name="DeepSeek DSML",
        signs=("｜DSML｜", f"{block.removeprefix('｜DSML｜')}>"),
        opens=(f"<{invoke}",),
        close=f"</{invoke}>",
        wrappers=(f"<{block}>", f"</{block}>"),
        strings=_verbatim_string(f"<{parameter}", value_end),
        field=_tags(
            f'name="{_NAMED}">',
            f'<{parameter} name="(?P<key>{_TAG_KEY})" string="(?P<string>true|false)">(?P<value>.*?){value_end}',
            value_parser_by={"group": "string", "parsers": {"false": {"name": "json"}}},
        ),
        begin=f"<{block}>\n",
        forms=tuple(f'<{invoke} name="NAME">\nARGUMENTS{blank}</{invoke}>\n' for blank in ("", "\n")),
        between="",
        end=f"</{block}>",
        pairs=PairSyntax(
            key=f'<{parameter} name="KEY" string="',
            key_pattern=_TAG_KEY,
            value=f'false">VALUE</{parameter}>\n',
            string=f'true">VALUE</{parameter}>\n',
        ),
    )


_GEMMA_QUOTE = re.escape('<|"|>')
_GEMMA_KEY = r'[^{}\[\],:<>"]+'
_GEMMA_PART = re.compile(
    rf"{_GEMMA_QUOTE}(?P<string>.*?){_GEMMA_QUOTE}|(?<=[{{,])(?P<key>{_GEMMA_KEY}):|(?<=[:,\[])None\b", re.DOTALL
)


def _gemma_part_as_json(part: re.Match[str]) -> str:
    # transformers' own options for this dialect refuse a key such as `-i`, and are quadratic in the strings.
    return json.dumps(part["key"].strip()) + ":" if part["key"] else json.dumps(part["string"])


GEMMA = CallSyntax(
    name="Gemma 4",
    signs=("<|tool_call>",),
    opens=("<|tool_call>",),
    close="<tool_call|>",
    strings=_verbatim_string(_GEMMA_QUOTE, _GEMMA_QUOTE),
    tidy=lambda text: _GEMMA_PART.sub(_gemma_part_as_json, text),
    field={"open_pattern": rf"\A\s*call:{_NAMED}", "content": "json", "transform": _AS_CALL},
    begin="<|tool_call>",
    forms=("call:NAME{ARGUMENTS}<tool_call|>",),
    between="<|tool_call>",
    pairs=PairSyntax(
        key="KEY:",
        key_pattern=r'[^\s{}\[\],:<>"]+( [^\s{}\[\],:<>"]+)*',
        string='<|"|>VALUE<|"|>',
        separator=",",
        nested=True,
    ),
)

GPT_OSS = CallSyntax(
    name="gpt-oss",
    signs=("<|channel|>", "<|call|>"),
    opens=(),  # a message's header decides
    close=None,  # <|call|> ends the reply
    wrappers=("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"),
    **_json(rf"to=functions\.{_NAMED}.*?<\|message\|>"),
    forms=(
        "<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>ARGUMENTS",
        " to=functions.NAME<|channel|>commentary json<|message|>ARGUMENTS",
    ),
)

LFM2 = CallSyntax(
    name="LFM2",
    signs=("List of tools: ",),
    opens=("<|tool_call_start|>",),
    close="<|tool_call_end|>",
    **_escaped(_PYTHON_STRING),
    field={"content": "python-call-list"},
    begin="<|tool_call_start|>[",
    forms=("NAME(ARGUMENTS)",),
    between=", ",
    end="]<|tool_call_end|>",
    pairs=PairSyntax(key="KEY=", key_pattern="[A-Za-z_][A-Za-z0-9_]*([-.][A-Za-z0-9_]+)*", separator=", "),
)

# Any model can be made to write this, so a forced call works even where the model's own syntax is not known.
UNKNOWN = replace(LLAMA, name="unknown", signs=(), opens=(), bare="arguments", forms=("ARGUMENTS",))

_CALL_SYNTAXES = (  # the first whose signs are all found applies
    GPT_OSS,
    GEMMA,
    _dsml("calls", gap=" "),
    _dsml("function_calls"),
    _dsml("tool_calls"),
    DEEPSEEK_V3,
    DEEPSEEK_V3_1,
    _glm("</arg_key>\n<arg_value>", gap="\n"),
    _glm("<arg_key>", gap=""),
    QWEN_XML,
    QWEN_JSON,
    MISTRAL,
    _json_list("Mistral JSON", ("[TOOL_CALLS] [",), "[TOOL_CALLS]", gap=" "),
    _json_list("Mistral JSON", ("[TOOL_CALLS]",), "[TOOL_CALLS]"),
    _json_list("Granite 3", ("<|start_of_role|>", "<|tool_call|>"), "<|tool_call|>"),
    LFM2,
    LLAMA,
    UNKNOWN,
)

_REASONING_SYNTAXES = (
    ReasoningSyntax(
        sign="<|channel|>analysis",
        open="<|channel|>analysis<|message|>",
        close="<|end|><|start|>assistant",
        answer="<|channel|>final<|message|>",
    ),
    ReasoningSyntax(sign="<channel|>", open="<|channel>thought", close="<channel|>"),
    ReasoningSyntax(sign="[THINK]", open="[THINK]", close="[/THINK]"),
    ReasoningSyntax(
        sign="<response></response>", open="<think>", close="</think>", wrappers=("<response>", "</response>")
    ),
    ReasoningSyntax(sign="think>", open="<think>", close="</think>"),
)


def detect_family(template_source: str) -> Family:
    return Family(
        next((syntax for syntax in _REASONING_SYNTAXES if syntax.sign in template_source), None),
        next(syntax for syntax in _CALL_SYNTAXES if all(sign in template_source for sign in syntax.signs)),
    )
