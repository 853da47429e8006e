# ruff: noqa: RUF001 (DeepSeek's markers have full-width bars)
"""How each family of models writes reasoning and tool calls, and how to recognize it by its chat template."""

from msgspec.structs import replace

from baton_router.families.syntax import CallSyntax, Family, PairSyntax, ReasoningSyntax

NAME = r"""[^\s<>\[\]{}()"\\]+"""  # a tool's name, as any family can write it
TAG_KEY = r'[^<>"\n]+'  # an argument's name, in the families that write it in a tag
_JSON_CALL = '{"name": "NAME", "arguments": ARGUMENTS}'

QWEN_JSON = CallSyntax(
    name="Qwen JSON",
    signs=("<tool_call>", "arguments", "<tools>"),
    opens=("<tool_call>",),
    close="</tool_call>",
    heads=("<tool_call>",),
    slips=("<tool_call> ```json", "<tool_call> [", "<tool_call> {"),
    next_heads=(",", ""),
    closers=("]", "```"),
    begin="<tool_call>",
    forms=(f"\n{_JSON_CALL}\n</tool_call>",),
    between="\n<tool_call>",
)

QWEN_XML = CallSyntax(
    name="Qwen XML",
    signs=("<tool_call>", "<function=", "<parameter="),
    opens=("<tool_call>", "<function="),
    close="</tool_call>",
    heads=("<tool_call> <function=NAME>",),
    slips=("<function=NAME>", "<tool_call> <parameter=NAME>", "<tool_call>"),
    closers=("</function>",),
    begin="<tool_call>",
    forms=("\n<function=NAME>\nARGUMENTS</function>\n</tool_call>",),
    between="\n<tool_call>",
    pairs=PairSyntax(
        key="<parameter=KEY>\n", key_pattern=TAG_KEY, value="VALUE\n</parameter>\n", string="VALUE\n</parameter>\n"
    ),
)


def _glm(sign: str, gap: str) -> CallSyntax:
    value = f"VALUE</arg_value>{gap}"
    return CallSyntax(
        name="GLM",
        signs=("<tool_call>", sign),
        opens=("<tool_call>",),
        close="</tool_call>",
        heads=("<tool_call> NAME",),
        slips=("<tool_call>",),
        begin="<tool_call>",
        forms=(f"NAME{gap}ARGUMENTS</tool_call>",),
        between=f"{gap}<tool_call>",
        pairs=PairSyntax(key=f"<arg_key>KEY</arg_key>{gap}<arg_value>", key_pattern=TAG_KEY, value=value, string=value),
    )


LLAMA = CallSyntax(
    name="Llama 3",
    signs=("<|start_header_id|>", '"parameters": '),
    opens=("<|python_tag|>", "<function="),
    close=None,
    heads=("<|python_tag|>", "", "<function=NAME>", "<|python_tag|> <function=NAME>"),
    closers=("</function>",),
    bare="parameters",
    forms=("ARGUMENTS", "<|python_tag|>ARGUMENTS"),
)

MISTRAL = CallSyntax(
    name="Mistral",
    signs=("[TOOL_CALLS]", "[ARGS]"),
    opens=("[TOOL_CALLS]",),
    close=None,
    heads=("[TOOL_CALLS] NAME [ARGS]", "[TOOL_CALLS] NAME [CALL_ID] ANY_ID [ARGS]"),
    slips=("[TOOL_CALLS] NAME",),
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
        heads=(f"{marker} [", marker),
        next_heads=(",",),
        closers=("]",),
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
    heads=("<｜tool▁call▁begin｜> NAME <｜tool▁sep｜>",),
    begin="<｜tool▁calls▁begin｜>",
    forms=("<｜tool▁call▁begin｜>NAME<｜tool▁sep｜>ARGUMENTS<｜tool▁call▁end｜>",),
    between="",
    end="<｜tool▁calls▁end｜>",
)

DEEPSEEK_V3 = replace(
    DEEPSEEK_V3_1,
    name="DeepSeek V3",
    signs=("<｜tool▁call▁begin｜>", "```json"),
    heads=("<｜tool▁call▁begin｜> function <｜tool▁sep｜> NAME ```json",),
    slips=("<｜tool▁call▁begin｜> function <｜tool▁sep｜> NAME", *DEEPSEEK_V3_1.heads),
    closers=("```",),
    forms=("<｜tool▁call▁begin｜>function<｜tool▁sep｜>NAME\n```json\nARGUMENTS\n```<｜tool▁call▁end｜>",),
    between="\n",
)


def _dsml(block: str, gap: str = "") -> CallSyntax:
    block, invoke, parameter = (f"｜DSML｜{gap}{tag}" for tag in (block, "invoke", "parameter"))
    return CallSyntax(
        name="DeepSeek DSML",
        signs=("｜DSML｜", f"{block.removeprefix('｜DSML｜')}>"),
        opens=(f"<{invoke}",),
        close=f"</{invoke}>",
        wrappers=(f"<{block}>", f"</{block}>"),
        heads=(f'<{invoke} name="NAME">',),
        begin=f"<{block}>\n",
        forms=tuple(f'<{invoke} name="NAME">\nARGUMENTS{blank}</{invoke}>\n' for blank in ("", "\n")),
        between="",
        end=f"</{block}>",
        pairs=PairSyntax(
            key=f'<{parameter} name="KEY" string="',
            key_pattern=TAG_KEY,
            value=f'false">VALUE</{parameter}>\n',
            string=f'true">VALUE</{parameter}>\n',
        ),
    )


_MINIMAX_VALUE = "VALUE</parameter>\n"

MINIMAX = CallSyntax(
    name="MiniMax",
    signs=("<minimax:tool_call>",),
    opens=("<invoke name=",),
    close="</invoke>",
    wrappers=("<minimax:tool_call>", "</minimax:tool_call>"),
    heads=('<invoke name="NAME">',),
    slips=("<invoke name=NAME>",),
    begin="<minimax:tool_call>\n",
    forms=('<invoke name="NAME">\nARGUMENTS</invoke>\n',),
    between="",
    end="</minimax:tool_call>",
    pairs=PairSyntax(key='<parameter name="KEY">', key_pattern=TAG_KEY, value=_MINIMAX_VALUE, string=_MINIMAX_VALUE),
)

KIMI = CallSyntax(
    name="Kimi",
    signs=("<|tool_call_begin|>", "<|tool_call_argument_begin|>"),
    opens=("<|tool_call_begin|>",),
    close="<|tool_call_end|>",
    wrappers=tuple(f"<|tool_{calls}_section_{side}|>" for calls in ("calls", "call") for side in ("begin", "end")),
    heads=("<|tool_call_begin|> NAME <|tool_call_argument_begin|>",),
    slips=("<|tool_call_begin|> NAME",),
    begin="<|tool_calls_section_begin|>",
    forms=("<|tool_call_begin|>functions.NAME:ANY_INDEX<|tool_call_argument_begin|>ARGUMENTS<|tool_call_end|>",),
    between="",
    end="<|tool_calls_section_end|>",
)

GEMMA = CallSyntax(
    name="Gemma 4",
    signs=("<|tool_call>",),
    opens=("<|tool_call>",),
    close="<tool_call|>",
    heads=("<|tool_call> call: NAME",),
    slips=("<|tool_call> NAME",),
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
    heads=("to=functions.NAME",),
    slips=("to=NAME",),
    forms=(
        "<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>ARGUMENTS",
        " to=functions.NAME<|channel|>commentary json<|message|>ARGUMENTS",
    ),
)

KEYWORD_ARGUMENTS = PairSyntax(key="KEY=", key_pattern="[A-Za-z_][A-Za-z0-9_]*([-.][A-Za-z0-9_]+)*", separator=", ")

LFM2 = CallSyntax(
    name="LFM2",
    signs=("List of tools: ",),
    opens=("<|tool_call_start|>",),
    close="<|tool_call_end|>",
    heads=("<|tool_call_start|> [ NAME",),
    slips=("<|tool_call_start|> NAME", "<|tool_call_start|> ["),
    next_heads=(", NAME", ","),
    closers=("]",),
    begin="<|tool_call_start|>[",
    forms=("NAME(ARGUMENTS)",),
    between=", ",
    end="]<|tool_call_end|>",
    pairs=KEYWORD_ARGUMENTS,
)

# Any model can be made to write this, so a forced call works even where the model's own syntax is not known.
UNKNOWN = CallSyntax(
    name="unknown", signs=(), opens=(), close=None, heads=("",), bare="arguments", forms=("ARGUMENTS",)
)

_CALL_SYNTAXES = (  # the first whose signs are all found applies
    GPT_OSS,
    GEMMA,
    KIMI,
    MINIMAX,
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
