"""A conversation through the OpenAI Agents SDK. The environment names the server."""

import asyncio
import json
import sys

from agents import Agent, ModelSettings, Runner, function_tool

cities = []


@function_tool
def get_weather(city: str) -> str:
    """The weather in a city."""
    cities.append(city)
    return "31 C and sunny"


async def main(model):
    # The model is too small to write a call's arguments unaided, so the first call is required.
    settings = ModelSettings(tool_choice="required", parallel_tool_calls=False, max_tokens=64)
    agent = Agent(name="Assistant", model=model, tools=[get_weather], model_settings=settings)
    first = await Runner.run(agent, "What is the weather in Pune?")
    history = [*first.to_input_list(), {"role": "user", "content": "Thank you. Say goodbye."}]
    second = Runner.run_streamed(agent, history)
    async for _ in second.stream_events():
        pass
    print(json.dumps({"cities": cities, "replies": [first.final_output, second.final_output]}))


asyncio.run(main(*sys.argv[1:]))
