"""Goes on from the manual's recipe, which has set the client."""

import asyncio
import sys

from agents import Agent, Runner, function_tool
from booking import book, order


async def converse(mode, *questions):
    # The framework itself refuses a dict in a strict tool.
    tools = [function_tool(book), function_tool(order, strict_mode=False)]
    agent, history = Agent(name="Clerk", model="baton", tools=tools), []
    for question in questions:
        history.append({"role": "user", "content": question})
        if "streamed" in mode:
            result = Runner.run_streamed(agent, history)
            async for _ in result.stream_events():
                pass
        else:
            result = await Runner.run(agent, history)
        history = result.to_input_list()
        print(result.final_output)


asyncio.get_event_loop().run_until_complete(converse(*sys.argv[1:]))
