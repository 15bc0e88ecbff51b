"""The client's calls, over a socket and in process."""

import asyncio
import gc
import json
import logging
import re
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from ringserve import LLM
from ringserve.client import (
    ConnectionFailedError,
    StreamEndedError,
    StreamError,
    connect,
    connect_async,
)
from ringserve.client.websocket import stream_url
from ringserve.protocol.limits import MAX_QUEUED_COMMANDS
from tests.support.server import wait_until
from tests.support.streams import ENDLESS, assert_empty, inspect, rest


@pytest.fixture(scope="module")
def llm(tiny_model):
    return LLM(str(tiny_model), threads=1, kv_cache_memory_bytes=16 << 20)


@pytest.fixture(params=["socket", "in process"])
def open_stream(request):
    if request.param == "socket":
        return partial(connect, request.getfixturevalue("tiny").url, window=64)
    return partial(request.getfixturevalue("llm").stream, window=64)


def test_every_call(open_stream):
    with open_stream(format="raw") as stream:
        assert (stream.info.window, stream.info.format) == (64, "raw")
        pinned = stream.append(token_ids=np.arange(10, 20), pin=True, logprobs=True)
        assert (pinned.position, len(pinned.logprobs)) == (10, 10)
        stream.feed(token_ids=range(10, 210))
        answer = stream.ask("Well?", max_tokens=8, **ENDLESS)
        assert (len(answer.token_ids), answer.finish_reason) == (8, "length")
        assert (stream.position, stream.evicted) == (210, answer.evicted)
        generation = stream.start_generate(max_tokens=12, logprobs=1, **ENDLESS)
        tokens = list(generation)
        assert generation.result().text == "".join(token.text for token in tokens)
        assert tokens[0].logprob < 0
        assert stream.rewind(keep_tokens=2) == stream.position == 212
        stream.unpin(pinned.id)
    assert stream.closed
    assert generation.result().usage.completion_tokens == 12
    with pytest.raises(StreamEndedError, match="closed"):
        stream.append("late")


def test_a_failed_command_leaves_the_stream_open(open_stream):
    with open_stream() as stream:
        for call, code in (
            (lambda: stream.unpin("nothing"), "unknown_pin"),
            (lambda: stream.generate(temperature=float("nan")), "invalid_request"),
            (lambda: list(stream.start_ask("Why?", n=2)), "invalid_request"),
            (lambda: stream.append("\ud800"), "invalid_request"),
            (lambda: stream.append("x" * (3 << 20)), "frame_too_large"),
        ):
            with pytest.raises(StreamError) as failure:
                call()
            assert failure.value.code == code
        assert stream.append("fine").position > 0
    with pytest.raises(StreamError, match="window"):
        open_stream(window=10**9)


def test_a_failed_feed_is_reported_once(open_stream):
    with open_stream(format="raw") as stream:
        stream.feed(token_ids=[10**6])
        with pytest.raises(StreamError):
            stream.flush()
        stream.feed(token_ids=[5])
        stream.flush()
        assert (stream.position, stream.pending) == (1, 0)


def test_leaving_a_generation_cancels_it(open_stream):
    with open_stream() as stream:
        stream.append("Hello")
        with stream.start_generate(**ENDLESS) as generation:
            first = next(generation)
        reply = generation.result()
        assert (reply.finish_reason, reply.tokens[0]) == ("cancelled", first)
        unfinished = stream.start_generate(**ENDLESS)
    assert unfinished.result().finish_reason == "cancelled"


def test_one_thread_asks_while_another_feeds(open_stream):
    with open_stream(format="raw") as stream, ThreadPoolExecutor() as threads:
        stream.append(token_ids=[5])
        feeding = threads.submit(lambda: [stream.feed(token_ids=[6, 7]) for _ in range(500)])
        answers = [stream.ask("And?", max_tokens=5, **ENDLESS) for _ in range(5)]
        feeding.result()
        stream.flush()
        assert stream.position == 1001
        assert [len(answer.token_ids) for answer in answers] == [5] * 5


def test_a_feed_waits_for_room_and_its_cancel_is_heard(tiny):
    async def run():
        async with connect_async(tiny.url, format="raw", window=64) as stream:
            await stream.append(token_ids=[5])
            generation = await stream.start_generate(**ENDLESS)
            for _ in range(MAX_QUEUED_COMMANDS - 1):
                await stream.feed(token_ids=[5])
            one_more = asyncio.create_task(stream.feed(token_ids=[5]))
            await anext(generation)
            await asyncio.sleep(0)
            assert not one_more.done()
            generation.cancel()
            await one_more
            await stream.flush()
            assert stream.position == (await generation.result()).position + MAX_QUEUED_COMMANDS

    asyncio.run(run())


def test_an_unread_generation_pauses_the_stream(tiny):
    with connect(tiny.url, window=64) as stream:
        stream.append("Hello")
        generation = stream.start_generate(max_tokens=2500, logprobs=5, **ENDLESS)
        wait_until(lambda: inspect(tiny, stream.info.stream_id)["paused"])
        assert not generation.done
        stream.append("Waiting for this must not deadlock.")
        assert len(generation.result().token_ids) == 2500


def test_a_timeout_cancels_the_generation(tiny):
    async def run():
        stream = await connect_async(tiny.url, window=64)
        await stream.append("Hello")
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(stream.generate(**ENDLESS), 0.05)
        assert (await stream.append("again")).position == stream.position
        await stream.close()

    asyncio.run(run())


def test_a_failing_block_and_a_forgotten_stream_free_the_server(tiny):
    with pytest.raises(KeyError), connect(tiny.url) as stream:
        stream.feed(token_ids=[5] * 400_000)
        raise KeyError
    assert_empty(tiny)
    connect(tiny.url).append("forgotten")
    gc.collect()
    assert_empty(tiny)


def test_erasure_fails_the_calls_in_flight(tiny):
    with connect(tiny.url, window=64, rebuild=True) as stream:
        stream.append("Hello")
        generation = stream.start_generate(**ENDLESS)
        rest(tiny, "DELETE", stream.info.stream_id)
        with pytest.raises(StreamEndedError) as failure:
            generation.result()
    assert (failure.value.code, stream.rebuilds) == ("erased", 0)


def test_a_tool_call_and_its_result(server):
    city = {"type": "object", "properties": {"city": {"enum": ["Pune"]}}, "required": ["city"]}
    function = {"name": "weather", "parameters": city | {"additionalProperties": False}}
    with connect(server.url, tools=[{"type": "function", "function": function}]) as stream:
        stream.append("What is the weather in Pune?")
        reply = stream.generate(tool_choice="required", temperature=0, max_tokens=100)
        call = reply.tool_calls[0]
        assert (reply.finish_reason, call.name) == ("tool_calls", "weather")
        assert json.loads(call.arguments) == {"city": "Pune"}
        stream.append("31 degrees and sunny", role="tool", tool_call_id=call.id)
        assert stream.generate(tool_choice="none", temperature=0, max_tokens=8).text


def test_a_real_model_answers_from_the_stream(server):
    with connect(server.ws_url, system="You watch a trade feed.") as stream:
        stream.append("09:15 INFY 1502.30\n")
        assert (
            "1502" in stream.ask("What did INFY last trade at?", temperature=0, max_tokens=40).text
        )


@pytest.mark.parametrize(
    "url, expected",
    [
        ("ws://localhost:8000", "ws://localhost:8000/v1/streams"),
        ("localhost:8000/", "ws://localhost:8000/v1/streams"),
        ("http://[::1]:8000/v1", "ws://[::1]:8000/v1/streams"),
        ("https://example.com/llm/v1/", "wss://example.com/llm/v1/streams"),
        ("wss://example.com/v1/streams", "wss://example.com/v1/streams"),
    ],
)
def test_urls(url, expected):
    assert stream_url(url) == expected


@pytest.mark.parametrize("url", ["", "ftp://localhost", "ws://localhost:port", "ws://[::1"])
def test_bad_urls(url):
    with pytest.raises(ConnectionFailedError, match="ws://HOST:PORT"):
        stream_url(url)


@pytest.fixture
def dead_port():
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield held.getsockname()[1]


def test_an_absent_server_is_one_clear_error(dead_port):
    with pytest.raises(ConnectionFailedError, match="Cannot reach the server"):
        connect(f"ws://127.0.0.1:{dead_port}")


def test_loopback_ignores_the_environments_proxy(tiny, dead_port, monkeypatch):
    with monkeypatch.context() as patch:
        for name in "http_proxy", "https_proxy", "ws_proxy":
            patch.setenv(name, f"http://127.0.0.1:{dead_port}")
        for name in "no_proxy", "NO_PROXY":
            patch.delenv(name, raising=False)
        with connect(tiny.url) as stream:
            assert stream.append("Hello").position > 0


def test_debug_logs_hold_neither_text_nor_key(tiny, caplog):
    with caplog.at_level(logging.DEBUG), connect(tiny.url, api_key="hunter2") as stream:
        stream.append("hunter2")
    assert "hunter2" not in caplog.text


def test_the_client_imports_no_engine_code():
    code = "import sys, ringserve.client.websocket; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"ringserve.frontend", "ringserve.core", "numpy", "pydantic", "tokenizers"} & set(
        modules
    )


@pytest.mark.slow
def test_the_manuals_examples_run(server):
    manual = (Path(__file__).parents[2] / "docs" / "client.md").read_text()
    examples = re.findall(r"```python\n(.*?)```", manual, re.DOTALL)
    assert examples
    for example in examples:
        exec(example.replace("ws://localhost:8000", server.ws_url), {})
