"""A conversation through the OpenAI Agents SDK. The environment names the server."""

import asyncio
import json
import sys

from agents import Agent, Runner, function_tool

cities = []


@function_tool
def get_weather(city: str) -> str:
    """The weather in a city."""
    cities.append(city)
    return "31 C and sunny"


async def main(model):
    agent = Agent(name="Assistant", model=model, tools=[get_weather])
    first = await Runner.run(agent, "What is the weather in Pune?")
    history = [*first.to_input_list(), {"role": "user", "content": "Thank you. Say goodbye."}]
    second = Runner.run_streamed(agent, history)
    async for _ in second.stream_events():
        pass
    print(json.dumps({"cities": cities, "replies": [first.final_output, second.final_output]}))


asyncio.run(main(*sys.argv[1:]))
