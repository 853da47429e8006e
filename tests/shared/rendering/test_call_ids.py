import re

import pytest

from baton_shared.rendering.chat import Chat, Controls
from tests.replies import KIMI, tool
from tests.templates import TEMPLATE_NAMES, real_template, small_renderer


def calling(**names):
    calls = [{"id": key, "function": {"name": name, "arguments": "{}"}} for key, name in names.items()]
    return {"role": "assistant", "tool_calls": calls}


def result(call_id):
    return {"role": "tool", "tool_call_id": call_id, "content": f"result of {call_id}"}


def test_a_template_that_prints_only_ids_gets_ids_that_name_the_tool_and_count_the_calls():
    messages = [{"role": "user", "content": "Go."}, calling(a="look", b="move"), result("b"), result("a")]
    messages += [calling(c="look"), result("c")]
    prompt = small_renderer(KIMI).render_text(Chat(messages=messages, tools=[tool("look"), tool("move")]))
    ids = ["functions.look:0", "functions.move:1", "functions.look:2"]
    assert re.findall(r"<\|tool_call_begin\|>(.*?)<", prompt) == ids
    assert re.findall(r"For (\S+): result of (.)", prompt) == list(zip(ids, "abc", strict=True))


@pytest.mark.parametrize("name", [name for name in TEMPLATE_NAMES if ".id" in real_template(name)])
def test_a_template_that_prints_names_keeps_the_clients_ids(name):
    assert not small_renderer(real_template(name)).template(Controls()).dialect.needs_names_in_ids
