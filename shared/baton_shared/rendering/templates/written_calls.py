"""Writes past tool calls into the assistant's text, for a template that lists tools but never prints `tool_calls`.

Such a template expects the text as the model wrote it, so the calls are written in the model's own syntax.
"""

import json
from collections.abc import Callable

from baton_shared.rendering.templates.dialect import Message
from baton_shared.rendering.turns import arguments_object


def write_calls_as_text(message: Message, source: str, as_control_token: Callable[[str], str]) -> None:
    """Move a normalized message's calls to the end of its content. `source` is the template's."""
    functions = [call["function"] for call in message.pop("tool_calls")]
    calls = [(function["name"], arguments_object(function["arguments"])) for function in functions]
    if "List of tools: " in source:  # LFM2's
        listed = ", ".join(
            f"{name}({', '.join(f'{key}={value!r}' for key, value in arguments.items())})" for name, arguments in calls
        )
        text = f"{as_control_token('<|tool_call_start|>')}[{listed}]{as_control_token('<|tool_call_end|>')}"
    else:
        opening, closing = as_control_token("<tool_call>"), as_control_token("</tool_call>")
        objects = (json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False) for name, arguments in calls)
        text = "\n".join(f"{opening}\n{each}\n{closing}" for each in objects)
    if isinstance(message["content"], list):
        message["content"].append({"type": "text", "text": text})
    else:
        message["content"] = "\n".join(filter(None, (message["content"], text)))
