"""The Responses API over HTTP and WebSocket. Every reply is checked against OpenAI's own types."""

import json

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from ringserve.server.openai.responses.history import StoredResponse, shortened
from ringserve.server.openai.responses.items import read_items
from tests.server.api import CHAT, WEATHER, Api, error_of, saying
from tests.support.server import serve, wait_until

RESPONSES = "/v1/responses"
FUNCTION = {"type": "function", **WEATHER["function"]}
CALLING = {"tools": [FUNCTION], "tool_choice": {"type": "function", "name": "get_weather"}}
BRIEF = {"max_output_tokens": 4, "temperature": 0, "ignore_eos": True}
LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed", "error")
EVENT = TypeAdapter(ResponseStreamEvent)


def writing(text):
    return {"structured_outputs": saying(text)["structured_outputs"]}


def text_of(response):
    return Response.model_validate(response).output_text


def streamed(api, **body):
    reply = api.post(RESPONSES, json=body | {"stream": True})
    *blocks, done = reply.text.removesuffix("\n\n").split("\n\n")
    assert done == "data: [DONE]"
    events = [json.loads(block.partition("\ndata: ")[2]) for block in blocks]
    assert [block.split()[1] for block in blocks] == [event["type"] for event in events]
    assert [EVENT.validate_python(e).sequence_number for e in events] == list(range(len(events)))
    return events


class Socket:
    def __init__(self, server, key=None):
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        self.connection = connect(server.ws_url + RESPONSES, additional_headers=headers, proxy=None)

    def __enter__(self):
        self.connection.__enter__()
        return self

    def __exit__(self, *error):
        self.connection.__exit__(*error)

    def send(self, **fields):
        self.connection.send(json.dumps({"type": "response.create"} | fields))

    def last_event(self):
        while (event := json.loads(self.connection.recv(120)))["type"] not in LAST_EVENTS:
            EVENT.validate_python(event)
        return event

    def create(self, **fields):
        """The response, or the error."""
        self.send(**fields)
        event = self.last_event()
        return event.get("response") or event["error"]


@pytest.fixture
def socket(tiny_server):
    with Socket(tiny_server) as opened:
        yield opened


@pytest.fixture(scope="module")
def storing(tiny_model, tmp_path_factory):
    keys = tmp_path_factory.mktemp("keys") / "keys.yaml"
    keys.write_text("a: a\nb: b\nlimited: {key: limited, max-concurrent-requests: 1}\n")
    flags = [
        *("--enable-response-store", "--prefix-cache-ttl", 3, "--api-key-file", keys),
        *("--max-model-len", 512, "--kv-cache-memory-bytes", "8M"),
        *("--return-tokens-as-token-ids", "--enable-force-include-usage", "--max-logprobs", 30),
        *("--exclude-tools-when-tool-choice-none", "--block-size", 256, "-O3"),
    ]
    with serve(*flags, model=tiny_model) as server:
        yield server


@pytest.fixture
def keyed(storing):
    with Api(storing.url, "a") as client:
        yield client


def test_a_response_is_the_chat_completion_of_the_same_conversation(api):
    call = {"call_id": "c1", "name": "get_weather", "arguments": '{"city": "Pune"}'}
    items = [
        {"role": "user", "content": [{"type": "input_text", "text": "Weather?"}]},
        {"role": "assistant", "content": [{"type": "output_text", "text": "Wait."}]},
        {"type": "function_call", **call},
        {"type": "function_call_output", "call_id": "c1", "output": "31 C"},
    ]
    function = {"name": call["name"], "arguments": call["arguments"]}
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Weather?"},
        {
            "role": "assistant",
            "content": "Wait.",
            "tool_calls": [{"id": "c1", "function": function}],
        },
        {"role": "tool", "tool_call_id": "c1", "content": "31 C"},
    ]
    chat = api.ok(CHAT, messages=messages, tools=[WEATHER], max_tokens=4, **BRIEF)
    response = api.ok(RESPONSES, input=items, instructions="Be brief.", tools=[FUNCTION], **BRIEF)
    assert text_of(response) == chat["choices"][0]["message"]["content"]
    assert response["usage"]["input_tokens"] == chat["usage"]["prompt_tokens"]
    assert (response["status"], response["store"]) == ("incomplete", False)
    assert response["incomplete_details"] == {"reason": "max_output_tokens"}


def test_the_events_of_a_message_with_its_logprobs(api):
    events = streamed(api, input="Hi", top_logprobs=2, **writing("नमस्ते, friend"))
    names = list(dict.fromkeys(event["type"].removeprefix("response.") for event in events))
    assert names == [
        *("created", "in_progress", "output_item.added", "content_part.added", "output_text.delta"),
        *("output_text.done", "content_part.done", "output_item.done", "completed"),
    ]
    [part] = events[-1]["response"]["output"][0]["content"]
    assert "".join(event.get("delta", "") for event in events) == part["text"] == "नमस्ते, friend"
    assert (
        bytes(byte for each in part["logprobs"] for byte in each["bytes"]) == part["text"].encode()
    )


def test_a_calls_arguments_stream_and_a_cut_call_is_incomplete(api):
    events = streamed(api, input="Hi", **CALLING)
    [call] = events[-1]["response"]["output"]
    deltas = [event["delta"] for event in events if "delta" in event]
    assert len(deltas) > 1 and json.loads("".join(deltas)) == json.loads(call["arguments"])
    assert (call["name"], call["status"]) == ("get_weather", "completed")
    length = events[-1]["response"]["usage"]["output_tokens"]
    cuts = [
        api.ok(RESPONSES, input="Hi", **CALLING, max_output_tokens=n, temperature=0)
        for n in range(1, length - 3, 4)
    ]
    items = {(item["type"], item["status"]) for cut in cuts for item in cut["output"]}
    assert ("function_call", "incomplete") in items and all(kind != "message" for kind, _ in items)


def test_namespaces_and_allowed_tools(api):
    tools = [{"type": "namespace", "name": "sky", "description": "", "tools": [FUNCTION]}]
    one = {"input": "Hi", "parallel_tool_calls": False}
    [call] = api.ok(RESPONSES, **one, tools=tools, tool_choice="required")["output"]
    assert (call["namespace"], call["name"]) == ("sky", "get_weather")
    allowed = {
        "type": "allowed_tools",
        "mode": "required",
        "tools": [{"type": "function", "name": "b"}],
    }
    tools = [FUNCTION | {"name": name} for name in "abc"]
    assert api.ok(RESPONSES, **one, tools=tools, tool_choice=allowed)["output"][0]["name"] == "b"


def test_the_openai_client_parses_a_format_and_uses_the_socket(tiny_server):
    class Verdict(BaseModel):
        certain: bool

    client = openai.OpenAI(base_url=f"{tiny_server.url}/v1", api_key="EMPTY", max_retries=0)
    with client.responses.stream(model="tiny", input="Hi", text_format=Verdict) as stream:
        assert isinstance(stream.get_final_response().output_parsed, Verdict)
    with client.responses.connect() as connection:
        connection.response.create(model="tiny", input="Hi", max_output_tokens=2, stream_id="a")
        last = next(event for event in connection if event.type in LAST_EVENTS)
    assert (last.stream_id, last.response.usage.output_tokens) == ("a", 2)


def test_a_replys_reasoning_text_and_calls_make_one_message():
    thought = {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Hm."}]}
    calls = [{"type": "function_call", "call_id": id, "name": "f", "arguments": ""} for id in "ab"]
    [message] = read_items([thought, {"role": "assistant", "content": "Wait."}, *calls], [], None)
    assert (message["reasoning_content"], message["content"]) == ("Hm.", "Wait.")
    assert [call["id"] for call in message["tool_calls"]] == ["a", "b"]


def test_a_very_long_conversation_on_a_ring_forgets_turns_far_beyond_the_window():
    turns = [{"role": role, "content": "word"} for role in ("user", "assistant")] * 1500
    system = {"role": "developer", "content": "Be brief."}
    stored = StoredResponse({"usage": {"total_tokens": 30_000}}, [system, *turns], 1)
    assert shortened(stored, None)[0] is shortened(stored, 20_000)[0] is stored.messages
    kept = shortened(stored, 1000)[0]
    assert kept[:2] == [system, turns[0]] and 200 <= len(kept) < 210


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"tools": [{"type": "web_search"}]}, "tools", "web_search"),
        ({"tools": [{"type": "xyzzy"}]}, "tools", "function tools"),
        ({"tools": [{"type": "function"}]}, "tools", "needs name"),
        ({"tool_choice": {"type": "file_search"}}, "tool_choice", "file_search"),
        ({"tool_choice": {"type": "allowed_tools", "tools": 3}}, "tool_choice", "list some"),
        (
            {"input": [{"role": "user", "content": [{"type": "input_image"}]}]},
            "input",
            "input_image",
        ),
        ({"input": [{"role": "user", "content": 3}]}, "input", "input[0].content"),
        ({"input": [{"type": ["xyzzy"]}]}, "input", "not supported"),
        ({"input": [{"type": "function_call_output", "call_id": "xyzzy"}]}, "input", "no earlier"),
        ({"input": [{"type": "item_reference", "id": "xyzzy"}]}, "input", "not stored"),
        ({"input": []}, "input", "empty"),
        ({"previous_response_id": "xyzzy"}, "previous_response_id", "--enable-response-store"),
        ({"background": True}, "background", "not supported"),
        ({"max_output_tokens": 0}, "max_output_tokens", "1"),
        ({"metadata": {"xyzzy": 1}}, "metadata", "string"),
        ({"input": "word " * 3000}, "prompt", "maximum context length"),
    ],
)
def test_refusals(api, fields, param, words):
    error = api.refused(RESPONSES, **{"input": "Hi"} | fields)
    assert error["param"] == param and words in error["message"] and "xyzzy" not in str(error)


@pytest.mark.parametrize("ring", [{}, {"truncation": "auto"}, {"window": 64}])
def test_a_socket_continues_its_cache_and_equals_http(api, socket, ring):
    items, previous, known = [], None, 0
    asked = {"instructions": "Be brief.", "top_logprobs": 1, **writing("Yes, it is so."), **ring}
    asked["temperature"] = 0
    for turn in range(14 if ring else 5):
        items.append({"role": "user", "content": f"Is turn {turn} long? " * 20})
        response = socket.create(input=items[-1:], previous_response_id=previous, **asked)
        usage, previous = response["usage"], response["id"]
        assert usage["input_tokens_details"]["cached_tokens"] >= known - 32
        known = usage["input_tokens"]
        items += response["output"]
    assert bool(usage["evicted_tokens"]) == bool(ring)
    cold = api.ok(RESPONSES, input=items[:-1], **asked)
    assert cold["output"][0]["content"] == response["output"][0]["content"]
    assert cold["usage"]["input_tokens_details"]["cached_tokens"] == 0


def test_an_interruption_goes_on_from_an_earlier_response_on_another_lane(socket):
    first = socket.create(input="A long story. " * 300, window=64, **BRIEF)
    ring = {"previous_response_id": first["id"], "window": 64}
    socket.send(input="More", **ring, **BRIEF | {"max_output_tokens": 900}, stream_id="a")
    socket.send(input="Stop", **ring, **BRIEF, stream_id="b")
    socket.send(input="Next", **BRIEF, stream_id="a")
    events = [socket.last_event() for _ in range(3)]
    usages = [event["response"]["usage"] for event in events]
    assert [event["stream_id"] for event in events] == ["b", "a", "a"]
    assert [usage["output_tokens"] for usage in usages] == [4, 900, 4]
    for usage in usages[:2]:
        assert usage["input_tokens_details"]["cached_tokens"] >= first["usage"]["input_tokens"]


def test_a_warm_up_computes_the_instructions_and_writes_nothing(socket):
    instructions = "Prices rise and fall. " * 20
    warm = socket.create(instructions=instructions, generate=False)
    assert (warm["status"], warm["output"], warm["usage"]["output_tokens"]) == ("completed", [], 0)
    after = socket.create(
        instructions=instructions, input="Hi", previous_response_id=warm["id"], **BRIEF
    )
    assert after["usage"]["input_tokens_details"]["cached_tokens"] > 64


def test_bad_events_harm_nothing_but_a_failed_turn_takes_its_parent(socket):
    first = socket.create(input="Hi", **BRIEF)["id"]
    for frame in ("{", "[]", b"{}", '{"type": "response.steer"}', '{"stream_id": "a b"}'):
        socket.connection.send(frame)
        assert socket.last_event()["status"] == 400
    assert socket.create(input=3, previous_response_id=first, stream_id="b")["param"] == "input"
    second = socket.create(input="Hi", previous_response_id=first, **BRIEF)["id"]
    assert socket.create(input=3, previous_response_id=second)["param"] == "input"
    gone = socket.create(input="Hi", previous_response_id=second)
    assert gone["code"] == "previous_response_not_found"
    assert socket.create(input="Hi", previous_response_id=first, **BRIEF)["output"]


def test_a_sockets_work_is_its_own_and_ends_with_it(tiny_server, api):
    with Socket(tiny_server) as one, Socket(tiny_server) as other:
        first = one.create(input="A long story. " * 20, **BRIEF)
        assert other.create(input="Hi", previous_response_id=first["id"])["param"]
        assert api.get(f"{RESPONSES}/{first['id']}").status_code == 404
        again = other.create(input="A long story. " * 20, **BRIEF)
        assert again["usage"]["input_tokens_details"]["cached_tokens"] == 0
        for _ in range(65):
            one.send(input="Hi", window=32, **BRIEF | {"max_output_tokens": 400_000})
        assert one.last_event()["status"] == 503
    wait_until(lambda: tiny_server.metrics()["vllm:num_requests_running"] == 0)


def test_a_stored_response_belongs_to_its_key(storing, keyed):
    first = keyed.ok(RESPONSES, input="Hi", **writing("Yes."))
    path, later = f"{RESPONSES}/{first['id']}", {"input": "And?", **BRIEF}
    assert first["store"] and keyed.get(path).json() == first
    second = keyed.ok(RESPONSES, previous_response_id=first["id"], **later)
    references = [{"type": "item_reference", "id": item["id"]} for item in first["output"]]
    whole = [{"role": "user", "content": "Hi"}, *references, {"role": "user", "content": "And?"}]
    assert keyed.ok(RESPONSES, input=whole, **BRIEF)["usage"] == second["usage"]
    with Socket(storing, "a") as socket:
        assert socket.create(previous_response_id=first["id"], **later)["usage"] == second["usage"]
    with Api(storing.url, "b") as other:
        assert other.get(path).status_code == other.delete(path).status_code == 404
        assert other.refused(RESPONSES, previous_response_id=first["id"], **later)
    assert keyed.delete(path).json()["deleted"]
    assert error_of(keyed.get(path), 404)["code"] == "response_not_found"


def test_stored_responses_are_erased_with_the_rest_and_expire(keyed):
    def is_stored(response):
        return keyed.get(f"{RESPONSES}/{response['id']}").status_code == 200

    assert not is_stored(keyed.ok(RESPONSES, input="Hi", store=False, **BRIEF))
    one, two = (keyed.ok(RESPONSES, input="Hi", user=user, **BRIEF) for user in ("one", "two"))
    keyed.delete("/v1/streams?user=one")
    assert (is_stored(one), is_stored(two)) == (False, True)
    wait_until(lambda: not is_stored(two))


def test_a_socket_needs_a_key_and_keeps_to_its_limit(storing):
    with pytest.raises(InvalidStatus, match="403"), Socket(storing):
        pass
    with Socket(storing, "limited") as socket:
        for lane in "ab":
            socket.send(
                input="Hi", stream_id=lane, window=32, **BRIEF | {"max_output_tokens": 9999}
            )
        assert socket.last_event()["error"]["code"] == "key_limit"


def test_flags_that_shape_replies(storing, keyed):
    hello = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2, "ignore_eos": True}
    chunks = keyed.chunks(CHAT, **hello, logprobs=True, top_logprobs=30)
    assert all(chunk["usage"] for chunk in chunks) and chunks[-1]["choices"] == []
    [entry] = chunks[1]["choices"][0]["logprobs"]["content"]
    assert entry["token"].startswith("token_id:") and len(entry["top_logprobs"]) == 30
    assert (
        "--max-logprobs" in keyed.refused(CHAT, **hello, logprobs=True, top_logprobs=31)["message"]
    )
    hidden = keyed.ok(CHAT, **hello, tools=[WEATHER], tool_choice="none")
    assert hidden["usage"]["prompt_tokens"] == chunks[-1]["usage"]["prompt_tokens"]
    assert "--optimization-level has no effect" in storing.log()
    assert "With --enable-prefix-caching" in storing.log()
