"""A conversation through LiveKit's Responses plug-in, on its WebSocket, without a room."""

import asyncio
import json
import os
import sys

from livekit.agents import Agent, AgentSession, function_tool
from livekit.agents.utils import http_context
from livekit.plugins import openai

cities = []


@function_tool
async def get_weather(city: str) -> str:
    """The weather in a city."""
    cities.append(city)
    return "31 C and sunny"


async def main(model):
    url = os.environ["OPENAI_BASE_URL"] + "/responses"
    llm, replies, cached = (
        openai.responses.LLM(model=model, base_url=url, temperature=0, parallel_tool_calls=False),
        [],
        [],
    )
    llm.on("metrics_collected", lambda metrics: cached.append(metrics.prompt_cached_tokens))
    async with (
        http_context.open(),
        llm,
        AgentSession(llm=llm, vad=None, turn_handling={"turn_detection": "manual"}) as session,
    ):
        await session.start(Agent(instructions="Be brief.", tools=[get_weather]), record=False)
        first = session.generate_reply(user_input="What is the weather in Pune?")
        await first
        replies += [item.text_content for item in first.chat_items if item.type == "message"][-1:]
        result = await session.run(user_input="Thank you. Say goodbye.")
        replies += [e.item.text_content for e in result.events if e.type == "message"][-1:]
    print(json.dumps({"cities": cities, "replies": replies, "cached": cached}))


asyncio.run(main(*sys.argv[1:]))
