"""Goes on from the manual's recipe, whose `model` it uses."""

import asyncio
import sys

from booking import book, order
from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel


async def ignore(_, events):
    """An agent that has a handler for events streams its requests."""
    async for _ in events:
        pass


async def converse(model, mode, *questions):
    if "chat" in mode:
        model = OpenAIChatModel(model.model_name, provider=model.provider)
    agent, history = Agent(model, tools=[book, order]), []
    for question in questions:
        handler = ignore if "streamed" in mode else None
        result = await agent.run(question, message_history=history, event_stream_handler=handler)
        history = result.all_messages()
        print(result.output)


asyncio.get_event_loop().run_until_complete(converse(model, *sys.argv[1:]))  # noqa: F821
