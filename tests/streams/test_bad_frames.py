"""A bad frame gets an error that does not repeat it, and changes nothing."""

import json

import pytest

from ringserve.protocol.limits import MAX_FRAME_BYTES
from tests.support.streams import Socket

SECRET = "hunter2"
DEEP = json.loads("[" * 80 + "]" * 80)

UNREADABLE = {
    "empty": "",
    "not JSON": f"{{{SECRET}",
    "not an object": f'["{SECRET}"]',
    "binary": b'{"type": "close"}',
    "deeper than Python goes": "[" * 100_000,
    "endless number": '{"type": "rewind", "keep_tokens": ' + "9" * 5000 + "}",
}
INVALID = [
    {},
    {"type": SECRET},
    {"type": ["append"]},
    {"type": "append"},
    {"type": "append", "text": SECRET, "token_ids": [5]},
    {"type": "append", "text": "x", SECRET: 1},
    {"type": "append", "text": "x", "\ud800": 1},
    {"type": "append", "text": f"{SECRET}\ud800"},
    {"type": "append", "text": [SECRET]},
    {"type": "append", "text": "x", "role": SECRET},
    {"type": "append", "text": "x", "pin": SECRET * 100},
    {"type": "append", "text": "x", "pin": 1},
    {"type": "append", "text": "x", "logprobs": "true"},
    *({"type": "append", "token_ids": [5, bad]} for bad in (-1, 384, 2**70, 1.5, True, SECRET)),
    *({"type": "generate", "max_tokens": bad} for bad in (-1, 2**70, 1.5, "5", True)),
    *({"type": "generate", "temperature": bad} for bad in (-1, float("nan"), 1e999, 10**400)),
    {"type": "generate", "n": 2},
    {"type": "generate", "window": 8},
    {"type": "generate", "seed": 2**64},
    {"type": "generate", "logprobs": 10**6},
    {"type": "generate", "stop": [""]},
    {"type": "generate", "stop_token_ids": [10**6]},
    {"type": "generate", "logit_bias": {SECRET: 1}},
    {"type": "generate", "logit_bias": {"999999": 1}},
    {"type": "generate", "response_format": {"type": SECRET}},
    {"type": "generate", "response_format": {"type": "json_object", "x": DEEP}},
    {"type": "generate", "structured_outputs": {SECRET: 1}},
    {"type": "generate", "structured_outputs": {}},
    {"type": "generate", "structured_outputs": {"regex": f"({SECRET}"}},
    {"type": "generate", "structured_outputs": {"json": {"type": SECRET}}},
    {"type": "generate", "tool_choice": SECRET},
    {"type": "generate", "tool_choice": "required"},
    {"type": "ask"},
    {"type": "rewind"},
    {"type": "rewind", "keep_tokens": -1},
    {"type": "rewind", "keep_tokens": 1, "keep_chars": 1},
    {"type": "unpin", "target": None},
    {"type": "cancel"},
    {"type": "ack", "seq": 10**9},
    {"type": "ack", "seq": "1"},
    {"type": "close", "now": True},
]


@pytest.fixture
def stream(tiny):
    with Socket(tiny) as socket:
        socket.open().call("append", token_ids=[5, 6])
        yield socket
        assert socket.call("append", token_ids=[7])["position"] == 3
        assert SECRET not in tiny.log()


def test_unreadable_frames(stream):
    for name, data in UNREADABLE.items():
        stream.raw.send(data)
        error = stream.receive()
        assert error["code"] == "invalid_frame", name
        assert SECRET not in json.dumps(error)


def test_invalid_commands(stream):
    for number, frame in enumerate(INVALID):
        stream.raw.send(json.dumps(frame | {"id": number}))
        error = stream.receive()
        assert (error.get("code"), error["id"]) == ("invalid_request", number), (frame, error)
        assert SECRET not in json.dumps(error)


def test_a_bad_id_is_not_repeated(stream):
    for bad in (True, 1.5, "", "x" * 1000, 2**60, [1], "\ud800"):
        error = stream.call("append", id=bad, text="x")
        assert (error["param"], "id" in error) == ("id", False)


def test_a_frame_that_is_too_large(stream):
    error = stream.call("append", text="x" * MAX_FRAME_BYTES)
    assert error["code"] == "frame_too_large"
    assert str(MAX_FRAME_BYTES) in error["message"]


def test_errors_name_the_remedy(stream):
    assert "Did you mean max_tokens?" in stream.call("generate", max_token=1)["message"]
    assert stream.call("generate", n=2)["param"] == "n"


def test_bad_opens(tiny):
    with Socket(tiny) as socket:
        for fields in (
            {"window": 0},
            {"window": 2**53},
            {"attention_sinks": -1},
            {"attention_sinks": 2**53},
            {"pin_budget": 2**53},
            {"archive": 2**53},
            {"max_rewind": 2**53},
            {"format": SECRET},
            {"tools": [{SECRET: SECRET}]},
            {"format": "raw", "tools": [{"type": "function", "function": {"name": SECRET}}]},
            {"system": f"{SECRET} " * 20_000},
        ):
            error = socket.call("open", **fields)
            assert error.get("code") in ("invalid_request", "context_length_exceeded"), fields
            assert SECRET not in json.dumps(error)
