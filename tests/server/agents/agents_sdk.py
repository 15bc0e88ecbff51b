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
    # Unaided, so small a model writes wrong arguments and calls again without end. So the first
    # turn requires one call, and the second, which is given its result, allows none.
    settings = ModelSettings(tool_choice="required", parallel_tool_calls=False, max_tokens=64)
    agent = Agent(name="Assistant", model=model, tools=[get_weather], model_settings=settings)
    agent.tool_use_behavior = "stop_on_first_tool"
    first = await Runner.run(agent, "What is the weather in Pune?")
    history = [*first.to_input_list(), {"role": "user", "content": "Thank you. Say goodbye."}]
    second = Runner.run_streamed(
        agent.clone(model_settings=ModelSettings(tool_choice="none")), history
    )
    async for _ in second.stream_events():
        pass
    print(json.dumps({"cities": cities, "replies": [first.final_output, second.final_output]}))


asyncio.run(main(*sys.argv[1:]))
