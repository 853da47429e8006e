"""Agent frameworks run their recipes in docs/clients.md, and then hold a conversation of three turns with tools.

That page says how to install them. The model's replies are scripted.
"""

import asyncio
import os
import re
from pathlib import Path

import pytest

from tests.router.apis.conftest import redis_url, serve  # noqa: F401
from tests.router.apis.scripted import qwen_call
from tests.test_manual import ROOT

CONVERSATIONS = Path(__file__).with_name("conversations")
FRAMEWORKS = {  # by the heading of its recipe: a file that shows that it is installed, and its conversation
    "Vercel AI SDK": ("node_modules/@ai-sdk/openai", "with_vercel.js"),
    "pydantic-ai": ("lib/*/site-packages/pydantic_ai", "with_pydantic_ai.py"),
    "openai-agents": ("lib/*/site-packages/agents", "with_openai_agents.py"),
}


def booking(serial, **pet):
    guest = "12345678-1234-4234-8234-123456789012"
    return qwen_call("book", guest=guest, receipt="/a/b", price=9.5, photo="aGk=", pet=pet, serial=serial)


TURNS = [  # a question, the model's calls, their results, and the model's answer
    ("A room, please.", [booking(2**40, kind="cat", lives=None)], [f"Booked {2**40} for a cat."], "It is booked."),
    (
        "Another, with dinner.",
        [booking(-7, kind="dog"), qwen_call("order", meals={"dinner": 2})],
        ["Booked -7 for a dog.", "Ordered 2 dinners."],
        "Both are done.",
    ),
    ("More dinners.", [qwen_call("order", meals={"lunch": 0, "dinner": 5})], ["Ordered 5 dinners."], "Bon appétit."),
]


def program_of(framework, url):
    """The command that runs a framework's recipe and then its conversation, and the folder to run it in."""
    sign, conversation = FRAMEWORKS[framework]
    folder = Path(os.environ.get("AGENT_FRAMEWORKS", os.devnull))
    if not any(folder.glob(sign)):
        pytest.skip(f"{framework} is not installed in $AGENT_FRAMEWORKS")
    recipe = re.search(rf"## {framework}\n\n```\w+\n(.*?)```", (ROOT / "docs/clients.md").read_text(), re.DOTALL)[1]
    source = recipe.replace("http://127.0.0.1:8000", url) + (CONVERSATIONS / conversation).read_text()
    if conversation.endswith(".js"):
        return ["node", "--input-type=module", "--eval", source], folder
    return [folder / "bin/python", "-c", source], CONVERSATIONS


async def lines_printed_by(command, folder):
    process = await asyncio.create_subprocess_exec(*command, cwd=folder, stdout=asyncio.subprocess.PIPE)
    try:
        printed, _ = await asyncio.wait_for(process.communicate(), 120)
    finally:
        if process.returncode is None:
            process.kill()
    assert process.returncode == 0
    return printed.decode().splitlines()


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["whole", "streamed"])
@pytest.mark.parametrize(
    ("framework", "api"), [*((framework, "default") for framework in FRAMEWORKS), ("pydantic-ai", "chat")]
)
async def test_a_framework_holds_a_conversation_with_tools(serve, framework, api, mode):  # noqa: F811
    router = await serve(served_model_name=("baton",))
    command, folder = program_of(framework, router.url)
    replies = [qwen_call("weather", city="Paris"), "Sunny."]
    replies += [reply for _, calls, _, answer in TURNS for reply in ("\n".join(["One moment.", *calls]), answer)]
    router.fleet.say(*(f"<think>\nThought {number}.\n</think>\n\n{reply}" for number, reply in enumerate(replies)))

    printed = await lines_printed_by([*command, f"{api} {mode}", *(turn[0] for turn in TURNS)], folder)

    assert printed == ["Sunny.", *(turn[-1] for turn in TURNS)]
    prompts = [router.renderer.decode(each.prompt) for each in router.fleet.rendered_requests]
    assert len(prompts) == len(replies) and "It is sunny in Paris." in prompts[1]
    # The last prompt holds the whole conversation as the model wrote it, and the reasoning of the turn under way.
    said = [text for ask, calls, results, answer in TURNS for text in (ask, "One moment.", *calls, *results, answer)]
    said[-4:-4] = [f"Thought {len(replies) - 2}."]
    assert re.findall("|".join(map(re.escape, [*said, "Thought"])), prompts[-1]) == said[:-1]
