"""Input at ten times each limit is refused, for under a second of the server's processor time.

That clock, unlike the wall's, does not depend on what else the machine is doing.
"""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import psutil
import pytest
from websockets.exceptions import ConnectionClosed

from ringserve import request
from ringserve.core.capacity import DEFAULT_PIN_BUDGET
from ringserve.frontend.rings import MAX_REWIND
from ringserve.protocol import limits as frames
from ringserve.protocol.limits import MAX_SCORED_TOKENS
from ringserve.server.http import limits
from ringserve.text import lark, tools
from ringserve.text.messages import MAX_MESSAGES
from tests.load.wire import head, post, reply, send
from tests.server.api import CHAT, COMPLETIONS, HELLO, Api
from tests.support.checkpoints import TINY
from tests.support.streams import Socket

CONTEXT = TINY["max_position_embeddings"]
HUGE = "The user asks, and 1 answers.\n" * 500_000  # nearly as much as a body may hold


def ten(unit, limit):
    return unit * (10 * limit)


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


def tool(name="f", description=""):
    return {"type": "function", "function": {"name": name, "description": description}}


def form(**fields):
    return {"structured_outputs": fields}


# Each gives the fields, and a word of the refusal. They are built on demand, being large.
SAMPLING = {
    "logprobs": lambda: ({"logprobs": 10 * request.MAX_LOGPROBS}, "logprobs"),
    "stops": lambda: ({"stop": ten(["a"], request.MAX_STOP_STRINGS)}, "stop"),
    "stop length": lambda: ({"stop": ten("a", request.MAX_STOP_LENGTH)}, "stop"),
    "stop ids": lambda: ({"stop_token_ids": ten([1], request.MAX_LISTED_TOKENS)}, "stop_token"),
    "biases": lambda: (
        {"logit_bias": dict.fromkeys(range(10 * request.MAX_LISTED_TOKENS), 1)},
        "logit_bias",
    ),
    "depth": lambda: (form(json={"a": nested(10 * frames.MAX_JSON_DEPTH)}), "nests"),
    "choices": lambda: (form(choice=ten(["a"], lark.MAX_CHOICES)), "choice"),
    "GBNF rules": lambda: (form(grammar=ten("root ::=\n", lark.MAX_GBNF_RULES)), "GBNF"),
}
TOOLS = {
    "tools": lambda: ({"tools": ten([tool()], tools.MAX_TOOLS)}, "tools"),
}
COMPLETION = SAMPLING | {
    "n": lambda: ({"n": 10 * request.MAX_CHOICES}, "n must"),
    "prompts": lambda: ({"prompt": ten(["a"], limits.MAX_PROMPTS)}, "prompt"),
    "all choices": lambda: ({"prompt": ["a"] * 80, "n": limits.MAX_TOTAL_CHOICES // 8}, "times n"),
    "context": lambda: ({"prompt": ten(" a", CONTEXT)}, "maximum context"),
    "context in ids": lambda: ({"prompt": ten([9], CONTEXT)}, "maximum context"),
    "huge prompt": lambda: ({"prompt": HUGE}, "maximum context"),
    "max_tokens": lambda: ({"max_tokens": 10 * CONTEXT}, "maximum context"),
    "window": lambda: ({"window": 10 * CONTEXT}, "trained context"),
    "label": lambda: ({"user": ten("a", limits.MAX_LABEL_LENGTH)}, "user"),
    "schema": lambda: (form(json={"title": ten("a", lark.MAX_GRAMMAR_BYTES)}), "at most"),
    "regex": lambda: (form(regex=ten("a", lark.MAX_GRAMMAR_BYTES)), "at most"),
    "GBNF": lambda: (form(grammar="root ::=" + ten(" ", lark.MAX_GBNF_BYTES)), "at most"),
    "brackets": lambda: ({"prompt": ten("[", limits.MAX_JSON_BRACKETS)}, "brackets"),
    "reply": lambda: (
        {"window": 8, "max_tokens": 10 * limits.MAX_REPLY_ENTRIES, "ignore_eos": True},
        "not streamed",
    ),
}
CONVERSATION = TOOLS | {
    "messages": lambda: ({"messages": ten(HELLO, MAX_MESSAGES)}, "messages"),
    "tool bytes": lambda: ({"tools": [tool("f", ten("a", tools.MAX_TOOLS_BYTES))]}, "tools"),
    "huge message": lambda: ({"messages": [{"role": "user", "content": HUGE}]}, "maximum context"),
}
OPEN = TOOLS | {
    "window": COMPLETION["window"],
    "system": lambda: ({"system": ten(" a", CONTEXT)}, "trained context"),
    "max_rewind": lambda: ({"max_rewind": 10 * MAX_REWIND}, "max_rewind"),
    "user": lambda: ({"user": ten("a", frames.MAX_NAME_LENGTH)}, "user"),
}
COMMANDS = SAMPLING | {
    "id": lambda: ({"id": ten("a", frames.MAX_NAME_LENGTH)}, "id"),
    "question": lambda: ({"type": "ask", "text": ten(" a", CONTEXT)}, "question"),
    "scores": lambda: (
        {"type": "append", "token_ids": ten([9], MAX_SCORED_TOKENS), "logprobs": True},
        "logprobs",
    ),
    "pin": lambda: (
        {"type": "append", "token_ids": ten([9], DEFAULT_PIN_BUDGET), "pin": True},
        "pin_budget",
    ),
}
# Ten times the commas would not fit in a body, so they fill one.
RAW = {
    "body": lambda: (head(10 * limits.MAX_BODY_BYTES), 413, "larger than"),
    "strings": lambda: (post(b"[" + ten(b'"",', limits.MAX_JSON_STRINGS)), 400, "strings"),
    "commas": lambda: (post(b"[" + b"1," * 4 * limits.MAX_JSON_COMMAS), 400, "commas"),
    "headers": lambda: (
        post(b"", headers=f"X: {ten('a', limits.MAX_HEAD_BYTES)}\r\n"),
        400,
        "headers",
    ),
}


@pytest.fixture
def quickly(tiny, record_property):
    @contextmanager
    def timed():
        server = psutil.Process(tiny.pid)
        used, began = sum(server.cpu_times()[:4]), time.monotonic()
        yield
        record_property("seconds", time.monotonic() - began)
        assert sum(server.cpu_times()[:4]) - used < 1

    return timed


def refusal(server, quickly, data):
    with send(server) as sock, quickly():
        with suppress(ConnectionError):  # the refusal may come before the request's end
            sock.sendall(data)
        response = reply(sock)
    return response.status, response.body.decode()


@pytest.mark.parametrize("name", [*COMPLETION, *CONVERSATION])
def test_a_request(tiny, quickly, name):
    fields, word = (COMPLETION | CONVERSATION)[name]()
    path, body = (CHAT, {"messages": HELLO}) if name in CONVERSATION else (COMPLETIONS, {})
    status, text = refusal(tiny, quickly, post({"prompt": "a"} | body | fields, path))
    assert status == 400
    assert word in json.loads(text)["error"]["message"]


@pytest.mark.parametrize("name", RAW)
def test_a_raw_request(tiny, quickly, name):
    data, expected, word = RAW[name]()
    status, text = refusal(tiny, quickly, data)
    assert (status, word in text) == (expected, True)


@pytest.mark.parametrize("name", OPEN)
def test_an_open(tiny, quickly, name):
    fields, word = OPEN[name]()
    with Socket(tiny) as socket, quickly():
        assert word in socket.call("open", **fields)["message"]


@pytest.mark.parametrize("name", COMMANDS)
def test_a_command(tiny, quickly, name):
    fields, word = COMMANDS[name]()
    with Socket(tiny).open() as stream:
        stream.call("append", text="a")
        with quickly():
            assert word in stream.call(**{"type": "generate"} | fields)["message"]
        assert stream.call("append", text="a")["position"] == 2


def test_a_frame(tiny, quickly):
    with Socket(tiny).open() as stream, quickly():
        with suppress(ConnectionClosed):
            stream.raw.send(ten(" ", frames.MAX_FRAME_BYTES))
        assert stream.close_code() == 1009


def test_a_grammar_that_would_crash_its_compiler_harms_nothing(tiny):
    rules = "".join(f"r{index}: r{index + 1}\n" for index in range(25_000))
    fields = form(grammar=f'start: r0\n{rules}r25000: "a"')
    with Api(tiny.url) as api:
        assert "too complex" in api.refused(COMPLETIONS, prompt="a", **fields)["message"]
        assert api.text(prompt="a", **form(choice=["b"])) == "b"


@pytest.mark.slow
@pytest.mark.parametrize(
    "fields",
    [
        lambda: {"prompt": HUGE, "window": 64},
        lambda: {"prompt": [9] * (limits.MAX_JSON_COMMAS - 9), "window": 64},
        lambda: {"prompt": "a"} | form(regex="a?" * 100_000),
        lambda: {"prompt": "a"} | form(json={"enum": [f"v{index}" for index in range(45_000)]}),
    ],
    ids=["text", "ids", "regex", "schema"],
)
def test_probes_are_answered_while_a_huge_request_is_read(tiny, record_property, fields):
    data, waits = post(fields() | {"max_tokens": 0}), []
    with Api(tiny.url) as api, send(tiny) as sock, ThreadPoolExecutor() as pool:
        answered = pool.submit(lambda: sock.sendall(data) or reply(sock))
        while not answered.done():
            waits.append(api.get("/health").raise_for_status().elapsed.total_seconds())
            time.sleep(0.005)
    record_property("longest_wait", max(waits))
    assert answered.result().status in (200, 400)
    assert len(waits) > 5
