"""Agent frameworks, unmodified, each hold a conversation with a tool call over /v1/responses."""

import json
import re
import subprocess
from pathlib import Path

import openai
import pytest

from tests.server.api import WEATHER
from tests.support.server import environment, serve
from tests.support.tools import QUIET, outside_tool

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"  # small, and trained to use tool results
FLAGS = ("-q", "int8", "--max-model-len", 2048, "--override-generation-config.temperature", 0)
HERE = Path(__file__).parent
FRAMEWORKS = ("openai-agents==0.28.0", "livekit-plugins-openai==1.8.9", "pipecat-ai==1.15.0")
NO_TELEMETRY = QUIET | {"OPENAI_AGENTS_DISABLE_TRACING": "1", "OTEL_SDK_DISABLED": "true"}


@pytest.fixture(scope="module")
def server():
    with serve(*FLAGS, model=MODEL) as running:
        yield running


def run(server, *command):
    variables = {"OPENAI_BASE_URL": f"{server.url}/v1", "OPENAI_API_KEY": "EMPTY"}
    result = subprocess.run(
        [outside_tool(*FRAMEWORKS) / "python", *command],
        env=environment(**NO_TELEMETRY, **variables),
        capture_output=True,
        text=True,
        timeout=300,
    )
    print(result.stdout, result.stderr[-6000:])
    assert result.returncode == 0
    return result.stdout


def test_the_openai_client(server):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="EMPTY")
    asked = {"model": MODEL, "tools": [{"type": "function", **WEATHER["function"]}]}
    items = [{"role": "user", "content": "What is the weather in Pune?"}]
    [call] = client.responses.create(input=items, **asked).output
    assert json.loads(call.arguments) == {"city": "Pune"}
    items += [call, {"type": "function_call_output", "call_id": call.call_id, "output": "31 C"}]
    answer = client.responses.create(input=items, **asked, tool_choice="none").output_text
    assert answer and "<tool_call>" not in answer


def test_the_agents_sdk():
    """With no instructions, the smaller model only says that it will look."""
    model, brief = (
        "HuggingFaceTB/SmolLM3-3B",
        "--default-chat-template-kwargs.enable_thinking=false",
    )
    with serve(*FLAGS, brief, "--threads", 1, model=model) as server:
        report = json.loads(run(server, HERE / "agents/agents_sdk.py", f"openai/{model}"))
    assert report["cities"][0] == "Pune" and all(report["replies"])


def test_livekit(server):
    report = json.loads(run(server, HERE / "agents/livekit_session.py", MODEL))
    assert report["cities"][0] == "Pune" and len(report["replies"]) == 2
    assert all(report["cached"][1:])


def test_the_pipecat_example(server):
    example = HERE.parents[1] / "examples/pipecat_agent.py"
    said = run(server, example, "--url", server.ws_url, "--model", MODEL)
    assert "[interrupted]" in said and "[get_weather(Rome)]" in said
    usages = re.findall(r"\[(\d+) of (\d+) cached\]", said)
    assert len(usages) == 3 and all(int(total) - int(cached) < 80 for cached, total in usages)
