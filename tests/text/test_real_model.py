"""A real model reasons, calls a tool and uses the result."""

import json

import openai
import pytest

from ringserve.client import connect
from tests.support.server import serve
from tests.text.styles import say

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

SYSTEM = "Use the tools. Think briefly."
QUESTION = "What is the temperature in Pune?"
RESULT = '{"celsius": 31}'
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "get_temperature", "description": "A city's temperature", "parameters": CITY}
TOOLS = [{"type": "function", "function": FUNCTION}]
CALLED = ("get_temperature", {"city": "Pune"})
GREEDY = {"temperature": 0, "max_tokens": 400}


@pytest.fixture(scope="module")
def server():
    flags = ("--quantization", "int8", "--reasoning-parser", "auto", "--max-model-len", 2048)
    with serve(*flags, "--kv-cache-memory-bytes", 1 << 30, model="HuggingFaceTB/SmolLM3-3B") as it:
        yield it


def test_over_http(server):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
    options = {"model": client.models.list().data[0].id, "tools": TOOLS, **GREEDY}
    messages = [say("system", SYSTEM), say("user", QUESTION)]
    with client.chat.completions.stream(messages=messages, **options) as events:
        choice = events.get_final_completion().choices[0]
    print(choice)
    [call] = choice.message.tool_calls
    assert choice.message.reasoning and choice.finish_reason == "tool_calls"
    assert (call.function.name, json.loads(call.function.arguments)) == CALLED

    messages += [choice.message.to_dict(), say("tool", RESULT, tool_call_id=call.id)]
    answer = client.chat.completions.create(messages=messages, **options).choices[0].message
    print(answer)
    assert "31" in answer.content and "<" not in answer.content


def test_on_a_stream(server):
    with connect(server.url, system=SYSTEM, tools=TOOLS, window=1024) as stream:
        stream.append(QUESTION)
        reply = stream.generate(**GREEDY)
        print(reply.reasoning, reply.text)
        [call] = reply.tool_calls
        assert reply.reasoning and reply.finish_reason == "tool_calls"
        assert (call.name, json.loads(call.arguments)) == CALLED

        stream.append(RESULT, role="tool", tool_call_id=call.id)
        answer = stream.generate(**GREEDY)
        print(answer.reasoning, answer.text)
        assert "31" in answer.text and "<" not in answer.text
